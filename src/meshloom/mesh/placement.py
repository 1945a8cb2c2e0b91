"""Sharding a model's weights over a layout's devices: their padding, their shardings, and moving them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from meshloom.errors import InputError, unknown
from meshloom.mesh.axes import parse_rules
from meshloom.mesh.dim_patterns import WHOLE, dims_for_path, match_paths
from meshloom.mesh.layout import Layout, named_sharding, require_fit, with_shardings
from meshloom.mesh.param import LAYER, VOCAB, Param, dotted, is_param, map_params, named_params

Region = tuple[range, ...]
"""Part of an array: its indices along each dimension."""


def for_own_model(layout: Layout, patterns: Mapping[str, str], model: Any) -> Layout:
    """The layout for a user's model, which may be abstract, with names for its plain arrays' dimensions."""
    return replace(layout, _named_dims=match_paths(patterns, model, layout.storage_rules))


def has_pipeline(layout: Layout) -> bool:
    """A user's model has no stack of ours to cut into stages."""
    return layout.ways(LAYER) > 1 and layout._named_dims is None


def as_params(layout: Layout, tree: Any) -> dict[str, Param]:
    """Every array of a tree by its path, with whatever names its dimensions have."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_param)
    return {dotted(path): _as_param(layout, path, leaf) for path, leaf in leaves}


def check_mesh(layout: Layout, model: Any = None) -> None:
    """Refuse a mesh that does not fit the devices or the model, which may be abstract."""
    require_fit(layout, as_params(layout, model), padded=named_params(model))


def check_rules(layout: Layout, model: Any) -> None:
    """Refuse a rule that matches nothing."""
    dims = {"batch", "seq", *(dim for param in as_params(layout, model).values() for dim in param.dims)}
    for dim in parse_rules(layout.rules):
        if dim not in dims:
            raise InputError(f"A rule matches nothing. {unknown('dimension', dim, sorted(dims - {WHOLE}))}")


def weight_axes(layout: Layout, model: Any) -> set[str]:
    """The axes that split any weight."""
    params = as_params(layout, model).values()
    return {axis for param in params for axes in stored_axes(layout, param) for axis in axes}


def idle_axes(layout: Layout, model: Any, *dims: str) -> list[str]:
    """The axes that split no weight, nor any of these dimensions of activations."""
    used = weight_axes(layout, model) | {axis for dim in dims for axis in layout.axes_of(dim)}
    return [axis for axis, size in layout.sizes.items() if size > 1 and axis not in used]


def pad_vocab(layout: Layout, tree: Any) -> Any:
    """Pad the vocabulary of each Param, so that the mesh divides it."""
    ways = layout.ways(VOCAB, stored=True)

    def pad(node: Any) -> Any:
        has_vocab = is_param(node) and VOCAB in node.dims
        return node.with_padding(-node.sizes[VOCAB] % ways) if has_vocab else node

    return map_params(pad, tree)


def padded_shapes(layout: Layout, model: Any) -> Any:
    """An abstract model as it is stored."""
    return jax.eval_shape(lambda model: pad_vocab(layout, model), model)


def stored_axes(layout: Layout, param: Param) -> list[tuple[str, ...]]:
    """The axes that split each dimension of a stored weight."""
    # An optax transformation may put a statistic of another shape in a weight's place.
    shape = param.value.shape if param.value.ndim == len(param.dims) else ()
    # Key-value heads may not divide, nor may a vocabulary without its padding, on the way to a checkpoint.
    return [
        layout.axes_of(dim, stored=True) if size % layout.ways(dim, stored=True) == 0 else ()
        for dim, size in zip(param.dims, shape, strict=False)
    ]


def stored_shardings(layout: Layout, tree: Any) -> Any:
    """The sharding in which each array of a tree is stored. What has no dimension names is replicated."""

    def sharding(path: Any, node: Any) -> Any:
        found = named_sharding(layout, stored_axes(layout, _as_param(layout, path, node)))
        return replace(node, value=found) if is_param(node) else found

    return jax.tree.map_with_path(sharding, tree, is_leaf=is_param)


def placed(layout: Layout, abstract: Any) -> Any:
    """An abstract tree with the shardings in which it is stored, to compile for."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        abstract,
        stored_shardings(layout, abstract),
    )


