"""What `MODEL` names: a model on the hub or in a folder, or a checkpoint of a run."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError, require
from meshloom.jobs.lora.factors import to_adapter
from meshloom.jobs.lora.targets import Targets
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.pretrained.adapted import AdapterFolder, merged_weights, require_same_base
from meshloom.pretrained.adapter import ADAPTER_CONFIG, Adapter
from meshloom.pretrained.folder import ModelFolder, PretrainedModel
from meshloom.pretrained.kept_files import KeptFiles, kept_generation
from meshloom.pretrained.legacy.checkpoints import find_checkpoint
from meshloom.pretrained.sentence.files import MODULES
from meshloom.pretrained.tensor_map import TensorSlice, Wanted, each_tensor, tensor_map
from meshloom.rundir.checkpoints import Record
from meshloom.rundir.directory import ADAPTER, BASE, EXPORT, KEPT, Checkpoint, RunDirectory
from meshloom.rundir.status import read_status
from meshloom.storage.files import cache_folder
from meshloom.storage.hub import at_commit, model_file
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.registry import TASKS

log = logging.getLogger(__name__)

T = TypeVar("T")

REFERENCE_CHECKSUM = "reference_checksum"
"""A key among the exported settings."""
MOVED_BASE = "Restore it, or say where it is now with `meshloom resume DIR --set lora.base=MODEL`."
_STEP_SUFFIX = r"@(best|\d{1,39})$"  # Any other is a revision on the hub, where a commit has 40 digits.


def open_pretrained(name: str, *, cache: str | None = None) -> PretrainedModel:
    require(name, "The model's name is empty. If it comes from a shell variable, check that it is set.")
    if not _names_run(name):
        kind = AdapterFolder if _names_adapter(name) else ModelFolder
        return kind(name, cache=cache_folder(cache))
    directory = RunDirectory.named(name)
    require(
        not directory.config.is_own,
        f"{name} is a run of a model that is not a Transformer of ours. Its weights are in its export/.",
    )
    if directory.has_only_export():
        return ExportedRun(name, directory, cache=cache_folder(cache))
    return (SavedLoraRun if directory.config.lora.rank else SavedRun)(name, directory)


def open_base(config: RunConfig, run: Path) -> ModelFolder:
    """The frozen weights of a LoRA run."""
    try:
        return ModelFolder(
            config.lora.base or str(run / BASE), cache=cache_folder(config.cache), as_base=True
        )
    except InputError as error:
        raise InputError(f"The base of {run} cannot be opened. {error} {MOVED_BASE}") from None


def with_adapter(pretrained: PretrainedModel) -> PretrainedModel:
    """For a LoRA run whose checkpoints were deleted, its adapter in place of its export."""
    if isinstance(pretrained, ExportedRun) and pretrained.config.lora.rank:
        return AdapterFolder(
            str(pretrained.directory.path / ADAPTER), cache=cache_folder(pretrained.config.cache)
        )
    return pretrained


def exported_settings(
    config: RunConfig, init_commit: str | None, fingerprints: Mapping[str, str]
) -> dict[str, Any]:
    """Those that a model needs in order to be used as it was trained, and to be scored against its start."""
    chosen = config.exported(settings.keys(config))
    if TASKS[config.recipe].has_reference:
        chosen["task.reference"] = config.task.reference or (
            config.init and at_commit(config.init, init_commit)
        )
        chosen[REFERENCE_CHECKSUM] = fingerprints.get("reference")
    return chosen


def lasting_name(name: str) -> str:
    """One that means the same from any working folder."""
    paths = (name, re.sub(_STEP_SUFFIX, "", name), f"{name}.index")
    return absolute(name) if any(locate(path).exists() for path in paths) else name


class ExportedRun(ModelFolder):
    """A finished run whose checkpoints were deleted. Its export stands in for them."""

    def __init__(self, name: str, directory: RunDirectory, *, cache: Path) -> None:
        export = directory.path / EXPORT
        step = read_status(directory.path).exported_step
        of_step = f", which is of step {step:,}" if step else ""
        names_export = (None, str(step), "best" if directory.config.exports_best else None)
        require(
            directory.which in names_export,
            f"{name}: the run has no checkpoints any more. Name {export}{of_step}.",
        )
        log.info("The run has no checkpoints. Using %s%s.", export, of_step)
        super().__init__(str(export), cache=cache)
        self.config = directory.config
        self.directory = directory


class SavedRun:
    """A run's checkpoint as a pretrained model, whose tensors have the names that its export would give."""

    def __init__(self, name: str, directory: RunDirectory) -> None:
        config = directory.config
        self.name = name
        self.config = config
        self.model = config.model
        self.tokenizer = directory.tokenizer
        self.head = TASKS[config.recipe].objective(config.task, config.model).head
        self.settings: Mapping[str, Any] = exported_settings(
            config, directory.init_commit, directory.description.get("fingerprints", {})
        )
        self.commit: str | None = None
        self.directory = directory
        self.record: Record | None = None
        """Of the checkpoint that was read. It is known only then, as a damaged one is passed over."""

    @property
    def generation(self) -> Mapping[str, Any]:
        return kept_generation(self.kept_files)

    @property
    def kept_files(self) -> KeptFiles:
        return self.directory.kept_files

    @property
    def sentence_folder(self) -> str | None:
        return str(self.directory.path / KEPT) if MODULES in self.kept_files else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: where.shape for where in self._tensor_map.values() for name in where.stored_names}

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        params, _ = self._from_checkpoint(lambda checkpoint: self._read_from(checkpoint, wanted, layout))
        return params

    def tensors(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        layout = Layout()

        def check_weights(checkpoint: Checkpoint) -> None:
            """First, as it is too late for another checkpoint once a tensor has been given."""
            checkpoint.check(lambda file: file.startswith("model."))

        _, checkpoint = self._from_checkpoint(check_weights)

        def weight(path: str) -> Param:
            return self._read_from(checkpoint, {path: wanted[path]}, layout)[path]

        slices = {path: where for path, (_, where) in wanted.items()}
        yield from each_tensor(slices, weight, layout, dtype=dtype)

    def _from_checkpoint(self, read: Callable[[Checkpoint], T]) -> tuple[T, Checkpoint]:
        found = self.directory.from_checkpoint(read)
        if found is None:
            error = read_status(self.directory.path).error
            raise InputError(
                f"{self.name} has no checkpoint, as it failed before it saved one: {error}"
                if error
                else f"{self.name} has no checkpoint yet. Let it train until it saves one."
            )
        _, checkpoint = found
        self.record = checkpoint.record
        if self.directory.which is None:
            self._say_which(checkpoint.record.step)
        elif self.directory.which == "best":
            log.info("%s is step %s.", self.name, f"{checkpoint.record.step:,}")
        return found

    def _say_which(self, step: int) -> None:
        """Where the last checkpoint may not be the model that the user has in mind."""
        status = read_status(self.directory.path)
        using = f"Using step {step:,}, the last checkpoint of {self.name}."
        if status.error:
            log.warning("%s The run then failed: %s", using, status.error)
        elif status.exported_step not in (None, step):
            export = self.directory.path / EXPORT
            log.warning(
                "%s Its export is of step %s. For that, name %s.", using, f"{status.exported_step:,}", export
            )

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


class SavedLoraRun(SavedRun):
    """Its tensors are those of its base, merged with the checkpoint's adapter."""

    @functools.cached_property
    def base(self) -> ModelFolder:
        base = open_base(self.config, self.directory.path)
        require_same_base(
            base, self.directory.description["fingerprints"]["base"], of=self.name, fix=MOVED_BASE
        )
        return base

    @functools.cached_property
    def adapter(self) -> Adapter:
        layout = Layout()
        targets = Targets.of(self.config, self.head)
        like = {"model": targets.frozen.changing(jax.eval_shape(targets.build, jax.random.key(0)))}
        stored, _ = self._from_checkpoint(lambda checkpoint: checkpoint.read(like, layout))
        return to_adapter(stored["model"], targets, self.base, layout)

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        return merged_weights(self.base, self.adapter, self.model).read(wanted, layout)

    def tensors(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        return merged_weights(self.base, self.adapter, self.model).each_tensor(wanted, dtype=dtype)


Adapted = AdapterFolder | SavedLoraRun
"""What has a `base` and an `adapter`."""


def _names_adapter(name: str) -> bool:
    return not find_checkpoint(name) and model_file(name, ADAPTER_CONFIG) is not None


def _names_run(name: str) -> bool:
    if name.startswith(("http://", "https://")):
        return False
    has_step = re.search(_STEP_SUFFIX, name) and not locate(name).is_dir()
    return bool(has_step) or RunDirectory(locate(name)).holds_run()
