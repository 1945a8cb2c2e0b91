"""Leaving weights, or some layers of a stacked weight, out of the gradient and of the optimizer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshloom.mesh.param import LAYER, named_params, with_params


@dataclass(frozen=True)
class Frozen:
    layers: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Paths, each with its frozen layers. A weight that is not stacked has only layer 0."""

    def trained(self, model: Any) -> Any:
        """The model itself if nothing is frozen, and otherwise what is left of its Params, by path."""
        if not self.layers:
            return model
        params = named_params(model)
        for path, kept in self._kept(model).items():
            param = params.pop(path)
            if kept.size:
                params[path] = replace(param, value=param.value[kept])
        return params

    def merged(self, model: Any, trained: Any) -> Any:
        """The model with other values for what is trained."""
        if not self.layers:
            return trained
        params = named_params(model)
        changed = dict(trained)
        for path, kept in self._kept(model).items():
            if kept.size:
                whole = params[path].value
                part = trained[path].value
                changed[path] = replace(params[path], value=whole.astype(part.dtype).at[kept].set(part))
        return with_params(model, changed)

    def _kept(self, model: Any) -> dict[str, np.ndarray]:
        params = named_params(model)
        return {path: np.setdiff1d(range(params[path].sizes.get(LAYER, 1)), of) for path, of in self.layers}
