"""Using a model that is trained: scoring it, predicting with it, and continuing prompts."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from meshloom import settings
from meshloom.config.run_config import RunConfig, blank_config
from meshloom.errors import InputError, require, unknown
from meshloom.jobs import setup as fitting
from meshloom.jobs.pretrained import PretrainedModel, SavedRun, open_model, remembered
from meshloom.jobs.scorer import Metric, Scorer
from meshloom.jobs.splits import Split
from meshloom.jobs.weights import match
from meshloom.mesh import processes
from meshloom.mesh.param import with_params
from meshloom.mesh.placement import check_rules, padded_shapes
from meshloom.models.heads import Head, Model, abstract_model
from meshloom.storage.files import cache_folder
from meshloom.storage.paths import PathLike, listed
from meshloom.tasks.registry import TASKS, kind_of
from meshloom.tasks.task import Prediction, Raw
from meshloom.tasks.user_code import unconfirmed, without_code
from meshloom.tokenization.loading import load_tokenizer

log = logging.getLogger(__name__)


class Options(TypedDict, total=False):
    recipe: str
    """For a model whose config does not say what its head is for."""
    batch: int
    length: int
    target_length: int
    target_data: PathLike | Sequence[PathLike]
    index: PathLike
    dtype: str
    mesh: str
    devices: int
    rules: str
    microbatches: int
    deterministic: bool
    cache: PathLike
    max_new_tokens: int
    beams: int
    length_penalty: float
    temperature: float
    top_k: int
    top_p: float
    seed: int
    set: Mapping[str, Any]


_SAMPLING = ("temperature", "top_k", "top_p")
KEYS = {
    "batch": "eval.batch",
    "length": "data.length",
    "target_length": "data.target_length",
    "target_data": "data.target_paths",
    "index": "task.index",
    "dtype": "train.dtype",
    "cache": "cache",
    **{name: f"execution.{name}" for name in ("mesh", "devices", "rules", "microbatches", "deterministic")},
    **{name: f"decode.{name}" for name in ("max_new_tokens", "beams", "length_penalty", *_SAMPLING, "seed")},
}
_APPLY = (
    "data.",
    "task.",
    "decode.",
    *(f"execution.{name}" for name in ("mesh", "devices", "rules", "microbatches", "deterministic")),
    *(f"execution.{name}" for name in ("packing", "attention")),
    "eval.batch",
    "eval.max_examples",
    "train.dtype",
    "cache",
)
_RECIPES = {"pretraining": "bert-pretrain", "masked-lm": "bert-pretrain"}
_TOKENS_IN_A_BATCH = 1 << 13


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    *,
    metrics: Mapping[str, Metric] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """The scores that `meshloom eval` gives. Without `data`, a run is scored on its held-out data."""
    return LoadedModel(model, options, metrics=metrics).evaluate(data)


def predict(
    model: PathLike, data: PathLike | Sequence[PathLike], **options: Unpack[Options]
) -> list[Prediction]:
    """A prediction for each record, in order. The data needs no labels."""
    return LoadedModel(model, options, writes=True).predict(data)


def generate(
    model: PathLike, prompts: str | Sequence[str], **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """For each prompt, the `text` and `ids` that follow it. The ids include the end token, if that came."""
    return LoadedModel(model, options, writes=True).generate(
        [prompts] if isinstance(prompts, str) else prompts
    )


class LoadedModel:
    def __init__(
        self,
        model: PathLike,
        options: Mapping[str, Any],
        *,
        metrics: Mapping[str, Metric] | None = None,
        writes: bool = False,
    ) -> None:
        """With `writes`, the model is wanted for `predict` or `generate`."""
        processes.join()
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._changes = _changes(options)
        self._metrics = metrics or {}
        self._origin = origin = open_model(os.fspath(model), cache=self._changes.get("cache"))
        if flags := unconfirmed(origin.settings, self._changes):
            log.warning(
                "%s names Python code, which is left out. If you trust it, add %s", origin.name, flags
            )
        config = _defaults(origin, options.get("recipe"), writes=writes).override(self._changes)
        self._layout = fitting.open_layout(config)
        named = config.data.tokenizer
        tokenizer = load_tokenizer(named, lowercase=config.data.lowercase) if named else origin.tokenizer
        if tokenizer is None:
            raise InputError(f"{origin.name} has no tokenizer. Name its own with --set data.tokenizer=MODEL.")
        self.config = fitting.with_vocabulary_and_dtype(config, tokenizer=tokenizer)
        self._task = self.config.make_task(TASKS[config.recipe].adapt(tokenizer, config.task))
        fitting.keep_compiled_programs(config.cache)

    def evaluate(self, data: PathLike | Sequence[PathLike]) -> dict[str, Any]:
        """Of several datasets, which only a mixture brings, each score's name starts with its dataset's."""
        paths = listed(data) or self.config.data.paths
        config = self.config
        require(
            paths or not config.data.target_paths, "--target-data needs its texts. Name them with --data."
        )
        held_out = {} if paths else self._held_out()
        held_out = held_out or {"": self._task.open_to_score(paths)}
        self._task = self._task.settled(next(iter(held_out.values())), self._origin.head)
        first = config.data.max_examples
        sample = config.eval.max_examples
        scores = dict[str, Any]()
        for name, raw in held_out.items():
            split = Split.of(self._task, raw, use="Evaluating", first=first, sample=sample)
            self._scorer.check(split)
            prefix = f"{name}/" if len(held_out) > 1 else ""
            scores |= {prefix + key: value for key, value in self._scorer.scores(self._model, split).items()}
        return scores

    def _held_out(self) -> dict[str, Raw]:
        """A run's first held-out dataset, or those of a mixture's tasks."""
        if not isinstance(self._origin, SavedRun) or self._origin.config.recipe != self.config.recipe:
            return {}
        run = self._origin.config
        changed = {key: value for key, value in self._changes.items() if key.startswith("data.")}
        run = settings.override(run, changed)
        self._task = replace(self._task, data=run.data)
        is_mixture = bool(getattr(run.task, "mixture", None))
        named = dict(list(run.held_out.items())[: None if is_mixture else 1])
        kind = TASKS[run.recipe]
        held_out = kind.open_held_out(run.task, run.data, named, cache=cache_folder(self.config.cache))
        only = getattr(self.config.task, "only", None)
        return {name: raw for name, raw in held_out.items() if only in (None, name)}

    def predict(self, data: PathLike | Sequence[PathLike]) -> list[Prediction]:
        config = self.config
        require(config.recipe != "bert-pretrain", _not_fine_tuned(self._origin))
        require(
            not config.eval.max_examples,
            "Predictions are not sampled. Use data.max_examples for the first few.",
        )
        paths = listed(data) or config.data.paths
        raw = self._task.open(paths, config.data, cache=cache_folder(config.cache), labelled=False)
        split = Split.of(self._task, raw, use="Predicting", first=config.data.max_examples, labelled=False)
        return self._scorer.predictions(self._model, split)

    def generate(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        task = self._task
        require(
            task.head.kind in ("lm", "seq2seq"),
            f"{self._origin.name} does not write text. Use `meshloom predict`, or a GPT-2 or a T5.",
        )
        require(texts, "There is no prompt. Give one or more, each in quotes.")
        prompts, details = task.prepare(texts, [f"Prompt {number}" for number in range(1, len(texts) + 1)])
        written = self._scorer.write(self._model, prompts)
        sentinels = set(task.tokenizer.sentinels)
        return [
            {"text": task.tokenizer.decode(ids, sentinels=bool(sentinels & set(prompt))), "ids": ids, **more}
            for prompt, ids, more in zip(prompts, written, details, strict=True)
        ]

    @functools.cached_property
    def _scorer(self) -> Scorer:
        scorer = Scorer(
            self._task,
            self.config,
            fitting.make_context(self.config, self._layout, training=False),
            self._metrics,
        )
        scorer.on_batch = lambda done, total: self.on_progress(done, total)
        return scorer

    @functools.cached_property
    def _model(self) -> Model:
        head = self._task.head
        if head.kind == "pretraining" and not self._task.config.next_sentence:
            head = Head("pretraining" if self._origin.head.kind == "pretraining" else "masked-lm")
        like = padded_shapes(self._layout, abstract_model(self.config.model, head))
        check_rules(self._layout, like)
        return with_params(like, match(self._origin, like, head, complete=True).read(self._layout))


def _defaults(origin: PretrainedModel, recipe: str | None, *, writes: bool) -> RunConfig:
    """The settings that a model was trained with, as far as it says."""
    head = origin.head
    require(head.kind != "none", _not_fine_tuned(origin))
    own = _RECIPES.get(head.kind, head.kind)
    if kind_of(origin.settings.get("recipe")) == head.kind:
        own = origin.settings["recipe"]
    recipe = recipe or ("seq2seq" if writes and own == "t5-pretrain" else own)
    if recipe not in TASKS:
        raise unknown("recipe", recipe, TASKS)
    config = replace(blank_config(recipe), model=origin.model)
    require(
        kind_of(recipe) == kind_of(own) or {recipe, own} == {"classify", "tag"},  # Alike.
        f"{origin.name} has no head for {recipe}. Leave --recipe out, or fine-tune it with `train {recipe}`.",
    )
    length = min(TASKS[recipe].length or origin.model.max_length, origin.model.max_length)
    chosen: dict[str, Any] = {"data.length": length, "data.verbatim": head.kind == "lm", "init": origin.name}
    if head.labels and recipe in ("classify", "tag"):
        chosen["task.labels"] = head.labels
    if head.kind == "masked-lm" and recipe == own:
        chosen["task.next_sentence"] = False
    if recipe == own and origin.settings:
        chosen |= without_code(remembered(origin.settings))
    elif head.kind == "seq2seq" and recipe != "t5-pretrain":
        chosen["data.target_length"] = min(length, 256)
    try:
        config = config.override(chosen)
    except InputError as error:
        raise InputError(f"{origin.name}: {error}") from None
    least = 32 if head.kind == "seq2seq" else 8  # A step of decoding reads all the weights, for however few.
    return config.override({"eval.batch": min(max(_TOKENS_IN_A_BATCH // config.data.length, least), 64)})


def _not_fine_tuned(origin: PretrainedModel) -> str:
    return (
        f"{origin.name} has no head for one class, tag, answer or next token. Fine-tune it first, as in "
        f"`meshloom train classify --init {origin.name} --data FILE`."
    )


def _changes(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None and name != "recipe"}
    changes = settings.flatten(given.pop("set", {}))
    for name in given:
        if name not in KEYS:
            raise unknown("option", name, Options.__annotations__)
    for key in changes:
        require(
            key.startswith(_APPLY) or key.partition(".")[0] not in RunConfig.__annotations__,
            f"{key} is a setting for training, and would do nothing here. Leave it out.",
        )
    changes = {KEYS[name]: value for name, value in given.items()} | changes
    if "task.index" in changes:  # What a model remembers of its own index does not hold for another.
        changes = {"task.search": "auto", "task.encoder": None} | changes
    samples = any(f"decode.{name}" in changes for name in _SAMPLING)
    return {"decode.beams": 1} | changes if samples else changes  # A model may remember a beam search.
