"""Everything that describes a run. The path of a field, such as `optimizer.lr`, is its `--set` key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from meshloom import settings
from meshloom.config.periods import MAX_STEPS, Period, parse_period, parse_steps
from meshloom.data.corpus import DataConfig
from meshloom.decode.sampling import DecodeConfig
from meshloom.errors import InputError, require, unknown
from meshloom.mesh.axes import rules_suit
from meshloom.mesh.layout import Layout
from meshloom.models.heads import ModelConfig
from meshloom.nn.context import Remat
from meshloom.pretrained.configs import FAMILIES
from meshloom.storage.files import cache_folder
from meshloom.tasks.registry import TASKS
from meshloom.tasks.task import Task
from meshloom.tasks.toy import Toy
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.guard import Guard
from meshloom.training.optimizers import OptimizerConfig

FORMAT = 1
MAX_BATCH = 1 << 20
OWN = "own"
"""The recipe of a user's model."""


def _check_counts(section: str, config: Any, **limits: int) -> None:
    for name, limit in limits.items():
        value = getattr(config, name)
        require(
            value in (None, "auto") or 1 <= value <= limit,
            f"{section}.{name} is {value}. It must be from 1 to {limit:,}.",
        )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None
    batch: int = 32
    """Over all devices, so that the mesh cannot change the run."""
    batch_tokens: int | None = None
    """In place of `batch`: a step takes as many examples as have this many tokens."""
    seed: int = 0
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    weight_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    loss_scale: Literal["auto", "dynamic"] | float = "auto"
    max_bad_steps: int = 10
    skip: int | str | None = None
    inject_nan: int | str | None = None
    freeze: tuple[str, ...] = settings.words(())

    def __post_init__(self) -> None:
        require(
            (self.steps is None) != (self.epochs is None), "Give one of --steps and --epochs, and not both."
        )
        require(self.epochs is None or self.epochs > 0, f"train.epochs is {self.epochs}. It must be above 0.")
        require(0 <= self.seed < 2**32, f"train.seed is {self.seed}. It must be from 0 to {2**32 - 1}.")
        _check_counts(
            "train", self, steps=MAX_STEPS, batch=MAX_BATCH, batch_tokens=1 << 26, max_bad_steps=MAX_STEPS
        )
        scale = self.loss_scale
        require(
            isinstance(scale, str) or scale > 0,
            f"train.loss_scale is {scale}. It must be above 0, or dynamic.",
        )
        self.guard(clip=None)

    def guard(self, *, clip: float | None) -> Guard:
        scale = self.loss_scale
        if scale == "auto":
            scale = "dynamic" if self.dtype == "float16" else 1.0
        skip = parse_steps("train.skip", self.skip)
        inject_nan = parse_steps("train.inject_nan", self.inject_nan)
        return Guard(clip=clip, loss_scale=scale, skip=skip, inject_nan=inject_nan)


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """How the steps are computed. None of it changes the run."""

    mesh: str | None = None
    devices: int | None = None
    rules: str | None = None
    microbatches: int = 1
    steps_per_dispatch: int = 1
    remat: Remat = "none"
    attention: Literal["auto", "plain", "fused"] = "auto"
    overlap: bool = True
    packing: bool = True
    deterministic: bool = False
    compile: bool = True
    precompile: bool = False
    mlperf: bool = False
    profile: int | str | None = None
    deadline: int | str = "15m"
    peak_tflops: float | None = None

    def __post_init__(self) -> None:
        _check_counts("execution", self, microbatches=MAX_BATCH, steps_per_dispatch=1000, peak_tflops=10**6)
        _ = self.layout, self.profiled, self.deadline_seconds

    @property
    def layout(self) -> Layout:
        return Layout(self.mesh, self.devices, self.rules)

    @property
    def profiled(self) -> range:
        ranges = parse_steps("execution.profile", self.profile)
        require(len(ranges) <= 1, "execution.profile takes one range of steps, as in 10-12.")
        return ranges[0] if ranges else range(0)

    @property
    def deadline_seconds(self) -> float:
        return parse_period("execution.deadline", self.deadline, allow_steps=False).seconds or 0


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int | str | None = "10m"
    keep: int = 3
    keep_every: str | None = None
    best: str | None = "loss"
    dtype: Literal["float32", "bfloat16"] | None = None
    export: Literal["auto", "last", "best"] = "auto"
    """With "auto", the best if the run may stop early."""

    def __post_init__(self) -> None:
        _check_counts("checkpoint", self, keep=MAX_STEPS)
        _ = self.period, self.keep_period

    @property
    def period(self) -> Period:
        return parse_period("checkpoint.every", self.every)

    @property
    def keep_period(self) -> Period:
        return parse_period("checkpoint.keep_every", self.keep_every, allow_steps=False)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    data: tuple[str, ...] = ()
    """Each is PATH or NAME=PATH."""
    target_data: tuple[str, ...] = ()
    every: int | Literal["auto"] | None = None
    batch: int | None = None
    max_examples: int | None = None
    at_start: bool = False
    patience: int | None = None
    stop_at: str | None = None
    """A score and its target, as in bleu=25."""

    def __post_init__(self) -> None:
        _check_counts("eval", self, every=MAX_STEPS, batch=MAX_BATCH, max_examples=2**53, patience=MAX_STEPS)
        for name in by_name(self.target_data):
            require(
                name in self.datasets,
                f"There are held-out targets called {name!r}, but no --eval-data of that name.",
            )
        _ = self.target

    @property
    def datasets(self) -> dict[str, list[str]]:
        return by_name(self.data)

    @property
    def target(self) -> tuple[str, float] | None:
        if self.stop_at is None:
            return None
        stated = re.fullmatch(r"\s*(\S+?)\s*[=:]\s*(-?(\d+\.?\d*|\.\d+)([eE]-?\d{1,2})?)\s*", self.stop_at)
        if stated is None:
            raise InputError(f"eval.stop_at is {self.stop_at!r}. Give a score and its target, as in bleu=25.")
        return stated[1], float(stated[2])


