"""Gradient accumulation inside each data-parallel replica, with one all-reduce at the end of the step."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT
from meshloom.mesh.placement import weight_axes


def per_replica(function: Callable[[Layout, Any], Any], batch: Any, layout: Layout, model: Any) -> Any:
    """Sum `function(layout, rows)` over the replicas, for a batch of [microbatches, rows].

    Left to itself, the partitioner would reduce gradients over the replicas in every pass, where once a step
    is enough. The replicas lie along those outer axes of the batch that split no weight.
    """
    # `model` lacks frozen weights, and experts among them must stay where they are.
    sharding_weights = {*weight_axes(layout, model), *layout.axes_of(EXPERT)}
    axes = tuple(itertools.takewhile(lambda axis: axis not in sharding_weights, layout.axes_of("batch")))
    if not axes:
        return function(layout, batch)
    replicas = math.prod(layout.sizes[axis] for axis in axes)
    split = jax.tree.map(lambda x: x.reshape(len(x), replicas, -1, *x.shape[2:]), batch)
    in_replica = functools.partial(function, layout.without(*axes))
    results = jax.vmap(in_replica, in_axes=1, spmd_axis_name=axes)(split)
    return jax.tree.map(lambda x: x.sum(axis=0), results)
