"""`jax.jit` and `jax.shard_map`, with dimension names for their shardings."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.mesh.dim_patterns import parse_dims
from meshloom.mesh.layout import Layout, named_sharding
from meshloom.mesh.param import dotted
from meshloom.mesh.placement import check_mesh


def partition(
    function: Callable[..., Any], layout: Layout, *, inputs: Any = None, outputs: Any = None
) -> Callable[..., Any]:
    """Compile a function to run split over a layout's devices.

    `inputs` is shaped like the positional arguments and `outputs` like the result, or either like a prefix of
    that. A leaf names an array's first dimensions, as in "batch _ mlp". "" keeps it whole on each device, and
    None leaves it as it comes. Inside, `layout.constrain(x, names)` does the same for any other array.

    A size need not divide. The function sees no padding, and its work is split, but JAX has no array with
    unequal parts, so a result is split along that dimension only over the axes that divide it.
    """
    processes.join()
    check_mesh(layout)

    @jax.jit
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        arguments = jax.tree.map(lambda x: _without_padding(x, layout), arguments, is_leaf=_is_padded)
        return _shard(outputs, function(*arguments, **keywords), layout, "outputs", _place_output)

    @functools.wraps(function)
    def partitioned(*arguments: Any, **keywords: Any) -> Any:
        named = tuple(inputs) if isinstance(inputs, list) else inputs
        return compiled(*_shard(named, arguments, layout, "inputs", _place_input), **keywords)

    return partitioned


def on_each_device(
    layout: Layout, function: Callable[..., Any], *, inputs: Sequence[Sequence[str]], output: Sequence[str]
) -> Callable[..., jax.Array]:
    """`function` as it is applied to each device's own parts of arrays with these dimensions."""
    if layout.size == 1:
        return function
    in_specs = tuple(layout.sharding(dims).spec for dims in inputs)
    out_specs = layout.sharding(output).spec
    return jax.shard_map(
        function, mesh=layout.device_mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Padded:
    """An argument on its way in. Only inside a compiled program can the parts of an array differ in size."""

    value: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})
    dims: tuple[str, ...] = field(metadata={"static": True})


def _place_input(x: Any, dims: Sequence[str], layout: Layout) -> Any:
    shape = np.shape(x)
    widths = [(0, 0) for _ in shape]
    for axis, dim in enumerate(dims):
        widths[axis] = (0, -shape[axis] % layout.ways(dim))
    if any(after for _, after in widths):
        pad = jnp.pad if isinstance(x, jax.Array) else np.pad
        padded = pad(x, widths, mode="edge")  # An array of random keys has no zero.
        return _Padded(_place_input(padded, dims, layout), shape, tuple(dims))
    if isinstance(x, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(x, layout.sharding(dims))
    return jax.device_put(x, layout.sharding(dims))


def _without_padding(x: Any, layout: Layout) -> Any:
    if not _is_padded(x):
        return x
    return jax.lax.with_sharding_constraint(x.value[tuple(map(slice, x.shape))], layout.sharding(x.dims))


def _place_output(x: Any, dims: Sequence[str], layout: Layout) -> Any:
    x = jax.lax.with_sharding_constraint(x, layout.sharding(dims))
    dividing = []
    for dim, size in zip(dims, x.shape, strict=False):
        axes = layout.axes_of(dim)
        while size % math.prod(layout.sizes[axis] for axis in axes):
            axes = axes[:-1]
        dividing.append(axes)
    return jax.lax.with_sharding_constraint(x, named_sharding(layout, dividing))


def _shard(names: Any, tree: Any, layout: Layout, side: str, place: Callable[..., Any]) -> Any:
    def shard_array(name: str, x: Any, text: str) -> Any:
        dims = parse_dims(text, layout.storage_rules)
        shape = np.shape(x)
        require(len(dims) <= len(shape), f"{name} has the shape {shape}, too few dimensions for {text!r}.")
        axes = [axis for dim in dims for axis in layout.axes_of(dim)]
        require(len(set(axes)) == len(axes), f"{name}: {text!r} would use one axis for two dimensions.")
        return place(x, dims, layout)

    def shard_subtree(prefix: Any, text: str | None, subtree: Any) -> Any:
        if text is None:
            return subtree

        def shard_leaf(path: Any, x: Any) -> Any:
            name = f"{side}.{dotted(prefix + path)}".strip(".")
            return shard_array(name, x, text)

        return jax.tree.map_with_path(shard_leaf, subtree)

    try:
        jax.tree.map(lambda *_: None, names, tree, is_leaf=_is_none)
    except ValueError:
        found = jax.tree.map(np.shape, tree)
        raise InputError(f"`{side}` is {names!r}, which does not have the structure of {found}.") from None
    return jax.tree.map_with_path(shard_subtree, names, tree, is_leaf=_is_none)


def _is_padded(node: Any) -> bool:
    return isinstance(node, _Padded)


def _is_none(node: Any) -> bool:
    return node is None
