"""Expert parallelism: each device holds some experts, and applies them to the tokens of all its peers.

Tokens are all-gathered along `expert`, and the results reduce-scattered. An all-to-all would need a bound on
what one device sends another, and so would drop tokens or send as much as this does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.mesh.layout import Layout, named_sharding
from meshloom.mesh.param import EXPERT

Axes = tuple[str, ...]

COPIES = "copies"
"""A dimension with an entry for each group of devices that has the same experts, but other tokens."""


@dataclass(frozen=True)
class ExpertParallel:
    layout: Layout

    def axes_of(self, dim: str) -> Axes:
        """Inside the experts. Whatever the rules, `embed` is whole and an axis has one job."""
        expert = self.layout.axes_of(EXPERT)
        mlp = _without(self.layout.axes_of("mlp"), expert)
        batch = _without(self.layout.axes_of("batch"), (*mlp, *expert)) + expert
        seq = _without(self.layout.axes_of("seq"), (*mlp, *batch))
        copies = _without((*batch, *seq), expert)
        return {EXPERT: expert, "mlp": mlp, "batch": batch, "seq": seq, COPIES: copies}.get(dim, ())

    def ways(self, dim: str) -> int:
        return math.prod(self.layout.sizes[axis] for axis in self.axes_of(dim))

    def padded(self, x: jax.Array, value: int) -> jax.Array:
        """An array of [batch, seq, ...], with as many more tokens as make the devices' shares equal."""
        widths = [(0, -size % self.ways(dim)) for dim, size in zip(("batch", "seq"), x.shape, strict=False)]
        return jnp.pad(x, [*widths, *[(0, 0)] * (x.ndim - 2)], constant_values=value)

    def on_each_device(self, function: Callable[..., Any], *, inputs: Any, outputs: Any) -> Any:
        """The last two are prefixes of the arguments and the result, with dimensions' names as leaves."""
        if self.layout.size == 1:
            return function

        def spec(dims: str) -> Any:
            return named_sharding(self.layout, [self.axes_of(dim) for dim in dims.split()]).spec

        in_specs, out_specs = jax.tree.map(spec, (inputs, outputs))
        mesh = self.layout.device_mesh
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    # The rest is for a function on each device.

    def first_expert(self, held: int) -> jax.Array | int:
        axes = self.axes_of(EXPERT)
        return held * jax.lax.axis_index(axes) if axes else 0

    def gather(self, x: jax.Array) -> jax.Array:
        """From the device's [batch, seq, ...] to the [tokens, ...] of all its peers."""
        tokens = jax.lax.collapse(x, 0, 2)
        axes = self.axes_of(EXPERT)
        return jax.lax.all_gather(tokens, axes, tiled=True) if axes else tokens

    def scatter(self, partial: jax.Array, like: jax.Array) -> jax.Array:
        """The other way, adding up what all the experts, and all the parts of each, have for a token."""
        partial = partial.astype(like.dtype)
        if axes := self.axes_of(EXPERT):
            partial = jax.lax.psum_scatter(partial, axes, tiled=True)
        return jax.lax.psum(partial, self.axes_of("mlp")).reshape(like.shape)


def _without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)
