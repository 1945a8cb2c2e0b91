"""Pipeline parallelism: microbatches flow through stages that each hold some of the layers.

The stages are a dimension of every array, split over the mesh, so one tick is a `vmap` and a shift by one,
which the partitioner makes a send to the next device (Xu et al., 2021). The backward pass is JAX's own.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import LAYER

Stage = Callable[[Layout, Any, jax.Array, Any], jax.Array]
"""Takes the layout inside a stage, that stage's layers, a microbatch's vectors, and what goes with those."""


def pipeline(
    stage: Stage, layers: Any, x: jax.Array, beside: Any, *, layout: Layout, microbatches: int | None
) -> jax.Array:
    """`x` after all the layers, in `microbatches + stages - 1` ticks.

    Every array of `layers` starts with the layer. `x` and those of `beside` start with [batch, seq].
    """
    axes = layout.axes_of(LAYER)
    stages = layout.ways(LAYER)
    shards = layout.batch_shards
    count = microbatches or math.gcd(len(x) // shards, 2 * stages)
    inside = layout.without(*axes)
    layers = jax.tree.map(lambda a: a.reshape(stages, -1, *a.shape[1:]), layers)
    beside, structure = jax.tree.flatten(beside)

    def one_stage(layers: Any, x: jax.Array, beside: Any) -> jax.Array:
        return stage(inside, layers, x, jax.tree.unflatten(structure, beside))

    def staged(a: jax.Array, *outer: str) -> jax.Array:
        return layout.constrain(a, [*outer, LAYER, "batch", "seq"])

    def queued(a: jax.Array) -> jax.Array:
        """[ticks, stages, rows], so that its gradient is summed over the stages once, and not each tick."""
        a = _cut(inside.constrain(a, "batch seq"), count, shards)
        a = staged(jnp.broadcast_to(a[:, None], (count, stages, *a.shape[1:])), "_")
        return staged(jnp.pad(a, [(0, stages - 1), *[(0, 0)] * (a.ndim - 1)]), "_")

    def shifted(held: jax.Array, entering: jax.Array) -> jax.Array:
        moved = jax.lax.pad(held, jnp.zeros((), held.dtype), [(1, -1, 0), *[(0, 0, 0)] * (held.ndim - 1)])
        is_first = jax.lax.broadcasted_iota(int, held.shape, 0) == 0
        return staged(jnp.where(is_first, entering, moved))

    def tick(held: Any, entering: Any) -> tuple[Any, jax.Array]:
        x, beside = jax.tree.map(shifted, held, entering)
        x = jax.vmap(one_stage, spmd_axis_name=axes)(layers, x, beside)
        return (x, beside), x

    queue = jax.tree.map(queued, (x, beside))
    _, left = jax.lax.scan(tick, jax.tree.map(lambda a: staged(jnp.zeros_like(a[0])), queue), queue)
    finished = staged(left[stages - 1 :], "_")
    last = jnp.where(jax.lax.broadcasted_iota(int, finished.shape, 1) == stages - 1, finished, 0).sum(axis=1)
    return inside.constrain(joined(last, shards), "batch seq")


def joined(a: jax.Array, shards: int) -> jax.Array:
    """[microbatches, rows] as one batch, in which no row has left its device."""
    return a.reshape(len(a), shards, -1, *a.shape[2:]).swapaxes(0, 1).reshape(-1, *a.shape[2:])


def _cut(a: jax.Array, count: int, shards: int) -> jax.Array:
    return a.reshape(shards, count, -1, *a.shape[1:]).swapaxes(0, 1).reshape(count, -1, *a.shape[1:])
