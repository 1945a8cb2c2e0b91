"""A trained model on the devices: scoring it, predicting with it, and continuing prompts."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from meshloom import settings
from meshloom.decode.weights import for_decoding
from meshloom.errors import InputError, require
from meshloom.inference.options import Options, as_settings, inference_config, not_fine_tuned
from meshloom.inference.scorer import Scorer, UserMetric
from meshloom.jobs.pretrained import SavedRun, open_pretrained
from meshloom.jobs.setup import Setup, keep_compiled_programs, open_features, set_up
from meshloom.jobs.splits import make_split
from meshloom.jobs.weights import find_weights
from meshloom.mesh import processes
from meshloom.mesh.param import with_params
from meshloom.mesh.placement import check_rules, padded_shapes
from meshloom.models.config import Head, Model
from meshloom.storage.paths import PathLike, as_path_list
from meshloom.tasks.task import Features, Prediction, Records

_MIN_BATCH_TOKENS = 2048  # With fewer, reading the weights takes a good part of the time.


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    *,
    metrics: Mapping[str, UserMetric] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """The scores that `meshloom eval` gives. Without `data`, a run is scored on its held-out data."""
    return LoadedModel(model, options).evaluate(data, metrics=metrics)


def predict(
    model: PathLike, data: PathLike | Sequence[PathLike], **options: Unpack[Options]
) -> list[Prediction]:
    """A prediction for each record, in order. The data needs no labels."""
    return LoadedModel(model, options, generates=True).predict(data)


def generate(
    model: PathLike, prompts: str | Sequence[str], **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """For each prompt, the `text` and `ids` that follow it. The ids include the end token, if that came."""
    texts = [prompts] if isinstance(prompts, str) else prompts
    return LoadedModel(model, options, generates=True).generate(texts)


class LoadedModel:
    """It is set up as a run is, in jobs/setup.py. Its weights are loaded once the data has been checked."""

    def __init__(self, name: PathLike, options: Mapping[str, Any], *, generates: bool = False) -> None:
        """With `generates`, the model is wanted for `predict` or `generate`."""
        processes.join()
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._changes = as_settings(options)
        self._pretrained = open_pretrained(os.fspath(name), cache=self._changes.get("cache"))
        self.config = inference_config(
            self._pretrained, self._changes, recipe=options.get("recipe"), generates=generates
        )
        self._features = open_features(self.config)
        self._models: dict[Head, Model] = {}
        keep_compiled_programs(self.config.cache)

    def evaluate(
        self, data: PathLike | Sequence[PathLike], *, metrics: Mapping[str, UserMetric] | None = None
    ) -> dict[str, Any]:
        """Of several datasets, which only a mixture brings, each score's name starts with its dataset's."""
        config = self.config
        features, datasets = self._read_for_evaluation(as_path_list(data) or config.data.paths)
        setup = set_up(config, features, self._pretrained, next(iter(datasets.values())), training=False)
        scorer = self._new_scorer(setup, metrics)
        scores: dict[str, Any] = {}
        for name, records in datasets.items():
            split = make_split(
                setup, records, "eval", limit=config.data.max_examples, sample=config.eval.max_examples
            )
            scorer.check(split)
            prefix = f"{name}/" if len(datasets) > 1 else ""
            scores |= {prefix + key: value for key, value in scorer.scores(self._model(setup), split).items()}
        return scores

    def predict(self, data: PathLike | Sequence[PathLike]) -> list[Prediction]:
        config = self.config
        require(config.recipe != "bert-pretrain", not_fine_tuned(self._pretrained))
        require(
            not config.eval.max_examples,
            "Predictions are not sampled. Use data.max_examples for the first few.",
        )
        paths = tuple(as_path_list(data)) or config.data.paths
        records = self._features.read(replace(config.data, paths=paths), "predict")
        split = make_split(self._setup, records, "predict", limit=config.data.max_examples)
        self._scorer.check_prompts(split.dataset.prompts)
        model = self._decoding_model if split.dataset.prompts else self._model(self._setup)
        return self._scorer.predictions(model, split)

    def generate(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        setup = self._setup
        if setup.generation is None:
            raise InputError(
                f"{self._pretrained.name} does not generate text. Use `meshloom predict`, or a language "
                "model or an encoder-decoder."
            )
        require(texts, "There is no prompt. Give one or more, each in quotes.")
        prompts = setup.generation.prompts(texts, [f"Prompt {number + 1}" for number in range(len(texts))])
        setup.tokenizer.control_count.report()
        prompt_ids = [prompt.ids for prompt in prompts]
        self._scorer.check_prompts(prompt_ids)
        generated = self._scorer.generate(self._decoding_model, prompt_ids)
        return [
            {"text": setup.generation.text(prompt, ids), "ids": ids, **prompt.details}
            for prompt, ids in zip(prompts, generated, strict=True)
        ]

    def _read_for_evaluation(self, paths: Sequence[str]) -> tuple[Features[Any], dict[str, Records]]:
        data = self.config.data
        require(paths or not data.target_paths, "--target-data needs its texts. Name them with --data.")
        run = self._pretrained.config if isinstance(self._pretrained, SavedRun) else None
        if run and run.recipe == self.config.recipe and not paths:
            # The run's own held-out data, which is read as the run read it.
            run = settings.override(run, {k: v for k, v in self._changes.items() if k.startswith("data.")})
            is_mixture = bool(getattr(run.task, "mixture", None))
            named = run.held_out if is_mixture else dict(list(run.held_out.items())[:1])
            held_out = replace(self._features, config=run.task, data=run.data).read_held_out(named)
            only = getattr(self.config.task, "only", None)
            held_out = {name: records for name, records in held_out.items() if only in (None, name)}
            if held_out:
                return replace(self._features, data=run.data), held_out
        return self._features, {"": self._features.read(replace(data, paths=tuple(paths)), "eval")}

    @functools.cached_property
    def _setup(self) -> Setup:
        return set_up(self.config, self._features, self._pretrained, None, training=False)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return self._new_scorer(self._setup, None)

    def _new_scorer(self, setup: Setup, metrics: Mapping[str, UserMetric] | None) -> Scorer:
        may_grow = setup.config.execution.packing and "eval.batch" not in self._changes
        scorer = Scorer(
            setup,
            metrics,
            generation_settings=lambda: self._pretrained.generation,
            min_batch_tokens=_MIN_BATCH_TOKENS if may_grow else 0,
        )
        scorer.on_batch = lambda done, total: self.on_progress(done, total)
        return scorer

    def _model(self, setup: Setup) -> Model:
        head = setup.objective.head
        if head.kind == "pretraining" and not setup.config.task.next_sentence:
            head = self._pretrained.head  # Which may lack the part that is not used.
        if head not in self._models:
            self._models[head] = self._load(setup, head)
        return self._models[head]

    @functools.cached_property
    def _decoding_model(self) -> Model:
        setup = self._setup
        head = setup.objective.head
        if head in self._models:  # Loading again might find a later checkpoint than was scored.
            return for_decoding(self._models[head], setup.ctx.layout)
        return for_decoding(self._load(setup, head), setup.ctx.layout, donate=True)

    def _load(self, setup: Setup, head: Head) -> Model:
        config = setup.config.model
        layout = setup.ctx.layout
        like = padded_shapes(layout, config.abstract(head))
        check_rules(layout, like)
        weights = find_weights(self._pretrained, config, like, head, complete=True)
        return with_params(like, weights.load(layout))
