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

Stage = Callable[[Layout, Any, jax.Array, Any], tuple[jax.Array, Any]]
"""Takes the layout inside a stage, that stage's layers, a microbatch's activations, and its other inputs.

It gives the activations, and a pytree of sums for each of its layers. Inputs of zeros must give sums of zero.
"""


def pipeline(
    stage: Stage, layers: Any, x: jax.Array, extras: Any, *, layout: Layout, microbatches: int | None
) -> tuple[jax.Array, Any]:
    """`x` after all the layers, in `microbatches + stages - 1` ticks, and each layer's sums over the batch.

    Every array of `layers` starts with the layer. `x` and those of `extras` start with [batch, seq].
    """
    axes = layout.axes_of(LAYER)
    stages = layout.ways(LAYER)
    shards = layout.batch_shards
    count = microbatches or math.gcd(len(x) // shards, 2 * stages)
    inside = layout.without(*axes)
    layers = jax.tree.map(lambda a: a.reshape(stages, -1, *a.shape[1:]), layers)
    extras, structure = jax.tree.flatten(extras)

    def one_stage(layers: Any, x: jax.Array, extras: Any) -> tuple[jax.Array, Any]:
        return stage(inside, layers, x, jax.tree.unflatten(structure, extras))

    def shard_by_stage(a: jax.Array, *outer: str) -> jax.Array:
        return layout.constrain(a, [*outer, LAYER, "batch", "seq"])

    def as_queue(a: jax.Array) -> jax.Array:
        """[ticks, stages, rows], so that its gradient is summed over the stages once, and not each tick."""
        a = _split_microbatches(inside.constrain(a, "batch seq"), count, shards)
        a = shard_by_stage(jnp.broadcast_to(a[:, None], (count, stages, *a.shape[1:])), "_")
        widths = [(0, stages - 1 if axis == 0 else 0) for axis in range(a.ndim)]
        return shard_by_stage(jnp.pad(a, widths), "_")

    def shift(previous: jax.Array, incoming: jax.Array) -> jax.Array:
        """Each stage gets the output of the one before it, and the first a new microbatch."""
        widths = [(1, -1, 0) if axis == 0 else (0, 0, 0) for axis in range(previous.ndim)]
        shifted = jax.lax.pad(previous, jnp.zeros((), previous.dtype), widths)
        is_first = jax.lax.broadcasted_iota(int, previous.shape, 0) == 0
        return shard_by_stage(jnp.where(is_first, incoming, shifted))

    def tick(previous: Any, incoming: Any) -> tuple[Any, Any]:
        x, extras = jax.tree.map(shift, previous, incoming)
        x, sums = jax.vmap(one_stage, spmd_axis_name=axes)(layers, x, extras)
        return (x, extras), (x, sums)

    queue = jax.tree.map(as_queue, (x, extras))
    empty = jax.tree.map(lambda a: shard_by_stage(jnp.zeros_like(a[0])), queue)
    _, (outputs, sums) = jax.lax.scan(tick, empty, queue)
    finished = shard_by_stage(outputs[stages - 1 :], "_")
    is_last = jax.lax.broadcasted_iota(int, finished.shape, 1) == stages - 1
    last = jnp.where(is_last, finished, 0).sum(axis=1)
    by_layer = jax.tree.map(lambda a: jax.lax.collapse(a.sum(axis=0), 0, 2), sums)
    return inside.constrain(merge_microbatches(last, shards), "batch seq"), by_layer


def merge_microbatches(a: jax.Array, shards: int) -> jax.Array:
    """[microbatches, rows] as one batch, in which no row has left its device."""
    return a.reshape(len(a), shards, -1, *a.shape[2:]).swapaxes(0, 1).reshape(-1, *a.shape[2:])


def _split_microbatches(a: jax.Array, count: int, shards: int) -> jax.Array:
    return a.reshape(shards, count, -1, *a.shape[1:]).swapaxes(0, 1).reshape(count, -1, *a.shape[1:])
