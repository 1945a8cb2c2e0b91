"""What `MODEL` names: a model on the hub or in a folder, or a checkpoint of a run."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.models.heads import abstract_model
from meshloom.pretrained.configs import FAMILIES
from meshloom.pretrained.family import Stored
from meshloom.pretrained.folder import ModelFolder
from meshloom.rundir import arrays
from meshloom.rundir.directory import RunDirectory
from meshloom.storage.files import cache_folder
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.registry import kind_of

# What a model needs to be used as it was trained, besides its weights and labels. That leaves out its files.
_REMEMBERED = (
    r"recipe|data\.((target_)?length|verbatim|documents|\w+_field)"
    r"|task\.(?!labels|fresh_head|regression|retrieved|.*[._]data$).*"
)
_OF_WRITERS = r"decode\.(beams|length_penalty|max_new_tokens)"

Wanted = Mapping[str, tuple[Param, Stored]]


def remembered(chosen: Mapping[str, Any]) -> dict[str, Any]:
    kept = _REMEMBERED + f"|{_OF_WRITERS}" * (kind_of(chosen.get("recipe")) in ("lm", "seq2seq"))
    stated = {key: value for key, value in chosen.items() if value is not None or key.startswith("task.")}
    return {key: value for key, value in stated.items() if re.fullmatch(kept, key)}


class SavedRun:
    """A run's checkpoint, seen as a `ModelFolder` is: by the names that its export would have."""

    def __init__(self, name: str, directory: RunDirectory, *, cache: Path) -> None:
        self._scratch = cache / "scratch"
        self.name = name
        self.config = directory.config
        self._directory = directory
        require(
            not self.config.is_own,
            f"{name} is a run of a model that is not a Transformer of ours. Its weights are in its export/.",
        )
        self.model = self.config.model
        self.tokenizer = directory.tokenizer
        self.head = self.config.make_task(self.tokenizer).head
        self.settings: Mapping[str, Any] = settings.keys(self.config)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for stored in self._stored.values() for name in stored.names}

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        here = {(stored.names[0], stored.columns.start): path for path, stored in self._stored.items()}
        paths = {path: here[stored.names[0], stored.columns.start] for path, (_, stored) in wanted.items()}
        with self._directory.checkpoint(scratch=self._scratch) as found:
            if found is None:
                raise InputError(f"{self.name} has no checkpoint yet. Let it train until it saves one.")
            like = {paths[path]: param for path, (param, _) in wanted.items()}
            params = arrays.read(found[1], {"model": like}, layout)["model"]
        return {path: params[paths[path]] for path in wanted}

    @functools.cached_property
    def _stored(self) -> dict[str, Stored]:
        return FAMILIES[self.model.architecture].stored(abstract_model(self.model, self.head), self.head.kind)


PretrainedModel = ModelFolder | SavedRun


def open_model(name: str, *, cache: str | None = None) -> PretrainedModel:
    require(name, "The model's name is empty. If it comes from a shell variable, check that it is set.")
    if not name.startswith(("http://", "https://")) and (
        RunDirectory(locate(name)).holds_run()
        or (re.search(r"@(best|\d+)$", name) and not locate(name).is_dir())
    ):
        return SavedRun(name, RunDirectory.named(name), cache=cache_folder(cache))
    return ModelFolder(name, cache=cache_folder(cache))


def lasting_name(name: str) -> str:
    """One that means the same from any working folder."""
    path = re.sub(r"@(best|\d+)$", "", name)
    return absolute(name) if any(locate(x).exists() for x in (name, path, f"{name}.index")) else name
