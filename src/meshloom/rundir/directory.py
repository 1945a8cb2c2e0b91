"""A run directory, for reading: `DIR`, `DIR@STEP` or `DIR@best`."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.pretrained.kept_files import KeptFiles, read_files
from meshloom.readers.tables import IN_MEMORY
from meshloom.rundir.checkpoints import CheckedFiles, Checkpoints, DamagedError, Record
from meshloom.rundir.formats import array_name, load_config
from meshloom.rundir.restore import restore
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import absolute, children, locate
from meshloom.storage.run_folders import is_unstarted_run
from meshloom.tokenization.loading import load_stored_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")

KEPT = "kept"
"""The folder with the files that a run carries from its `--init` model to its export."""
EXPORT = "export"
ADAPTER = "adapter"
BASE = "base"
"""The folder with LoRA's frozen weights, if they came from no model folder."""
REFERENCE = "reference"
"""The folder with the log-probabilities of DPO's reference model."""
DATA = "data"
"""The folder with the data that was given in memory, and the numbers of the rows that were held out."""


@dataclass(frozen=True)
class Exactness:
    """What the bits of an exact run depend on, besides its settings."""

    replica: str
    """The mesh without the axes that split the batch."""
    conditions: dict[str, str]
    """The kind of processor, and the versions."""


@dataclass(frozen=True)
class Checkpoint:
    """What is read of it is checked, and a fault is a DamagedError."""

    record: Record
    files: CheckedFiles
    config: RunConfig

    def read(self, like: Any, layout: Layout) -> Any:
        """The arrays that the abstract tree `like` names, on the devices."""
        stored_name = functools.partial(array_name, checkpoint_format=self.record.format, config=self.config)
        return restore(self.files, like, layout, stored_name=stored_name)

    def check(self, wanted: Callable[[str], bool]) -> None:
        """The files with these names, ahead of any use."""
        for name in filter(wanted, self.files.names):
            self.files.read(name)


class RunDirectory:
    def __init__(self, path: Path, which: str | None = None) -> None:
        self.path = path
        self.which = which
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def named(cls, name: str) -> "RunDirectory":
        """A run that must exist."""
        match = re.fullmatch(r"(.+)@(best|\d{1,10})", name)
        if match and not locate(name).is_dir():
            directory = cls(locate(match[1]), match[2])
        else:
            directory = cls(locate(name))
        require(
            directory.holds_run(),
            f"{directory.path} is not a run: it has no config.json of meshloom's. Check the path.",
        )
        return directory

    def holds_run(self) -> bool:
        return (self.path / "config.json").is_file() and "recipe" in self.description

    def is_free(self) -> bool:
        """Whether it holds nothing, or only what a run writes before its config."""
        if self.path.is_file():
            return False
        names = {child.name for child in children(self.path)}
        return not names or is_unstarted_run(names)

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        return read_json_object(self.path / "config.json")

    @functools.cached_property
    def config(self) -> RunConfig:
        """Data that was given in memory is read from the run's own copy, wherever the run now is."""
        config = load_config(self.description, source=self.path / "config.json")

        def own(entry: str) -> str:
            name = entry.rpartition("/")[2]
            is_kept = IN_MEMORY.fullmatch(name) and (self.path / DATA / name).exists()
            dataset = re.match(r"\w[\w.-]*=|", entry)
            return f"{dataset and dataset[0]}{absolute(str(self.path / DATA / name))}" if is_kept else entry

        data = replace(config.data, paths=tuple(map(own, config.data.paths)))
        return replace(config, data=data, eval=replace(config.eval, data=tuple(map(own, config.eval.data))))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_stored_tokenizer(str(self.path / "tokenizer"))

    @functools.cached_property
    def kept_files(self) -> KeptFiles:
        return read_files(self.path / KEPT)

    @property
    def init_commit(self) -> str | None:
        return self.description.get("init_commit")

    @property
    def exactness(self) -> Exactness | None:
        """At its latest start."""
        return exactness_in(self.description)

    def from_checkpoint(self, read: Callable[[Checkpoint], T]) -> tuple[T, Checkpoint] | None:
        """What `read` gives for the checkpoint that was named, or else for the newest that is intact.

        None if there are none at all. Every process must take part.
        """
        steps = processes.on_leader(self._candidates)
        for step in steps:
            found = None
            damage = None
            try:
                checkpoint = self._open(step)
                found = read(checkpoint), checkpoint
            except DamagedError as error:
                damage = str(error)
            damage = next(filter(None, processes.gather(damage)), None)  # As any process found it.
            if not damage:
                return found
            if step == steps[-1]:
                advice = "Name another step." if self.which else "No earlier one is intact. Restore a copy."
                raise InputError(f"{damage} {advice}")
            log.warning("%s Trying the one before it.", damage)
        return None

    def has_only_export(self) -> bool:
        """Whether the run was finished, and its checkpoints were then deleted."""
        has_weights = any(file.suffix == ".safetensors" for file in children(self.path / EXPORT))
        return has_weights and not self.checkpoints.steps()

    def _open(self, step: int) -> Checkpoint:
        record = self.checkpoints.record(step)
        checkpoint = Checkpoint(record, self.checkpoints.files(record), self.config)
        checkpoint.check(lambda name: "/" not in name)  # Orbax's own, which a restore has no use for.
        return checkpoint

    def _candidates(self) -> list[int]:
        if self.which:
            return [self.checkpoints.choose(self.which, metric=self.config.checkpoint.best)]
        return self.checkpoints.steps()[::-1]


def exactness_in(description: Mapping[str, Any]) -> Exactness | None:
    """In config.json, or in the event of a start."""
    match description.get("exactness"):
        case {"replica": str(replica), "conditions": dict(conditions)}:
            return Exactness(replica, conditions)
    return None
