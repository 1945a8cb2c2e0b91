"""A model's weights are trainable or frozen. Frozen ones have no gradient and no optimizer state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from meshloom.mesh.param import LAYER, Param, dotted, named_params, with_params
from meshloom.nn.stack import Stack


@dataclass(frozen=True)
class Frozen:
    layers: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Paths, each with its frozen layers. A weight that is not stacked has only layer 0."""

    @classmethod
    def of(cls, layers: Mapping[str, tuple[int, ...]]) -> Self:
        """Without the paths that have no frozen layer."""
        return cls(tuple((path, frozen) for path, frozen in layers.items() if frozen))

    def trainable(self, model: Any) -> Any:
        """The model itself if nothing is frozen, and otherwise what is left of its Params, by path."""
        if not self.layers:
            return model
        params = named_params(model)
        for path, layers in self._trainable_layers(model).items():
            param = params.pop(path)
            if layers.size:
                params[path] = replace(param, value=param.value[layers])
        return params

    def changing(self, model: Any) -> dict[str, Param]:
        """By path, the Params of which any layer is trainable."""
        fixed = {path for path, layers in self._trainable_layers(model).items() if not layers.size}
        return {path: param for path, param in named_params(model).items() if path not in fixed}

    def merged(self, model: Any, trainable: Any) -> Any:
        """The model with other values for what is trainable."""
        if not self.layers:
            return trainable
        params = named_params(model)
        changed = dict(trainable)
        for path, layers in self._trainable_layers(model).items():
            if layers.size:
                part = trainable[path].value
                whole = params[path].value.astype(part.dtype)
                changed[path] = replace(params[path], value=whole.at[layers].set(part))
        return with_params(model, changed)

    def annotate_stacks(self, model: Any) -> Any:
        """The model with each stack's `frozen` filled in, so that the backward pass can skip those layers."""

        def annotate(path: Any, node: Any) -> Any:
            if not isinstance(node, Stack):
                return node
            prefix = f"{dotted(path)}.blocks."
            inside = [
                (name.removeprefix(prefix), layers) for name, layers in self.layers if name.startswith(prefix)
            ]
            return replace(node, frozen=tuple(inside))

        if not self.layers:
            return model
        return jax.tree.map_with_path(annotate, model, is_leaf=lambda node: isinstance(node, Stack))

    def _trainable_layers(self, model: Any) -> dict[str, np.ndarray]:
        params = named_params(model)
        depths = {path: params[path].sizes.get(LAYER, 1) for path, _ in self.layers}
        return {path: np.setdiff1d(range(depths[path]), frozen) for path, frozen in self.layers}
