"""Matching a model's weights with the tensors of an origin, and accounting for each that is left over."""

import logging
from dataclasses import dataclass

import numpy as np

from meshloom.errors import require
from meshloom.jobs.pretrained import PretrainedModel, Wanted
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, named_params
from meshloom.mesh.placement import to_devices, to_host
from meshloom.models.heads import Head, Model
from meshloom.pretrained.configs import FAMILIES
from meshloom.pretrained.family import require_tensors, some
from meshloom.tasks.labels import Labels, listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    origin: PretrainedModel
    wanted: Wanted
    classes: list[int] | None
    """For each label, its number in the origin."""

    def read(self, layout: Layout) -> dict[str, Param]:
        params = self.origin.read(self.wanted, layout)
        for path, param in params.items():
            if path.startswith("classes.") and self.classes:
                params[path] = to_devices(
                    layout, np.take(to_host(layout, param), self.classes, axis=-1), param
                )
        return params


def match(
    origin: PretrainedModel, like: Model, head: Head, *, fresh_head: bool = False, complete: bool
) -> Match:
    """The weights of the abstract model `like` that the origin has.

    The body must be whole. Unless `complete`, layers of the head that the origin lacks start fresh.
    """
    params = named_params(like)
    shapes = origin.shapes
    stored = FAMILIES[origin.model.architecture].stored(like, head.kind)
    classes = None if fresh_head else _numbers_in(origin.head, head)
    require(
        classes is not None or not (complete and head.labels),
        f"task.labels are not those of {origin.name}: {listing(origin.head.labels)}. List those.",
    )
    held = {path.partition(".")[0] for path, each in stored.items() if each.names[0] in shapes}
    if classes is None or origin.head.kind != head.kind:
        held.discard("classes")
    wanted = {
        path: (params[path], each)
        for path, each in stored.items()
        if complete or each.in_body or path.partition(".")[0] in held
    }

    needed = [each for _, each in wanted.values()]
    advice = "If that is its head, fine-tune it first. "
    if unused := require_tensors(origin.name, shapes, needed, advice=advice * complete):
        log.warning("Not used from %s: %s.", origin.name, some(unused))
    if fresh := [each.names[0] for path, each in stored.items() if path not in wanted]:
        log.warning("Starting fresh, from random weights: %s.", some(fresh))
    return Match(origin, wanted, classes)


def _numbers_in(theirs: Head, ours: Head) -> list[int] | None:
    """None if the labels are other ones. Those of a head without names are taken in order."""
    every = list(range(len(theirs.labels)))
    if len(ours.labels) != len(every):
        return None
    found = [number for number in map(Labels(theirs.labels).find, ours.labels) if number is not None]
    return found if sorted(found) == every else None if theirs.is_named else every
