"""The `train.`, `execution.`, `checkpoint.` and `eval.` settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from meshloom import settings
from meshloom.config.periods import MAX_STEPS, Period, parse_period, parse_steps
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.nn.context import Remat
from meshloom.settings import ADJUSTABLE, BUILT_IN_ONLY, DECIDED_ONCE, FREE, INFERENCE, ROUNDS
from meshloom.training.guard import Guard

MAX_BATCH = 1 << 20


def _check_counts(section: str, config: Any, **limits: int) -> None:
    for name, limit in limits.items():
        value = getattr(config, name)
        require(
            value in (None, "auto") or 1 <= value <= limit,
            f"{section}.{name} is {value}. It must be from 1 to {limit:,}.",
        )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Annotated[int | None, ADJUSTABLE] = None
    epochs: Annotated[float | None, ADJUSTABLE, BUILT_IN_ONLY] = None
    batch: int = 32
    """Over all devices, so that the mesh cannot change the run."""
    batch_tokens: Annotated[int | None, BUILT_IN_ONLY] = None
    """In place of `batch`: a step takes as many examples as have this many tokens."""
    seed: int = 0
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], ADJUSTABLE, DECIDED_ONCE, INFERENCE
    ] = "auto"
    weight_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    loss_scale: Annotated[Literal["auto", "dynamic"] | float, ADJUSTABLE] = "auto"
    max_bad_steps: Annotated[int, FREE] = 10
    skip: Annotated[int | str | None, ADJUSTABLE] = None
    inject_nan: Annotated[int | str | None, ADJUSTABLE] = None
    freeze: Annotated[tuple[str, ...], BUILT_IN_ONLY] = settings.words(())
    fused_dropout: Annotated[bool, ADJUSTABLE, BUILT_IN_ONLY] = False
    """Lets cuDNN draw attention's masks, which then depend on the layout and on resuming."""
    exact: Annotated[bool, ADJUSTABLE] = False
    """The same bits on any number of data-parallel devices."""
    exact_groups: Annotated[int | Literal["auto"], FREE, ROUNDS, DECIDED_ONCE] = "auto"
    """Into how many such a step is cut. Each is computed whole by one replica."""
    fingerprint_steps: Annotated[bool, FREE] = False
    """Whether an exact run logs its state's fingerprints after every step, and not only with checkpoints."""

    def __post_init__(self) -> None:
        require(
            (self.steps is None) != (self.epochs is None), "Give one of --steps and --epochs, and not both."
        )
        require(self.epochs is None or self.epochs > 0, f"train.epochs is {self.epochs}. It must be above 0.")
        require(0 <= self.seed < 2**32, f"train.seed is {self.seed}. It must be from 0 to {2**32 - 1}.")
        _check_counts(
            "train", self, steps=MAX_STEPS, batch=MAX_BATCH, batch_tokens=1 << 26, max_bad_steps=MAX_STEPS
        )
        _check_counts("train", self, exact_groups=MAX_BATCH)
        require(
            not (self.exact and self.fused_dropout),
            "The masks of train.fused_dropout depend on the layout, which --exact forbids. Leave one out.",
        )
        scale = self.loss_scale
        require(
            isinstance(scale, str) or scale > 0,
            f"train.loss_scale is {scale}. It must be above 0, or dynamic.",
        )
        self.guard(clip=None)

    @property
    def groups(self) -> int | None:
        """In a step of an exact run, once that is decided."""
        return self.exact_groups if self.exact and isinstance(self.exact_groups, int) else None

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

    mesh: Annotated[str | None, FREE, INFERENCE] = None
    devices: Annotated[int | None, FREE, INFERENCE] = None
    rules: Annotated[str | None, FREE, INFERENCE] = None
    microbatches: Annotated[int, FREE, INFERENCE] = 1
    steps_per_dispatch: Annotated[int, FREE] = 1
    remat: Annotated[Remat, FREE, ROUNDS] = "none"
    unroll: Annotated[Literal["auto"] | bool, FREE, ROUNDS, INFERENCE, BUILT_IN_ONLY] = "auto"
    attention: Annotated[Literal["auto", "plain", "fused"], FREE, ROUNDS, INFERENCE, BUILT_IN_ONLY] = "auto"
    overlap: Annotated[bool, FREE] = True
    packing: Annotated[bool, FREE, ROUNDS, INFERENCE] = True
    row_by_row: Annotated[bool, FREE, ROUNDS, BUILT_IN_ONLY] = False
    """On one CPU device: a step takes a row at a time, and by default scans its layers with remat=dots."""
    deterministic: Annotated[bool, FREE, INFERENCE] = False
    compile: Annotated[bool, FREE] = True
    precompile: Annotated[bool, FREE] = False
    mlperf: Annotated[bool, FREE, BUILT_IN_ONLY] = False
    profile: Annotated[int | str | None, FREE] = None
    deadline: Annotated[int | str, FREE] = "15m"
    peak_tflops: Annotated[float | None, FREE] = None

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
    every: Annotated[int | str | None, FREE] = "10m"
    keep: Annotated[int, FREE] = 3
    keep_every: Annotated[str | None, FREE] = None
    keep_when_finished: Annotated[bool, FREE] = True
    best: Annotated[str | None, FREE] = "loss"
    dtype: Annotated[Literal["float32", "bfloat16"] | None, FREE] = None
    export: Annotated[Literal["auto", "last", "best"], FREE] = "auto"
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
    data: Annotated[tuple[str, ...], FREE, BUILT_IN_ONLY] = ()
    """Each is PATH or NAME=PATH."""
    target_data: Annotated[tuple[str, ...], FREE, BUILT_IN_ONLY] = ()
    fraction: Annotated[float | None, BUILT_IN_ONLY] = None
    """Of the training data, to hold out."""
    seed: Annotated[int | None, BUILT_IN_ONLY] = None
    """Decides which part that is, in place of the run's seed."""
    every: Annotated[int | Literal["auto"] | None, FREE] = None
    batch: Annotated[int | None, FREE, INFERENCE] = None
    max_examples: Annotated[int | None, FREE, INFERENCE] = None
    at_start: Annotated[bool, FREE] = False
    patience: Annotated[int | None, FREE] = None
    stop_at: Annotated[str | None, FREE] = None
    """A score and its target, as in bleu=25."""

    def __post_init__(self) -> None:
        _check_counts("eval", self, every=MAX_STEPS, batch=MAX_BATCH, max_examples=2**53, patience=MAX_STEPS)
        require(
            self.fraction is None or 0 < self.fraction < 1,
            f"eval.fraction (--eval-fraction) is {self.fraction}. It must be between 0 and 1, as in 0.1.",
        )
        require(
            not (self.fraction and "eval" in self.datasets),
            "With --eval-fraction, other held-out data needs a name, as in --eval-data test=test.csv.",
        )
        require(0 <= (self.seed or 0) < 2**32, f"eval.seed is {self.seed}. It must be from 0 to {2**32 - 1}.")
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
