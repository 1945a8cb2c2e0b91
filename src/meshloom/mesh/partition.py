"""`jax.jit` and `jax.shard_map`, with dimension names for their shardings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import dotted
from meshloom.mesh.paths import parse_dims
from meshloom.mesh.placement import check_mesh


def partition(
    function: Callable[..., Any], layout: Layout, *, inputs: Any = None, outputs: Any = None
) -> Callable[..., Any]:
    """Compile a function to run split over a layout's devices.

    `inputs` is shaped like the positional arguments and `outputs` like the result, or either like a prefix of
    that. A leaf names an array's first dimensions, as in "batch _ mlp". "" keeps it whole on each device, and
    None leaves it as it comes. Inside, `layout.constrain(x, names)` does the same for any other array.
    """
    processes.join()
    check_mesh(layout)

    @jax.jit
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        return _shard(outputs, function(*arguments, **keywords), layout, "outputs")

    @functools.wraps(function)
    def partitioned(*arguments: Any, **keywords: Any) -> Any:
        named = tuple(inputs) if isinstance(inputs, list) else inputs
        return compiled(*_shard(named, arguments, layout, "inputs"), **keywords)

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


def _shard(names: Any, tree: Any, layout: Layout, side: str) -> Any:
    def shard_array(name: str, x: Any, text: str) -> Any:
        dims = parse_dims(text, layout.storage_rules)
        shape = np.shape(x)
        require(len(dims) <= len(shape), f"{name} has the shape {shape}, too few dimensions for {text!r}.")
        axes = [axis for dim in dims for axis in layout.axes_of(dim)]
        require(len(set(axes)) == len(axes), f"{name}: {text!r} would use one axis for two dimensions.")
        for dim, size in zip(dims, shape, strict=False):
            require(
                size % layout.ways(dim) == 0,
                f"{name} has the shape {shape}, and {dim!r} is split {layout.ways(dim)} ways, which does "
                f"not divide {size}. Pad it, or change the mesh.",
            )
        if isinstance(x, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(x, layout.sharding(dims))
        return jax.device_put(x, layout.sharding(dims))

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


def _is_none(node: Any) -> bool:
    return node is None
