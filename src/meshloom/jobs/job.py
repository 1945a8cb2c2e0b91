"""What a run needs of any model, whether that is one of our families or a user's own."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Batches
from meshloom.jobs.exact import exactness_of
from meshloom.jobs.versions import library_versions
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.layout import Layout
from meshloom.nn.context import Context
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.rundir.directory import EXPORT, Exactness, RunDirectory
from meshloom.rundir.formats import describe
from meshloom.storage.files import cache_folder
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.exact.trainer import ExactTrainer
from meshloom.training.loop import Indexed, Trainer
from meshloom.training.metrics import LossFunction
from meshloom.training.state import Blueprint, State


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainStep:
    """Enough to compile a training step."""

    config: RunConfig
    ctx: Context
    loss: LossFunction
    blueprint: Blueprint
    batches: Indexed

    @property
    def layout(self) -> Layout:
        """On which the state is stored."""
        return self.blueprint.layout

    def abstract_state(self) -> State:
        return self.blueprint.abstract

    def usual_batches(self) -> list[Any]:
        """One of each shape to expect, the largest last."""
        return [self.batches[0]]

    def trainer(self) -> Trainer:
        config = self.config
        may_overflow = (
            config.optimizer.may_overflow or config.train.weight_dtype != "float32" or config.is_own
        )
        guard = replace(config.train.guard(clip=config.optimizer.clip), may_overflow=may_overflow)
        if config.train.exact:
            return ExactTrainer(
                self.loss,
                self.ctx,
                self.abstract_state(),
                guard=guard,
                in_parts=not (config.is_own and hasattr(config.model, "optimizer")),
                fingerprints=config.train.fingerprint_steps,
            )
        return Trainer(
            self.loss,
            self.ctx,
            guard=guard,
            microbatches=config.execution.microbatches,
            steps_per_dispatch=config.execution.steps_per_dispatch,
            deterministic=config.execution.deterministic,
            overlap=config.execution.overlap,
            row_widths=self.batches.row_widths if isinstance(self.batches, Batches) else (),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(TrainStep, ABC):
    """Enough for a whole run."""

    steps: int
    fingerprints: dict[str, str]
    tokenizer: Tokenizer | None = None
    held_out: Mapping[str, Any]
    """The datasets by name, in the form that the job's scorer takes."""
    kept_files: KeptFiles = field(default_factory=dict)
    init_commit: str | None = None
    """Of the `--init` model, if that is on the hub, when the run first started."""

    @property
    def cache(self) -> Path:
        return cache_folder(self.config.cache)

    def initial_state(self) -> State:
        return self.blueprint.create(seed=self.config.train.seed, given={})

    @functools.cached_property
    def exactness(self) -> Exactness | None:
        return exactness_of(self.ctx) if self.config.train.exact else None

    def for_evaluation(self, model: Any) -> Any:
        """The model on the devices of `ctx`. In an exact run, that is one replica for each process."""
        if not self.config.train.exact:
            return model
        copies = Replicas(self.layout).gather(model)
        return copies[min(copies)]

    @abstractmethod
    def export(self, model: Any, out: Path) -> None: ...

    def export_run(self, model: Any, run: Path) -> None:
        """Into a run's directory. Of the model, it needs only what is `stored`."""
        self.export(model, run / EXPORT)

    def introduce(self) -> None:
        """For a new run: show and check what it starts from."""

    def prepare(self, directory: RunDirectory | None = None, *, steps: int | None = None) -> None:
        """Any long work that must come before the first of these `steps`. It only reads the `directory`."""

    def keep(self, directory: RunDirectory, state: State) -> None:
        """Write what a resume needs besides its checkpoint. Every process must take part."""

    def stored(self, model: Any) -> Any:
        """What a checkpoint holds of a model."""
        return model

    def restored(self, stored: Any, directory: RunDirectory) -> Any:
        """The whole model again."""
        return stored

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
        versions = library_versions()
        description = {**describe(self.config), "versions": versions, "fingerprints": self.fingerprints}
        if self.exactness:
            description["exactness"] = asdict(self.exactness)
        return description | ({"init_commit": self.init_commit} if self.init_commit else {})
