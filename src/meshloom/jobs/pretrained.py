"""What `MODEL` names: a model on the hub or in a folder, or a checkpoint of a run."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.pretrained.folder import ModelFolder, PretrainedModel
from meshloom.pretrained.kept_files import KeptFiles, kept_generation
from meshloom.pretrained.tensor_map import TensorSlice, Wanted, each_tensor, tensor_map
from meshloom.rundir.checkpoints import Record
from meshloom.rundir.directory import Checkpoint, RunDirectory
from meshloom.storage.files import cache_folder
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.registry import TASKS

_STEP_SUFFIX = r"@(best|\d{1,39})$"  # Any other is a revision on the hub, where a commit has 40 digits.


def open_pretrained(name: str, *, cache: str | None = None) -> PretrainedModel:
    require(name, "The model's name is empty. If it comes from a shell variable, check that it is set.")
    if _names_run(name):
        return SavedRun(name, RunDirectory.named(name), cache=cache_folder(cache))
    return ModelFolder(name, cache=cache_folder(cache))


def lasting_name(name: str) -> str:
    """One that means the same from any working folder."""
    paths = (name, re.sub(_STEP_SUFFIX, "", name), f"{name}.index")
    return absolute(name) if any(locate(path).exists() for path in paths) else name


class SavedRun:
    """A run's checkpoint as a pretrained model, whose tensors have the names that its export would give."""

    def __init__(self, name: str, directory: RunDirectory, *, cache: Path) -> None:
        config = directory.config
        require(
            not config.is_own,
            f"{name} is a run of a model that is not a Transformer of ours. Its weights are in its export/.",
        )
        self.name = name
        self.config = config
        self.model = config.model
        self.tokenizer = directory.tokenizer
        self.head = TASKS[config.recipe].objective(config.task, config.model).head
        self.settings: Mapping[str, Any] = config.exported(settings.keys(config))
        self.commit: str | None = None
        self.directory = directory
        self.record: Record | None = None
        """Of the checkpoint that was read. It is known only then, as a damaged one is passed over."""
        self._scratch = cache / "scratch"

    @property
    def generation(self) -> Mapping[str, Any]:
        return kept_generation(self.kept_files)

    @property
    def kept_files(self) -> KeptFiles:
        return self.directory.kept_files

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: where.shape for where in self._tensor_map.values() for name in where.stored_names}

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        with self._checkpoint() as checkpoint:
            return self._read_from(checkpoint, wanted, layout)

    def tensors(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        layout = Layout()
        with self._checkpoint() as checkpoint:

            def weights() -> Iterator[tuple[str, Param]]:
                for path in wanted:
                    yield from self._read_from(checkpoint, {path: wanted[path]}, layout).items()

            slices = {path: where for path, (_, where) in wanted.items()}
            yield from each_tensor(slices, weights(), layout, dtype=dtype)

    @contextlib.contextmanager
    def _checkpoint(self) -> Iterator[Checkpoint]:
        with self.directory.checkpoint(scratch=self._scratch) as checkpoint:
            if checkpoint is None:
                raise InputError(f"{self.name} has no checkpoint yet. Let it train until it saves one.")
            self.record = checkpoint.record
            yield checkpoint

    def _read_from(self, checkpoint: Checkpoint, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        def identity(where: TensorSlice) -> tuple[str, int]:
            return where.names[0], where.columns.start

        # A model with another head has the same weights under other paths.
        by_tensor = {identity(where): path for path, where in self._tensor_map.items()}
        saved_paths = {path: by_tensor[identity(where)] for path, (_, where) in wanted.items()}
        like = {saved_paths[path]: param for path, (param, _) in wanted.items()}
        params = checkpoint.read({"model": like}, layout)["model"]
        return {path: params[saved_paths[path]] for path in wanted}

    @functools.cached_property
    def _tensor_map(self) -> dict[str, TensorSlice]:
        return tensor_map(self.model, self.model.abstract(self.head), self.head.kind)


def _names_run(name: str) -> bool:
    if name.startswith(("http://", "https://")):
        return False
    has_step = re.search(_STEP_SUFFIX, name) and not locate(name).is_dir()
    return bool(has_step) or RunDirectory(locate(name)).holds_run()
