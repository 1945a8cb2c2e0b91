"""What the run of any model needs of it, whether that is one of our families or a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from meshloom.config.run_config import FORMAT, RunConfig
from meshloom.jobs.scorer import Scorer
from meshloom.jobs.splits import Split
from meshloom.mesh.layout import Layout
from meshloom.nn.context import Context
from meshloom.storage.files import cache_folder
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.loop import Indexed, Trainer
from meshloom.training.metrics import LossFunction
from meshloom.training.state import Blueprint, State

_LIBRARIES = ("meshloom", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "tokenizers")


class Compilable(ABC):
    """Enough to compile a training step."""

    config: RunConfig
    layout: Layout
    loss: LossFunction
    ctx: Context
    blueprint: Blueprint

    def abstract_state(self) -> State:
        return self.blueprint.abstract

    def trainer(self) -> Trainer:
        train = self.config.train
        optimizer = self.config.optimizer
        execution = self.config.execution
        may_overflow = optimizer.may_overflow or train.weight_dtype != "float32" or self.config.is_own
        return Trainer(
            self.loss,
            self.ctx,
            guard=replace(train.guard(clip=optimizer.clip), may_overflow=may_overflow),
            microbatches=execution.microbatches,
            steps_per_dispatch=execution.steps_per_dispatch,
            deterministic=execution.deterministic,
            overlap=execution.overlap,
        )

    @abstractmethod
    def usual_batches(self) -> list[Any]:
        """One of each shape to expect, the largest last."""


class Work(Compilable):
    """Enough for a whole run."""

    steps: int
    batches: Indexed
    held_out: Mapping[str, Split]
    scorer: Scorer
    """Only for what is held out."""
    tokenizer: Tokenizer | None
    fingerprints: dict[str, str]

    @property
    def cache(self) -> Path:
        return cache_folder(self.config.cache)

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def export(self, model: Any, out: Path) -> None: ...

    def introduce(self) -> None:
        """For a new run: show and check what it starts from."""

    def flops(self, metrics: Mapping[str, Any]) -> float | None:
        return None

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        """Figures to add to a step's line of the log, given the line before it."""
        return {}

    def examples_of(self, step: int) -> str:
        """For a message about a step, counted from 1."""
        return f"those of batch {step - 1}"

    def description(self) -> dict[str, Any]:
        """The content of config.json."""
        versions = {name: version(name) for name in _LIBRARIES}
        return {**describe(self.config), "versions": versions, "fingerprints": self.fingerprints}


def describe(config: RunConfig) -> dict[str, Any]:
    """A config as JSON. It leaves out `out`, so that repeating a run does not write over it."""
    return {"format": FORMAT, **{key: value for key, value in asdict(config).items() if key != "out"}}
