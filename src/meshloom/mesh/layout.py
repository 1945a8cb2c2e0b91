"""A layout: a mesh of devices, and the shardings that dimension names get on it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from meshloom.errors import InputError, require
from meshloom.mesh.axes import AXES, COMPUTE, STORAGE, Rules, Sizes, format_mesh, nearest_mesh, parse_mesh
from meshloom.mesh.devices import find_devices
from meshloom.mesh.param import VOCAB, Param, is_param, map_params, named_params


@dataclass(frozen=True)
class Layout:
    """`Layout("data=2,tensor=4")`. With no mesh, all devices (or `devices` of them) do data parallelism."""

    mesh: str | None = None
    devices: int | None = None

    def __post_init__(self) -> None:
        require(
            self.devices is None or self.devices > 0, f"--devices is {self.devices}. It must be 1 or more."
        )
        self._wanted()  # A mesh that cannot be parsed is refused before any device is touched.

    def __str__(self) -> str:
        return self.mesh or "auto"

    @functools.cached_property
    def sizes(self) -> Sizes:
        """The size of each axis."""
        return self._wanted() or parse_mesh(f"data={self.devices or len(self._devices)}")

    @property
    def batch_shards(self) -> int:
        return _ways("batch", self._compute, self.sizes)

    def open(self) -> None:
        """Find the devices. Virtual ones can be made only before anything else has used JAX."""
        _ = self._devices

    @property
    def own_devices(self) -> list[Any]:
        return [device for device in self._devices if device.process_index == jax.process_index()]

    def one_device(self) -> "Layout":
        """For work that each process does alone, and that must give the same bits on any mesh."""
        return _OneDevice("data=1")

    def check(self, model: Any = None) -> None:
        """Refuse a mesh that does not fit the devices or the model, which may be abstract."""
        params = named_params(model)
        found, needed = len(self._devices), math.prod(self.sizes.values())
        if self.devices not in (None, found):
            raise InputError(f"--devices is {self.devices}, but this hardware has {found}. Leave it out.")
        problem = _misfit(params, self.sizes)
        if needed != found:
            problem = f"needs {needed} devices, and there are {found}"
        if problem:
            other = nearest_mesh(self.sizes, devices=found, fits=lambda sizes: not _misfit(params, sizes))
            raise InputError(f"The mesh {format_mesh(self.sizes)} {problem}. Try --mesh {other}.")

    def pad(self, tree: Any) -> Any:
        """Pad the vocabulary of each Param, so that the mesh divides it."""
        ways = _ways(VOCAB, STORAGE, self.sizes)
        return map_params(lambda x: x.with_padding(-x.sizes[VOCAB] % ways) if _has_vocab(x) else x, tree)

    def storage(self, tree: Any) -> Any:
        """The sharding in which each array of a tree rests. What has no dimension names is replicated."""

        def sharding(node: Any) -> Any:
            if not is_param(node):
                return self.replicated
            # An optax transformation may put a statistic of another shape in a weight's place.
            shape = node.value.shape if node.value.ndim == len(node.dims) else ()
            # And a vocabulary without its padding, on the way to a checkpoint, may not divide.
            dims = [
                d if n % _ways(d, STORAGE, self.sizes) == 0 else ""
                for d, n in zip(node.dims, shape, strict=False)
            ]
            return replace(node, value=self._sharding(dims, STORAGE))

        return map_params(sharding, tree)

    @property
    def replicated(self) -> NamedSharding:
        return self._sharding((), STORAGE)

    def constrain(self, x: jax.Array, dims: Sequence[str]) -> jax.Array:
        """Tell the compiler how to split an array that is being computed with."""
        return self._pin(x, self._sharding(dims, self._compute))

    def constrain_stored(self, tree: Any) -> Any:
        return self._pin(tree, self.storage(tree))

    @functools.cached_property
    def own_shards(self) -> tuple[int, ...]:
        """The shards of a batch that this process's devices hold. With `tensor`, others may hold them too."""
        held = self._sharding(["batch"], COMPUTE).addressable_devices_indices_map((self.batch_shards,))
        return tuple(sorted({index[0].start or 0 for index in held.values() if index}))

    def own_rows(self, batch: Any) -> Any:
        """Of host arrays that hold a whole batch, the rows of this process's shards."""
        shards, own = self.batch_shards, list(self.own_shards)
        return jax.tree.map(
            lambda x: x.reshape(shards, -1, *x.shape[1:])[own].reshape(-1, *x.shape[1:]), batch
        )

    def place_batch(self, batch: Any, *, axis: int) -> Any:
        """Put host arrays on the devices. Along `axis`, they hold the rows of this process's shards."""
        sharding = self._sharding([*[""] * axis, "batch"], COMPUTE)
        if sharding.is_fully_addressable:
            return jax.device_put(batch, sharding)

        def place(x: np.ndarray) -> jax.Array:
            rows = x.shape[axis] // len(self.own_shards) * self.batch_shards
            return jax.make_array_from_process_local_data(
                sharding, x, (*x.shape[:axis], rows, *x.shape[axis + 1 :])
            )

        return jax.tree.map(place, batch)

    def place(self, value: np.ndarray, like: Param) -> Param:
        """A weight from the host, padded and stored as `like` is. Each device is sent only its own part."""
        shape, dtype = like.value.shape, like.value.dtype

        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            real = value[index].astype(dtype, copy=False)
            sizes = [len(range(size)[each]) for each, size in zip(index, shape, strict=True)]
            return np.pad(real, [(0, size - have) for size, have in zip(sizes, real.shape, strict=True)])

        return replace(like, value=jax.make_array_from_callback(shape, self.storage(like).value, part))

    def fetch(self, param: Param) -> np.ndarray:
        """A whole weight on the host, without its padding. Every process must ask for it."""
        value = param.value
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            value = jax.jit(_same, out_shardings=self.replicated)(value)
        return np.asarray(value)[tuple(slice(size) for size in param.sizes.values())]

    def any_process(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """For each flag, whether any process has it set. Only reading the answer waits."""
        if self.replicated.is_fully_addressable:
            return lambda: list(flags)
        sharding = NamedSharding(self._mesh, PartitionSpec(AXES))
        mine = np.array([flags], np.int32)
        every = jax.make_array_from_callback((self._mesh.size, len(flags)), sharding, lambda _: mine)
        gathered = jax.jit(_same, out_shardings=self.replicated)(every)
        return lambda: [bool(column.any()) for column in np.asarray(gathered).T]

    def per_replica(self, function: Callable[["Layout", Any], Any], batch: Any) -> Any:
        """Sum `function(layout, rows)` over the replicas along `data`, for a batch of [passes, rows].

        Each replica works alone until it returns. Left to itself, the partitioner would reduce gradients over
        the replicas in every pass, where once a step is enough.
        """
        replicas = self.sizes["data"]
        if replicas == 1:
            return function(self, batch)
        split = jax.tree.map(lambda x: x.reshape(len(x), replicas, -1, *x.shape[2:]), batch)
        alone = functools.partial(function, _Replica(self.mesh, self.devices))
        results = jax.vmap(alone, in_axes=1, spmd_axis_name="data")(split)
        return jax.tree.map(lambda x: x.sum(axis=0), results)

    @property
    def _compute(self) -> Rules:
        return COMPUTE

    def _wanted(self) -> Sizes | None:
        return None if self.mesh in (None, "auto") else parse_mesh(self.mesh)

    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        wanted = self._wanted()
        return find_devices(self.devices or (math.prod(wanted.values()) if wanted else None))

    @functools.cached_property
    def _mesh(self) -> Mesh:
        self.check()
        shape = tuple(self.sizes.values())
        on_tpu = self._devices[0].platform == "tpu"  # Whose links form a torus, which the mesh should follow.
        grid = (
            mesh_utils.create_device_mesh(shape, self._devices)
            if on_tpu
            else np.reshape(self._devices, shape)
        )
        return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))

    def _sharding(self, dims: Sequence[str], rules: Rules) -> NamedSharding:
        axes = [tuple(axis for axis in rules.get(dim, ()) if self.sizes[axis] > 1) or None for dim in dims]
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _pin(self, tree: Any, shardings: Any) -> Any:
        # On one device a constraint says nothing, and would only get between the compiler's fusions.
        return jax.lax.with_sharding_constraint(tree, shardings) if self._mesh.size > 1 else tree


class _Replica(Layout):
    """The layout as one replica sees it, with the `data` axis taken by `per_replica`."""

    @property
    def _compute(self) -> Rules:
        return {**COMPUTE, "batch": ("fsdp",)}


class _OneDevice(Layout):
    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        return jax.local_devices()[:1]


def _same(x: jax.Array) -> jax.Array:
    return x


def _has_vocab(node: Any) -> bool:
    return is_param(node) and VOCAB in node.dims


def _ways(dim: str, rules: Rules, sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in rules.get(dim, ()))


def _misfit(params: Mapping[str, Param], sizes: Sizes) -> str | None:
    for path, param in params.items():
        used = [axis for dim in param.dims for axis in STORAGE.get(dim, ()) if sizes[axis] > 1]
        if len(set(used)) < len(used):
            return f"would split two dimensions of {path} ({' '.join(param.dims)}) over the same axis"
        for dim, size in zip(param.dims, param.value.shape, strict=True):
            if dim != VOCAB and size % (ways := _ways(dim, STORAGE, sizes)):
                return f"splits {dim!r} {ways} ways, which does not divide its size of {size} in {path}"
    return None
