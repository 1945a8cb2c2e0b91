"""A job's weights: which are drawn, which are loaded from a pretrained model, and which are frozen."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.lora.targets import Targets
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import VOCAB, Param, cast, named_params, with_params
from meshloom.mesh.placement import check_rules, idle_axes, padded_shapes, to_devices, to_host
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.heads import BaseModel
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.sentence.dense import is_dense, read_dense_modules
from meshloom.pretrained.tensor_map import (
    TensorSlice,
    Wanted,
    first_few,
    matches,
    require_tensors,
    tensor_map,
)
from meshloom.tasks.shared.labels import Labels, label_key, listing
from meshloom.training.exact.trainer import ExactBlueprint
from meshloom.training.freezing import Frozen
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import Blueprint

log = logging.getLogger(__name__)


def make_blueprint(config: RunConfig, head: Head, layout: Layout, *, steps: int) -> Blueprint:
    def make_model(key: jax.Array) -> Model:
        return cast(config.model.build(key, head), config.train.weight_dtype)

    blueprint = functools.partial(
        blueprint_for, config, optimizer=optimizer_for(config, layout, steps=steps), layout=layout
    )
    config.lora.require_rank()
    if layout.rules:
        model = config.model.abstract(head)
        check_rules(layout, model)
        idle = idle_axes(layout, padded_shapes(layout, model), "batch", "seq")
        if idle:
            log.warning("With these rules, the mesh's %s splits nothing.", " and ".join(idle))
    if config.lora.rank:
        targets = Targets.of(config, head)
        return blueprint(targets.build, frozen=targets.frozen)
    if not config.train.freeze:
        return blueprint(make_model)
    slices = tensor_map(config.model, config.model.abstract(head), head.kind)
    return blueprint(make_model, frozen=_choose_frozen(config.train.freeze, slices))


def blueprint_for(config: RunConfig, make_model: Callable[[jax.Array], Any], **others: Any) -> Blueprint:
    return (ExactBlueprint if config.train.exact else Blueprint)(make_model, **others)


def optimizer_for(config: RunConfig, layout: Layout, *, steps: int) -> optax.GradientTransformation:
    sharing = None if config.train.exact else layout  # There each replica updates alone.
    return make_optimizer(config.optimizer, steps=steps, layout=sharing, dtype=config.train.dtype)


def load_model(
    pretrained: PretrainedModel, config: ModelConfig, head: Head, layout: Layout, *, new_tokens: bool = False
) -> Model:
    """All of it must be there."""
    like = padded_shapes(layout, config.abstract(head))
    if isinstance(like, BaseModel):  # Nothing reads its pooler, which many folders lack.
        like = replace(like, pooler=None)
    check_rules(layout, like)
    weights = find_weights(pretrained, config, like, head, new_tokens=new_tokens, complete=True)
    return with_params(like, weights.load(layout))


@dataclass(frozen=True)
class PretrainedWeights:
    pretrained: PretrainedModel
    wanted: Wanted
    head: Head
    label_order: list[int | None] | None
    """For each label, its number in the pretrained model, if that has it."""
    classes: Mapping[str, Param]
    """The abstract weights of the last layer, whose outputs may not be those of the pretrained one."""
    grown: Mapping[str, Param]
    """The abstract weights whose vocabulary has more tokens than the pretrained one."""

    def load(
        self, layout: Layout, *, read: Callable[[Wanted, Layout], dict[str, Param]] | None = None
    ) -> dict[str, Param]:
        """`read` stands in for the pretrained model's own."""
        params = (read or self.pretrained.read)(self.wanted, layout)
        for path, like in self.classes.items():
            if path in params and self.label_order:
                converted = self._converted(to_host(layout, params[path]), is_bias=path.endswith("bias"))
                params[path] = to_devices(layout, converted, like)
        for path, like in self.grown.items():
            if path in params:
                params[path] = to_devices(layout, _with_new_tokens(to_host(layout, params[path]), like), like)
        return params

    def _converted(self, values: np.ndarray, *, is_bias: bool) -> np.ndarray:
        """To our labels and units. A new label starts as the mean of the others, and so never leads."""
        assert self.label_order
        theirs = self.pretrained.head
        values = values.astype(float) * (theirs.scale or 1) + (theirs.mean if is_bias and theirs.mean else 0)
        columns = [values.mean(axis=-1) if n is None else values[..., n] for n in self.label_order]
        centred = np.stack(columns, axis=-1) - (self.head.mean if is_bias and self.head.mean else 0)
        return centred / (self.head.scale or 1)


