"""A trained model on the devices: scoring it, predicting with it, and continuing prompts."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from meshloom.decode.weights import for_decoding
from meshloom.errors import InputError, require
from meshloom.inference import streaming
from meshloom.inference.held_out_data import read_for_evaluation
from meshloom.inference.options import (
    as_settings,
    chosen_recipe,
    implied_recipe,
    inference_config,
    not_fine_tuned,
    recipe_for,
)
from meshloom.inference.scorer import Scorer, UserMetric, warn_if_trivial
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.pretrained import REFERENCE_CHECKSUM, ExportedRun, SavedRun, open_pretrained
from meshloom.jobs.reference import fill_reference, load_reference, open_reference, require_same_reference
from meshloom.jobs.setup import Setup, open_features, set_up
from meshloom.jobs.splits import Split, hold_out, make_split
from meshloom.jobs.weights import load_model
from meshloom.mesh import processes
from meshloom.models.config import Head, Model
from meshloom.pretrained.sentence.cross_encoder import is_cross_encoder
from meshloom.storage.paths import PathLike, as_path_list
from meshloom.tasks.chat.task import ChatFeatures
from meshloom.tasks.features import Dataset
from meshloom.tasks.lm.causal import require_text
from meshloom.tasks.lm.task import LmFeatures
from meshloom.tasks.registry import TASKS
from meshloom.tasks.search.features import has_queries
from meshloom.tasks.task import Prediction

log = logging.getLogger(__name__)

_MIN_BATCH_TOKENS = 2048  # With fewer, reading the weights takes a good part of the time.


class LoadedModel:
    """It is set up as a run is, in jobs/setup.py. Its weights are loaded once the data has been checked."""

    def __init__(self, name: PathLike, options: Mapping[str, Any], *, generates: bool = False) -> None:
        """With `generates`, the model is wanted for `predict` or `generate`."""
        processes.join()
        self.on_progress: Callable[[int, int | None], None] = lambda done, total: None
        self._changes = as_settings(options)
        self._pretrained = open_pretrained(os.fspath(name), cache=self._changes.get("cache"))
        self._recipe = chosen_recipe(options) or implied_recipe(self._pretrained, self._changes)
        self._models: dict[Head, Model] = {}
        self._decoding_models: dict[Head, Model] = {}
        self._by_recipe: dict[str, LoadedModel] = {}
        self._configure(self._recipe, generates=generates)
        keep_compiled_programs(self.config.cache)

    @property
    def is_reranker(self) -> bool:
        is_undecided = not (self._recipe or self._pretrained.settings)
        return self.config.recipe == "rerank" or (is_undecided and is_cross_encoder(self._pretrained))

    def load(self) -> None:
        """Put the weights on the devices now."""
        self._model(self._setup)

    def for_evaluation(self) -> "LoadedModel":
        """With the same weights. A pretrained model predicts by one recipe, and is scored by another."""
        return self._with_recipe(recipe_for(self._pretrained, self._recipe, generates=False))

    def evaluate(
        self, data: PathLike | Sequence[PathLike], *, metrics: Mapping[str, UserMetric] | None = None
    ) -> dict[str, Any]:
        """Of several datasets, which only a mixture brings, each score's name starts with its dataset's."""
        config = self.config
        paths = as_path_list(data) or config.data.paths
        if (other := self._for_data(paths)) is not self:
            return other.evaluate(paths, metrics=metrics)
        features, datasets, run = read_for_evaluation(
            paths, config, self._features, self._pretrained, self._changes
        )
        setup = set_up(config, features, self._pretrained, next(iter(datasets.values())), training=False)
        key = repr(replace(setup.config, data=replace(setup.config.data, paths=())))
        if key not in self._scorers:  # Which holds the compiled programs.
            self._scorers[key] = self._new_scorer(setup)
        scorer = self._scorers[key]
        scorer.metrics = metrics or {}
        scores: dict[str, Any] = {}
        for name, records in datasets.items():
            if run:
                _, split = hold_out(setup, records, run.config)
                require(
                    split.source == run.directory.description["fingerprints"]["held_out_of"],
                    f"The data of {run.name} has changed, so its held-out part cannot be told. "
                    "Restore it, or name other --data.",
                )
            else:
                split = make_split(
                    setup, records, "eval", limit=config.data.max_examples, sample=config.eval.max_examples
                )
            scorer.check(split)
            if TASKS[config.recipe].has_reference:
                self._fill_reference(setup, split)
            found = scorer.scores(self._model(setup), split)
            warn_if_trivial(name or "this data", found)
            prefix = f"{name}/" if len(datasets) > 1 else ""
            scores |= {prefix + key: value for key, value in found.items()}
        return scores

    def predict(self, data: PathLike | Sequence[PathLike]) -> list[Prediction]:
        return list(self.predictions(as_path_list(data)))

    def predictions(self, paths: Sequence[str]) -> Iterator[Prediction]:
        config = self.config
        if (other := self._for_data(paths or config.data.paths)) is not self:
            return other.predictions(paths)
        require(config.recipe != "bert-pretrain", not_fine_tuned(self._pretrained))
        require(
            not config.eval.max_examples,
            "Predictions are not sampled. Use data.max_examples for the first few.",
        )
        scorer = self._scorer

        def predict(dataset: Dataset, done: int) -> list[Prediction]:
            size = len(dataset.prompts or dataset.records)
            scorer.on_batch = lambda batches, total: self.on_progress(done + size * batches // total, None)
            scorer.check_prompts(dataset.prompts)
            model = self._decoding_model if dataset.prompts else self._model(self._setup)
            return scorer.predictions(model, dataset, first_number=done)

        return streaming.predictions(self._setup, paths or config.data.paths, predict)

    def embedder(self, prompt_name: str | None) -> "LoadedModel":
        """With the same weights, if they are the same."""
        return self._with_recipe("embed", {"task.prompt_name": prompt_name} if prompt_name else {})

    def generate(self, prompts: Sequence[Any], *, chat: bool = False) -> list[dict[str, Any]]:
        """Lists of messages go through the chat template, and with `chat` so do texts."""
        if chat or not all(isinstance(prompt, str) for prompt in prompts):
            return self._with_recipe("chat")._generate(prompts)
        if self.config.recipe == "chat" and not self._recipe:
            log.warning("The prompts are continued as plain text. For answers to them, add --chat.")
            return self._with_recipe("lm")._generate(prompts)
        if self.config.recipe == "embed" and self._pretrained.head.kind == "lm" and not self._recipe:
            return self._with_recipe("lm")._generate(prompts)
        return self._generate(prompts)

    def check_chat(self) -> None:
        """Refuse a model that cannot answer, before anyone has written to it."""
        features = self._setup.features
        assert isinstance(features, ChatFeatures)
        features.template(self._setup.tokenizer)
        _ = self._decoding_model

    def stream_answer(self, messages: Sequence[Mapping[str, Any]], *, number: int) -> Iterator[str]:
        """The pieces of its text, as they come. `number` decides what is sampled."""
        generation = self._setup.generation
        assert generation is not None
        [prompt] = generation.prompts([messages], ["The conversation"])  # type: ignore[list-item]
        text = ""
        shown = 0
        for ids in self._scorer.stream(self._decoding_model, prompt.ids, number=number):
            text = generation.text(prompt, ids)
            whole = text.rstrip("\ufffd")  # A character's bytes may be in several tokens.
            yield whole[shown:]
            shown = max(len(whole), shown)
        yield text[shown:]

    def score(self, prompts: Sequence[str], completions: Sequence[str]) -> list[float]:
        require(
            self._pretrained.head.kind == "lm",
            f"{self._pretrained.name} is not a decoder's language model, so it cannot score completions.",
        )
        require(
            len(prompts) == len(completions),
            f"There are {len(prompts):,} prompts and {len(completions):,} completions. Give one for each.",
        )
        for texts, kind in ((prompts, "Prompt"), (completions, "Completion")):
            require_text(texts, [f"{kind} {number + 1}" for number in range(len(texts))])
        model = self._with_recipe("lm")
        setup = model._setup
        assert isinstance(setup.features, LmFeatures)
        examples = setup.features.to_score(prompts, completions, setup.tokenizer)
        setup.tokenizer.text_counts.report()
        return model._scorer.log_probs(model._model(setup), examples) if prompts else []

    def _generate(self, texts: Sequence[Any]) -> list[dict[str, Any]]:
        setup = self._setup
        if setup.generation is None:
            raise InputError(
                f"{self._pretrained.name} does not generate text. Use `meshloom predict`, which gives a "
                "classifier's labels or fills an encoder's masks, or a language model or an encoder-decoder."
            )
        require(texts, "There is no prompt. Give one or more, each in quotes.")
        prompts = setup.generation.prompts(texts, [f"Prompt {number + 1}" for number in range(len(texts))])
        setup.tokenizer.text_counts.report()
        prompt_ids = [prompt.ids for prompt in prompts]
        self._scorer.check_prompts(prompt_ids)
        generated = self._scorer.generate(self._decoding_model, prompt_ids)
        return [
            {"text": setup.generation.text(prompt, ids), "ids": ids, **prompt.details}
            for prompt, ids in zip(prompts, generated, strict=True)
        ]

    def _with_recipe(self, recipe: str, changes: Mapping[str, Any] | None = None) -> "LoadedModel":
        """With the same weights."""
        if recipe == self.config.recipe and not changes:
            return self
        key = repr((recipe, changes))
        if key not in self._by_recipe:
            other = copy.copy(self)
            for name in ("_setup", "_scorer"):
                vars(other).pop(name, None)
            other._changes = {**self._changes, **(changes or {})}
            other._configure(recipe, generates=False)
            self._by_recipe[key] = other
        return self._by_recipe[key]

    def _fill_reference(self, setup: Setup, split: Split) -> None:
        """That of the model's training, unless the user names another."""
        is_own = "task.reference" not in self._changes

        def load() -> Model:
            reference = open_reference(replace(setup.config, init=None))
            if reference and is_own:
                require_same_reference(reference, self._pretrained.settings.get(REFERENCE_CHECKSUM))
            return load_reference(reference, setup)

        run = self._pretrained if is_own and isinstance(self._pretrained, SavedRun | ExportedRun) else None
        fill_reference(
            setup, {split: [np.arange(split.size)]}, load=load, run=run.directory.path if run else None
        )

    def _configure(self, recipe: str | None, *, generates: bool) -> None:
        self.config = inference_config(
            self._pretrained, self._changes, recipe=recipe, generates=generates, chosen=self._recipe
        )
        self._features = open_features(self.config)
        self._scorers: dict[str, Scorer] = {}

    def _for_data(self, paths: Sequence[str]) -> "LoadedModel":
        """Another library's cross-encoder is a classifier, unless it is given queries."""
        if self.config.recipe == "classify" and self.is_reranker and has_queries(paths, self.config.data):
            return self._with_recipe("rerank")
        return self

    @functools.cached_property
    def _setup(self) -> Setup:
        return set_up(self.config, self._features, self._pretrained, None, training=False)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return self._new_scorer(self._setup)

    def _new_scorer(self, setup: Setup) -> Scorer:
        may_grow = setup.config.execution.packing and "eval.batch" not in self._changes
        scorer = Scorer(
            setup,
            generation_settings=lambda: self._pretrained.generation,
            min_batch_tokens=_MIN_BATCH_TOKENS if may_grow else 0,
        )
        scorer.on_batch = lambda done, total: self.on_progress(done, total)
        return scorer

    def _model(self, setup: Setup) -> Model:
        head = setup.objective.head
        is_for_masks = head.kind in ("pretraining", "masked-lm")
        if is_for_masks and not getattr(setup.config.task, "next_sentence", False):
            head = self._pretrained.head  # Which may lack the part that is not used.
        if head not in self._models:
            self._models[head] = self._load(setup, head)
        return self._models[head]

    @property
    def _decoding_model(self) -> Model:
        setup = self._setup
        head = setup.objective.head
        if head not in self._decoding_models:
            is_loaded = head in self._models  # Loading again might find a later checkpoint than was scored.
            model = self._models[head] if is_loaded else self._load(setup, head)
            self._decoding_models[head] = for_decoding(model, setup.ctx, donate=not is_loaded)
        return self._decoding_models[head]

    def _load(self, setup: Setup, head: Head) -> Model:
        log.info("Loading the weights of %s.", self._pretrained.name)
        return load_model(self._pretrained, setup.config.model, head, setup.ctx.layout)