def constrain_stored(layout: Layout, tree: Any) -> Any:
    return with_shardings(layout, tree, stored_shardings(layout, tree))


def bytes_per_device(layout: Layout, tree: Any) -> int:
    def size_of(param: Param) -> int:
        ways = math.prod(layout.sizes[axis] for axes in stored_axes(layout, param) for axis in axes)
        return param.value.size * param.value.dtype.itemsize // ways

    return sum(map(size_of, as_params(layout, tree).values()))


def for_loss(layout: Layout, model: Any) -> Any:
    """A user's model as its loss is to see it: without padding, and with its plain arrays gathered."""

    def prepare(path: Any, node: Any) -> Any:
        if is_param(node):
            return node.with_padding(0)
        dims = _as_param(layout, path, node).dims
        return with_shardings(layout, node, layout.sharding(dims)) if set(dims) - {WHOLE} else node

    return model if layout._named_dims is None else jax.tree.map_with_path(prepare, model, is_leaf=is_param)


def to_devices(layout: Layout, value: np.ndarray | list[np.ndarray], like: Param) -> Param:
    """A weight from the host, padded and stored as `like` is. A stack may be a list of its layers.

    The parts are copied out and sent one after another, so a mapped file is never in memory as a whole.
    """

    def part_of(region: Region) -> np.ndarray:
        part = np.zeros(tuple(map(len, region)), like.value.dtype)
        _fill(part, value, tuple(slice(side.start, side.stop) for side in region))
        return part

    sharding = stored_shardings(layout, like).value
    return replace(like, value=from_local_parts(sharding, like.value.shape, part_of))


def local_regions(sharding: Any, shape: tuple[int, ...]) -> dict[Region, list[Any]]:
    """The parts of an array that this process holds, each with its devices."""
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders[tuple(range(size)[each] for each, size in zip(index, shape, strict=True))].append(device)
    return holders


def from_local_parts(
    sharding: Any, shape: tuple[int, ...], part_of: Callable[[Region], np.ndarray]
) -> jax.Array:
    shards = []
    for region, devices in local_regions(sharding, shape).items():
        part = part_of(region)
        shards += jax.block_until_ready([jax.device_put(part, device) for device in devices])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _fill(part: np.ndarray, value: np.ndarray | list[np.ndarray], index: tuple[slice, ...]) -> None:
    """What lies beyond the value is padding, and stays as it is."""
    if isinstance(value, list):
        for place, layer in zip(part, value[index[0]], strict=True):
            _fill(place, layer, index[1:])
    else:
        real = value[index]
        part[tuple(map(slice, real.shape))] = real


def to_host(layout: Layout, param: Param) -> np.ndarray:
    """A whole weight, without its padding. Every process must ask for it."""
    value: jax.Array | np.ndarray = param.value
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = gather_in_parts(layout, value)
    elif isinstance(value, jax.Array):
        # An array keeps its copy on the host for as long as it lives, so that goes to a second handle.
        shards = [shard.data for shard in value.addressable_shards]
        value = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
    return np.asarray(value)[tuple(map(slice, param.shape))]


def gather_in_parts(layout: Layout, x: jax.Array, *, part_bytes: int = 1 << 26) -> np.ndarray:
    """Gathering a large array at once would take two whole copies of it on every device."""
    if x.nbytes <= part_bytes:
        return np.asarray(replicate(layout, x))
    whole = np.empty(x.shape, x.dtype)
    rows = max(1, len(x) * part_bytes // x.nbytes)
    for start in range(0, len(x), rows):
        stop = min(start + rows, len(x))
        whole[start:stop] = replicate(layout, jax.lax.slice_in_dim(x, start, stop))
    return whole


def replicate(layout: Layout, x: jax.Array) -> jax.Array:
    return jax.jit(_identity, out_shardings=layout.replicated)(x)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _as_param(layout: Layout, path: Any, node: Any) -> Param:
    if is_param(node):
        return node
    dims = dims_for_path(layout._named_dims or (), dotted(path), node.shape)
    return Param(node, dims or tuple(WHOLE for _ in node.shape))