def by_name(entries: Sequence[str]) -> dict[str, list[str]]:
    """The paths under each name. Those without one make up the dataset "eval"."""
    datasets: dict[str, list[str]] = {}
    for entry in entries:
        named = re.fullmatch(r"(\w[\w.-]*)=(.*)", entry)
        name, path = named.groups() if named and not Path(entry).exists() else ("eval", entry)
        datasets.setdefault(name, []).append(path)
    return datasets


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    recipe: str
    model: ModelConfig
    """Or if the model `is_own`, the dataclass that describes it."""
    data: DataConfig
    task: Any
    """The settings of the recipe's own task."""
    optimizer: OptimizerConfig
    train: TrainConfig
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    init: str | None = None
    cache: str | None = None
    out: str | None = None

    def __post_init__(self) -> None:
        if self.is_own:
            return
        heads = FAMILIES[self.model.architecture].heads
        require(
            TASKS[self.recipe].kind in heads,
            f"The recipe {self.recipe} is not for a {self.model.architecture}. GPT-2 goes with lm or rag, "
            "T5 with seq2seq, and the encoders with bert-pretrain.",
        )
        limits_target = self.data.target_length and self.recipe != "rag"
        require(
            "seq2seq" in heads or not (self.data.target_paths or limits_target or self.eval.target_data),
            f"The recipe {self.recipe} has no separate targets. Leave out --target-data and the like.",
        )

    @property
    def is_own(self) -> bool:
        """Whether it trains a model that is none of our families."""
        return self.recipe in (OWN, "toy")

    @property
    def has_data(self) -> bool:
        return bool(self.data.paths or getattr(self.task, "mixture", None))

    @property
    def wants_sample_data(self) -> bool:
        """Only for the size tiny, from random weights, so that a forgotten --data costs no real run."""
        is_new = not (self.is_own or self.init or self.has_data or self.data.target_paths)
        return is_new and self.model.layers <= 2 and self.model.embed <= 128

    @property
    def held_out(self) -> dict[str, DataConfig]:
        """How each held-out dataset is read."""
        targets = by_name(self.eval.target_data)
        return {
            name: replace(self.data, paths=tuple(paths), target_paths=tuple(targets.get(name, ())))
            for name, paths in self.eval.datasets.items()
        }

    @property
    def exports_best(self) -> bool:
        return self.checkpoint.export == "best" or (
            self.checkpoint.export == "auto" and bool(self.eval.patience)
        )

    def make_task(self, tokenizer: Tokenizer) -> Task[Any]:
        cache = cache_folder(self.cache)
        layout = self.execution.layout
        return TASKS[self.recipe](self.task, self.model, self.data, tokenizer, cache, layout)

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted keys set. Steps and epochs replace each other, as do mesh and devices."""
        changes = dict(changes)
        require(
            changes.get("recipe", self.recipe) == self.recipe,
            f"These settings are for the recipe {changes.get('recipe')!r}, and not {self.recipe}.",
        )
        for pair in (("train.steps", "train.epochs"), ("execution.mesh", "execution.devices")):
            if any(key in changes for key in pair):
                changes = dict.fromkeys(pair) | changes
        if not rules_suit(self.execution.rules, str(changes.get("execution.mesh", self.execution.mesh))):
            changes = {"execution.rules": None} | changes
        if "train.batch" in changes:
            changes = {"train.batch_tokens": None} | changes
        family = None if self.is_own else FAMILIES.get(str(changes.get("model.architecture")))
        if family and type(family.defaults) is not type(self.model):  # Its settings are other ones.
            model = replace(family.defaults, vocab=None)
            if "seq2seq" in family.heads:  # The recipe's dropout holds, and not that of the released models.
                model = replace(
                    model, dropout=self.model.dropout, attention_dropout=self.model.attention_dropout
                )
            return replace(self, model=model).override(changes)
        return settings.override(self, changes)


@dataclass(frozen=True)
class _NoTask:
    pass


def own_config(problem: Any, recipe: str = OWN) -> RunConfig:
    return RunConfig(
        recipe=recipe,
        model=problem,
        data=DataConfig(),
        task=_NoTask(),
        optimizer=OptimizerConfig(lr=1e-3, clip=None),
        train=TrainConfig(steps=1000),
    )


def blank_config(recipe: str) -> RunConfig:
    """With the defaults of each section, and none of the recipe's."""
    if recipe == "toy":
        return own_config(Toy(), recipe)
    if recipe not in TASKS:
        raise unknown("recipe", recipe, TASKS)
    return RunConfig(
        recipe=recipe,
        model=TASKS[recipe].usual_model,
        data=DataConfig(),
        task=TASKS[recipe].Config(),
        optimizer=OptimizerConfig(),
        train=TrainConfig(steps=1),
        decode=DecodeConfig(max_new_tokens=None) if TASKS[recipe].kind == "seq2seq" else DecodeConfig(),
    )