def find_weights(
    pretrained: PretrainedModel,
    config: ModelConfig,
    like: Model,
    head: Head,
    *,
    fresh_head: bool = False,
    new_tokens: bool = False,
    complete: bool,
) -> PretrainedWeights:
    """The weights of the abstract model `like` that the pretrained one has. Each left over gets a notice.

    The body must be whole. Unless `complete`, layers of the head that are not there start fresh.
    With `new_tokens`, the vocabulary may be larger than theirs.
    """
    params = named_params(like)
    shapes = pretrained.shapes
    slices = tensor_map(config, like, head.kind)
    label_order = None if fresh_head else _label_order(pretrained.head, head)
    has_all = (
        label_order is not None and None not in label_order and len(label_order) == pretrained.head.num_labels
    )
    require(
        has_all or not (complete and head.labels),
        f"task.labels are not those of {pretrained.name}: {listing(pretrained.head.labels)}. List those.",
    )
    present = {path.partition(".")[0] for path, where in slices.items() if where.names[0] in shapes}
    # By their modules, so that pickled weights are refused as missing, and a further layer starts fresh.
    present.discard("dense")
    modules = (
        read_dense_modules(pretrained.sentence_folder) if head.dense and pretrained.sentence_folder else []
    )
    their_dense = tuple(f"dense.{number}." for number in range(len(modules)))
    if label_order is None or pretrained.head.kind != head.kind:
        present.discard("classes")
    classes = {path: param for path, param in params.items() if path.startswith("classes.")}
    if "classes" in present and head.labels and not has_all:
        their_model = config.abstract(pretrained.head)
        params |= {path: param for path, param in named_params(their_model).items() if path in classes}
        slices = tensor_map(config, their_model, head.kind)
        kept = [
            name for name, number in zip(head.labels, label_order or (), strict=True) if number is not None
        ]
        log.warning("The head keeps its weights for %s of the %s labels.", len(kept), len(head.labels))
    grown = {}
    if new_tokens and config.vocab != pretrained.model.vocab:
        smaller = replace(config, vocab=pretrained.model.vocab).abstract(head)
        grown = {path: param for path, param in params.items() if VOCAB in param.dims}
        params |= {path: param for path, param in named_params(smaller).items() if path in grown}
        slices = tensor_map(config, smaller, head.kind)
    wanted = {
        path: (params[path], where)
        for path, where in slices.items()
        if complete or where.in_body or path.partition(".")[0] in present or path.startswith(their_dense)
    }

    advice = "If that is its head, fine-tune it first. " if complete else ""
    unused = require_tensors(pretrained.name, shapes, [where for _, where in wanted.values()], advice=advice)
    if head.kind == "none":
        unused = [name for name in unused if "pooler." not in name]
    if unused := [name for name in unused if not is_dense(name)]:  # An export keeps those as files.
        log.warning("Not used from %s: %s.", pretrained.name, first_few(unused))
    fresh = [where.names[0] for path, where in slices.items() if path not in wanted]
    if fresh:
        log.warning("Starting fresh, from random weights: %s.", first_few(fresh))
    return PretrainedWeights(pretrained, wanted, head, label_order, classes, grown)


def _with_new_tokens(table: np.ndarray, like: Param) -> np.ndarray:
    """Each starts as the mean of the others, and so has no more than the mean logit (Hewitt, 2021)."""
    mean = table.mean(axis=0, dtype=np.float64, keepdims=True).astype(table.dtype)
    return np.concatenate([table, mean.repeat(like.sizes[VOCAB] - len(table), axis=0)])


def _label_order(theirs: Head, ours: Head) -> list[int | None] | None:
    """None if the labels are other ones. Those of a head without names are taken in order."""
    known = Labels(theirs.labels)
    found = list(map(known.find, ours.labels))
    in_order = list(range(len(theirs.labels)))
    if len(found) == len(in_order) and set(found) == set(in_order):
        return found
    if not theirs.is_named or (ours.is_regression and not ours.is_named):
        return list(in_order) if len(found) == len(in_order) else None
    # A number stands for a name only in a whole set, and every tagger has O.
    pairs = list(zip(ours.labels, found, strict=True))
    found = [
        n if n is not None and label_key(theirs.labels[n]) == label_key(name) else None for name, n in pairs
    ]
    shared = [name for name, number in zip(ours.labels, found, strict=True) if number is not None]
    return found if set(shared) - {"O"} and theirs.is_regression == ours.is_regression else None


def _choose_frozen(patterns: Sequence[str], slices: Mapping[str, TensorSlice]) -> Frozen:
    def is_frozen(name: str) -> bool:
        return any(matches(name, pattern) for pattern in patterns)

    names = {name for where in slices.values() for name in where.names}
    samples = ", ".join(dict.fromkeys(where.names[0].rpartition(".")[0] for where in slices.values()))
    for pattern in patterns:
        require(
            any(matches(name, pattern) for name in names),
            f"train.freeze: {pattern!r} matches no weight. There are {samples}.",
        )
    count = sum(map(is_frozen, names))
    require(count < len(names), "train.freeze matches every weight, which leaves nothing to train.")
    if count:
        log.info("Freezing %s of the %s tensors.", count, len(names))
    layers: dict[str, tuple[int, ...]] = {}
    for path, where in slices.items():
        by_layer = where.by_layer(list(map(is_frozen, where.names)))
        require(
            all(all(layer) or not any(layer) for layer in by_layer),
            "train.freeze matches only some of a layer's experts, which are frozen together or not at all. "
            "Widen the pattern, as in layers.0.*.experts.",
        )
        layers[path] = tuple(number for number, layer in enumerate(by_layer) if all(layer))
    return Frozen.of(layers)
