"""Work that needs each layer of a weight whole, shared out among the devices."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from meshloom.mesh.layout import Layout, named_sharding
from meshloom.mesh.param import EXPERT, Param
from meshloom.mesh.placement import stored_axes


def on_whole_layers(layout: Layout, function: Callable[[jax.Array], jax.Array], stack: Param) -> jax.Array:
    """`function` of a stored stack, layers first. It must keep the shape, and treat each layer by itself.

    The devices trade their parts of all layers for the whole of a few, so none repeats another's work or
    holds the whole stack. Where the layers do not go round, `function` is also given layers of zeros.
    Experts come second in a stack, and each is given as a layer of its own.
    """
    stacked = 2 if stack.dims[1:2] == (EXPERT,) else 1

    def as_layers(work: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return work(x.reshape(-1, *x.shape[stacked:])).reshape(x.shape)

    if layout.size == 1:
        return as_layers(function, stack.value)
    split = stored_axes(layout, stack)
    in_use = {axis for axes in split for axis in axes}
    replica_axes = tuple(axis for axis, size in layout.sizes.items() if size > 1 and axis not in in_use)
    replicas = math.prod(layout.sizes[axis] for axis in replica_axes)
    sharers = layout.size // math.prod(layout.sizes[axis] for axes in split[:stacked] for axis in axes)
    split_dims = [(dim, axes) for dim, axes in enumerate(split[stacked:], 1) if axes]

    def on_device(x: jax.Array) -> jax.Array:
        layers = len(x)
        x = jnp.concatenate([x, jnp.zeros((-layers % sharers, *x.shape[1:]), x.dtype)])
        if replica_axes:
            share = len(x) // replicas
            x = jax.lax.dynamic_slice_in_dim(x, share * jax.lax.axis_index(replica_axes), share)
        for dim, axes in split_dims:
            x = jax.lax.all_to_all(x, axes, split_axis=0, concat_axis=dim, tiled=True)
        x = function(x)
        for dim, axes in reversed(split_dims):
            x = jax.lax.all_to_all(x, axes, split_axis=dim, concat_axis=0, tiled=True)
        if replica_axes:
            x = jax.lax.all_gather(x, replica_axes, tiled=True)
        return x[:layers]

    spec = named_sharding(layout, split).spec
    shared = jax.shard_map(
        functools.partial(as_layers, on_device),
        mesh=layout.device_mesh,
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    return shared(stack.value)
