"""What `MODEL` names: a model on the hub or in a folder, or a checkpoint of a run."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

from meshloom import settings
from meshloom.data.files import cache_folder
from meshloom.data.locations import absolute, locate
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, named_params
from meshloom.models.heads import Head, Model, abstract_model
from meshloom.pretrained.configs import FAMILIES
from meshloom.pretrained.family import Stored
from meshloom.pretrained.folder import Pretrained
from meshloom.runs import arrays
from meshloom.runs.directory import RunDirectory

log = logging.getLogger(__name__)

# What a model needs to be used as it was trained, besides its weights and labels.
_REMEMBERED = r"data\.(length|verbatim|\w+_field)|task\.(?!labels|fresh_head|regression).*"

Wanted = Mapping[str, tuple[Param, Stored]]


def remembered(chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in chosen.items() if re.fullmatch(_REMEMBERED, key) and value is not None
    }


class SavedRun:
    """A run's checkpoint, seen as a `Pretrained` is: by the names that its export would have."""

    def __init__(self, name: str, directory: RunDirectory) -> None:
        self.name, self.config, self._directory = name, directory.config, directory
        self.model, self.tokenizer = self.config.model, directory.tokenizer
        self.head = self.config.make_task(self.tokenizer).head
        self.settings: Mapping[str, Any] = settings.keys(self.config)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for stored in self._stored.values() for name in stored.names}

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        here = {(stored.names[0], stored.columns.start): path for path, stored in self._stored.items()}
        paths = {path: here[stored.names[0], stored.columns.start] for path, (_, stored) in wanted.items()}
        with self._directory.checkpoint(scratch=cache_folder(None) / "scratch") as found:
            if found is None:
                raise InputError(f"{self.name} has no checkpoint yet. Let it train until it saves one.")
            like = {paths[path]: param for path, (param, _) in wanted.items()}
            params = arrays.read(found[1], {"model": like}, layout)["model"]
        return {path: params[paths[path]] for path in wanted}

    @functools.cached_property
    def _stored(self) -> dict[str, Stored]:
        return FAMILIES[self.model.architecture].stored(abstract_model(self.model, self.head), self.head.kind)


Origin = Pretrained | SavedRun


def open_model(name: str) -> Origin:
    require(name, "The model's name is empty. If it comes from a shell variable, check that it is set.")
    if not name.startswith(("http://", "https://")) and (
        RunDirectory(locate(name)).holds_run()
        or (re.search(r"@(best|\d+)$", name) and not locate(name).is_dir())
    ):
        return SavedRun(name, RunDirectory.named(name))
    return Pretrained(name)


def lasting_name(name: str) -> str:
    """One that means the same from any working folder."""
    path = re.sub(r"@(best|\d+)$", "", name)
    return absolute(name) if any(locate(x).exists() for x in (name, path, f"{name}.index")) else name


def match(origin: Origin, like: Model, head: Head, *, fresh_head: bool = False, complete: bool) -> Wanted:
    """The weights of the abstract model `like` that the origin has. Every other tensor is reported by name.

    The body must be whole. Unless `complete`, layers of the head that the origin lacks start fresh.
    """
    params, shapes = named_params(like), origin.shapes
    stored = FAMILIES[origin.model.architecture].stored(like, head.kind)
    renamed = not origin.head.is_named and len(origin.head.labels) == len(head.labels)
    same_classes = not fresh_head and origin.head.kind == head.kind and (origin.head == head or renamed)
    held = {path.partition(".")[0] for path, each in stored.items() if each.names[0] in shapes}
    held -= set() if same_classes or complete else {"classes"}

    wanted = {
        path: (params[path], each)
        for path, each in stored.items()
        if complete or each.in_body or path.partition(".")[0] in held
    }
    used = {name: each.shape for _, each in wanted.values() for name in each.names}
    if missing := [name for name in used if name not in shapes]:
        advice = "If that is its head, fine-tune it first. " * complete
        raise InputError(
            f"{origin.name} lacks {_listing(missing)}. {advice}Check its config, or copy it again."
        )
    for name, shape in used.items():
        require(
            shapes[name] == shape,
            f"{origin.name}: {name} has the shape {shapes[name]}, where the model needs {shape}. "
            "Check its config.json, and any model settings that you have changed.",
        )
    if unused := [name for name in shapes if name not in used]:
        log.warning("Not used from %s: %s.", origin.name, _listing(unused))
    if fresh := [each.names[0] for path, each in stored.items() if path not in wanted]:
        log.warning("Starting fresh, from random weights: %s.", _listing(fresh))
    return wanted


def _listing(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
