"""A job's weights: which are drawn, which are loaded from a pretrained model, and which are frozen."""

import fnmatch
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, cast, named_params
from meshloom.mesh.placement import check_rules, idle_axes, padded_shapes, to_devices, to_host
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.tensor_map import TensorSlice, Wanted, first_few, require_tensors, tensor_map
from meshloom.tasks.shared.labels import Labels, listing
from meshloom.training.freezing import Frozen
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import Blueprint

log = logging.getLogger(__name__)


def make_blueprint(config: RunConfig, head: Head, layout: Layout, *, steps: int) -> Blueprint:
    def make_model(key: jax.Array) -> Model:
        return cast(config.model.build(key, head), config.train.weight_dtype)

    frozen = Frozen()
    if layout.rules or config.train.freeze:
        model = config.model.abstract(head)
        check_rules(layout, model)
        idle = idle_axes(layout, padded_shapes(layout, model), "batch", "seq")
        if layout.rules and idle:
            log.warning("With these rules, the mesh's %s splits nothing.", " and ".join(idle))
        frozen = _choose_frozen(config.train.freeze, tensor_map(config.model, model, head.kind))
    optimizer = make_optimizer(config.optimizer, steps=steps, layout=layout, dtype=config.train.dtype)
    return Blueprint(make_model, optimizer, layout, frozen)


@dataclass(frozen=True)
class PretrainedWeights:
    pretrained: PretrainedModel
    wanted: Wanted
    label_order: list[int] | None
    """For each label, its number in the pretrained model."""

    def load(self, layout: Layout) -> dict[str, Param]:
        params = self.pretrained.read(self.wanted, layout)
        for path, param in params.items():
            if path.startswith("classes.") and self.label_order:
                params[path] = to_devices(
                    layout, np.take(to_host(layout, param), self.label_order, axis=-1), param
                )
        return params


def find_weights(
    pretrained: PretrainedModel,
    config: ModelConfig,
    like: Model,
    head: Head,
    *,
    fresh_head: bool = False,
    complete: bool,
) -> PretrainedWeights:
    """The weights of the abstract model `like` that the pretrained one has. Each left over gets a notice.

    The body must be whole. Unless `complete`, layers of the head that are not there start fresh.
    """
    params = named_params(like)
    shapes = pretrained.shapes
    slices = tensor_map(config, like, head.kind)
    label_order = None if fresh_head else _label_order(pretrained.head, head)
    require(
        label_order is not None or not (complete and head.labels),
        f"task.labels are not those of {pretrained.name}: {listing(pretrained.head.labels)}. List those.",
    )
    present = {path.partition(".")[0] for path, where in slices.items() if where.names[0] in shapes}
    if label_order is None or pretrained.head.kind != head.kind:
        present.discard("classes")
    wanted = {
        path: (params[path], where)
        for path, where in slices.items()
        if complete or where.in_body or path.partition(".")[0] in present
    }

    advice = "If that is its head, fine-tune it first. " if complete else ""
    unused = require_tensors(pretrained.name, shapes, [where for _, where in wanted.values()], advice=advice)
    if unused:
        log.warning("Not used from %s: %s.", pretrained.name, first_few(unused))
    fresh = [where.names[0] for path, where in slices.items() if path not in wanted]
    if fresh:
        log.warning("Starting fresh, from random weights: %s.", first_few(fresh))
    return PretrainedWeights(pretrained, wanted, label_order)


def _label_order(theirs: Head, ours: Head) -> list[int] | None:
    """None if the labels are other ones. Those of a head without names are taken in order."""
    in_order = list(range(len(theirs.labels)))
    if len(ours.labels) != len(in_order):
        return None
    found = [number for number in map(Labels(theirs.labels).find, ours.labels) if number is not None]
    if sorted(found) == in_order:
        return found
    return None if theirs.is_named else in_order


def _choose_frozen(patterns: Sequence[str], slices: Mapping[str, TensorSlice]) -> Frozen:
    """A pattern is a glob for some dotted parts of an exported name: `embeddings`, `layer.[0-11]`."""

    def is_frozen(name: str) -> bool:
        return any(_matches(name, pattern) for pattern in patterns)

    names = {name for where in slices.values() for name in where.names}
    samples = ", ".join(dict.fromkeys(where.names[0].rpartition(".")[0] for where in slices.values()))
    for pattern in patterns:
        require(
            any(_matches(name, pattern) for name in names),
            f"train.freeze: {pattern!r} matches no weight. There are {samples}.",
        )
    count = sum(map(is_frozen, names))
    require(count < len(names), "train.freeze matches every weight, which leaves nothing to train.")
    if count:
        log.info("Freezing %s of the %s tensors.", count, len(names))
    layers = {
        path: tuple(layer for layer, name in enumerate(where.names) if is_frozen(name))
        for path, where in slices.items()
    }
    return Frozen(tuple((path, frozen) for path, frozen in layers.items() if frozen))


def _matches(name: str, pattern: str) -> bool:
    if span := re.search(r"\[(\d{1,4})-(\d{1,4})\]", pattern):  # A glob would read that as single digits.
        numbers = [n for n in re.findall(r"\d+", name) if int(span[1]) <= int(n) <= int(span[2])]
        return any(_matches(name, pattern.replace(span[0], number, 1)) for number in numbers)
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
