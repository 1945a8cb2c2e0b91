"""A layout: a mesh of devices, and the shardings that dimension names get on it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from meshloom.errors import InputError, require, unknown
from meshloom.mesh import axes
from meshloom.mesh.axes import AXES, COMPUTE, STORAGE, Rules, Sizes, format_mesh, parse_mesh, parse_rules
from meshloom.mesh.devices import find_devices
from meshloom.mesh.param import LAYER, VOCAB, Param, dotted, is_param, map_params, named_params
from meshloom.mesh.paths import WHOLE, Named, dims_at, match_paths, parse_dims

SPREAD_HEADS = "spread_heads"
"""In attention, the heads also take over the axes that split the length elsewhere."""
_ROWS = "all_rows"


@dataclass(frozen=True)
class Layout:
    """`Layout("data=2,tensor=4")`, or with axes of your own, `Layout("all=8", rules="hidden=all")`.

    With no mesh, all devices (or `devices` of them) do data parallelism.
    """

    mesh: str | None = None
    devices: int | None = None
    rules: str | None = None
    _named: tuple[Named, ...] | None = field(default=None, repr=False, kw_only=True)
    _taken: tuple[str, ...] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        require(
            self.devices is None or self.devices > 0, f"--devices is {self.devices}. It must be 1 or more."
        )
        known = self._wanted() or AXES  # What cannot be parsed is refused before any device is touched.
        for axis in axes.axes_in(self._own_rules):
            require(axis in known, f"The rules name the axis {axis!r}, which the mesh lacks. Add {axis}=N.")

    def __str__(self) -> str:
        return (self.mesh or "auto") + f" with {self.rules}" * bool(self.rules)

    @functools.cached_property
    def sizes(self) -> Sizes:
        """The size of each axis."""
        return self._wanted() or parse_mesh(f"data={self.devices or len(self._devices)}")

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    @functools.cached_property
    def device_mesh(self) -> Mesh:
        """For `jax.shard_map` and the like."""
        self.check()
        shape = tuple(self.sizes.values())
        names = tuple(self.sizes)
        on_tpu = self._devices[0].platform == "tpu"  # Whose links form a torus, which the mesh should follow.
        grid = (
            mesh_utils.create_device_mesh(shape, self._devices)
            if on_tpu
            else np.reshape(self._devices, shape)
        )
        return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))

    def axes_of(self, dim: str, *, stored: bool = False) -> tuple[str, ...]:
        """Those that split a dimension while it is computed with, or where it is `stored`."""
        rules = self._storage if stored else self._compute
        return tuple(axis for axis in rules.get(dim, ()) if self.sizes[axis] > 1)

    def ways(self, dim: str, *, stored: bool = False) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes_of(dim, stored=stored))

    @property
    def batch_shards(self) -> int:
        return self.ways("batch")

    def row_shards(self, rows: int) -> int:
        """Outside the pipeline the stages would all do the same work, so there they share out the rows."""
        return self.batch_shards if rows % self.ways(_ROWS) else self.ways(_ROWS)

    def open(self) -> None:
        """Find the devices. Virtual ones can be made only before anything else has used JAX."""
        _ = self._devices

    @property
    def own_devices(self) -> list[Any]:
        return [device for device in self._devices if device.process_index == jax.process_index()]

    def one_device(self) -> "Layout":
        """For work that each process does alone, and that must give the same bits on any mesh."""
        return _OneDevice("data=1")

    def without(self, *taken: str) -> Self:
        """The layout as it is seen from inside something that has taken these axes for itself."""
        return replace(self, _taken=(*self._taken, *taken)) if taken else self

    def naming(self, patterns: Mapping[str, str], model: Any) -> Self:
        """For a user's model, which may be abstract: with names for the dimensions of its plain arrays."""
        return replace(self, _named=match_paths(patterns, model, self._storage))

    def parse(self, text: str) -> tuple[str, ...]:
        return parse_dims(text, self._storage)

    def params(self, tree: Any) -> dict[str, Param]:
        """Every array of a tree by its path, with whatever names its dimensions have."""
        leaves = jax.tree.leaves_with_path(tree, is_leaf=is_param)
        return {dotted(path): self._as_param(path, leaf) for path, leaf in leaves}

    def check(self, model: Any = None) -> None:
        """Refuse a mesh that does not fit the devices or the model, which may be abstract."""
        params = self.params(model)
        found = len(self._devices)
        needed = self.size
        if self.devices not in (None, found):
            raise InputError(f"--devices is {self.devices}, but this hardware has {found}. Leave it out.")
        misfit = functools.partial(axes.misfit, params, self._storage, padded=named_params(model))
        problem = misfit(self.sizes)
        if needed != found:
            problem = f"needs {needed} devices, and there are {found}"
        if problem:
            other = axes.nearest_mesh(self.sizes, devices=found, fits=lambda sizes: not misfit(sizes))
            fix = "Change it, or the rules." if self.rules or not other else f"Try --mesh {other}."
            raise InputError(f"The mesh {format_mesh(self.sizes)} {problem}. {fix}")

    def check_rules(self, model: Any) -> None:
        """Refuse a rule that matches nothing."""
        dims = {"batch", "seq", *(dim for param in self.params(model).values() for dim in param.dims)}
        for dim in self._own_rules:
            if dim not in dims:
                raise InputError(
                    f"A rule matches nothing. {unknown('dimension', dim, sorted(dims - {WHOLE}))}"
                )

    def idle_axes(self, model: Any, *dims: str) -> list[str]:
        """Those that split no weight, nor any of these dimensions of activations."""
        used = self.splitting(model) | {axis for dim in dims for axis in self.axes_of(dim)}
        return [axis for axis, size in self.sizes.items() if size > 1 and axis not in used]

    def splitting(self, model: Any) -> set[str]:
        """The axes that split any weight."""
        return {axis for p in self.params(model).values() for each in self.stored_axes(p) for axis in each}

    @property
    def has_pipeline(self) -> bool:
        """A user's model has no stack of ours to cut into stages."""
        return self.ways(LAYER) > 1 and self._named is None

    def pad(self, tree: Any) -> Any:
        """Pad the vocabulary of each Param, so that the mesh divides it."""
        ways = self.ways(VOCAB, stored=True)
        return map_params(lambda x: x.with_padding(-x.sizes[VOCAB] % ways) if _has_vocab(x) else x, tree)

    def storage(self, tree: Any) -> Any:
        """The sharding in which each array of a tree rests. What has no dimension names is replicated."""

        def sharding(path: Any, node: Any) -> Any:
            found = self._sharding(self.stored_axes(self._as_param(path, node)))
            return replace(node, value=found) if is_param(node) else found

        return jax.tree.map_with_path(sharding, tree, is_leaf=is_param)

    def stored_axes(self, param: Param) -> list[tuple[str, ...]]:
        """For each dimension of a weight."""
        # An optax transformation may put a statistic of another shape in a weight's place.
        shape = param.value.shape if param.value.ndim == len(param.dims) else ()
        # And a vocabulary without its padding, on the way to a checkpoint, may not divide.
        return [
            self.axes_of(dim, stored=True) if size % self.ways(dim, stored=True) == 0 else ()
            for dim, size in zip(param.dims, shape, strict=False)
        ]

    def bytes_held(self, param: Param) -> int:
        """By each device."""
        ways = math.prod(self.sizes[axis] for each in self.stored_axes(param) for axis in each)
        return param.value.size * param.value.dtype.itemsize // ways

    @property
    def replicated(self) -> NamedSharding:
        return self._sharding(())

    def sharding(self, dims: Sequence[str]) -> NamedSharding:
        """Of an array that is computed with. An axis goes to the first dimension that asks for it."""
        found: list[tuple[str, ...]] = []
        for dim in dims:
            found.append(tuple(axis for axis in self.axes_of(dim) if not any(axis in each for each in found)))
        return self._sharding(found)

    def constrain(self, x: jax.Array, dims: str | Sequence[str]) -> jax.Array:
        """Tell the compiler how to split an array that is being computed with, as in "batch seq mlp"."""
        dims = dims.split() if isinstance(dims, str) else list(dims)
        require(len(dims) <= x.ndim, f"{' '.join(dims)!r} names too many dimensions for the shape {x.shape}.")
        if dims[:1] == ["batch"] and self.row_shards(len(x)) > self.batch_shards:
            dims[0] = _ROWS
        return self._pin(x, self.sharding(dims))

    def on_each_device(
        self, function: Callable[..., jax.Array], *, inputs: Sequence[Sequence[str]], output: Sequence[str]
    ) -> Callable[..., jax.Array]:
        """`function` as it is applied to each device's own parts of arrays with these dimensions."""
        if self.device_mesh.size == 1:
            return function
        *taken, given = (self.sharding(dims).spec for dims in (*inputs, output))
        return jax.shard_map(
            function, mesh=self.device_mesh, in_specs=tuple(taken), out_specs=given, check_vma=False
        )

    def constrain_stored(self, tree: Any) -> Any:
        return self._pin(tree, self.storage(tree))

    def in_use(self, model: Any) -> Any:
        """A user's model as its loss is to see it: without padding, and its plain arrays gathered."""

        def ready(path: Any, x: Any) -> Any:
            if is_param(x):
                return x.with_padding(0)
            dims = self._as_param(path, x).dims
            return self._pin(x, self.sharding(dims)) if set(dims) - {WHOLE} else x

        return model if self._named is None else jax.tree.map_with_path(ready, model, is_leaf=is_param)

    @functools.cached_property
    def own_shards(self) -> tuple[int, ...]:
        """The shards of a batch that this process's devices hold. With `tensor`, others may hold them too."""
        held = self.sharding(["batch"]).addressable_devices_indices_map((self.batch_shards,))
        return tuple(sorted({index[0].start or 0 for index in held.values() if index}))

    def own_rows(self, batch: Any) -> Any:
        """Of host arrays that hold a whole batch, the rows of this process's shards."""
        shards = self.batch_shards
        own = list(self.own_shards)
        return jax.tree.map(
            lambda x: x.reshape(shards, -1, *x.shape[1:])[own].reshape(-1, *x.shape[1:]), batch
        )

    def place_batch(self, batch: Any, *, axis: int) -> Any:
        """Put host arrays on the devices. Along `axis`, they hold the rows of this process's shards."""
        sharding = self.sharding([*[WHOLE] * axis, "batch"])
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
        shape = like.value.shape
        dtype = like.value.dtype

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
        return np.asarray(value)[tuple(map(slice, param.shape))]

    def any_process(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """For each flag, whether any process has it set. Only reading the answer waits."""
        if self.replicated.is_fully_addressable:
            return lambda: list(flags)
        sharding = self._sharding([tuple(self.sizes)])
        mine = np.array([flags], np.int32)
        every = jax.make_array_from_callback((self.device_mesh.size, len(flags)), sharding, lambda _: mine)
        gathered = jax.jit(_same, out_shardings=self.replicated)(every)
        return lambda: [bool(column.any()) for column in np.asarray(gathered).T]

    @functools.cached_property
    def _own_rules(self) -> Rules:
        return parse_rules(self.rules)

    @functools.cached_property
    def _storage(self) -> Rules:
        """An axis's own name is a dimension that it splits."""
        return {**{axis: (axis,) for axis in self.sizes}, **STORAGE, **self._own_rules}

    @functools.cached_property
    def _compute(self) -> Rules:
        rules = {**{axis: (axis,) for axis in self.sizes}, **COMPUTE, **self._own_rules}
        rules[SPREAD_HEADS] = tuple(dict.fromkeys(rules["heads"] + rules["seq"]))
        rules[_ROWS] = tuple(dict.fromkeys(rules["batch"] + rules[LAYER]))
        return {dim: tuple(axis for axis in each if axis not in self._taken) for dim, each in rules.items()}

    def _wanted(self) -> Sizes | None:
        return None if self.mesh in (None, "auto") else parse_mesh(self.mesh, self._own_rules)

    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        wanted = self._wanted()
        return find_devices(self.devices or (math.prod(wanted.values()) if wanted else None))

    def _as_param(self, path: Any, node: Any) -> Param:
        if is_param(node):
            return node
        return Param(node, dims_at(self._named or (), dotted(path), node.shape) or (WHOLE,) * node.ndim)

    def _sharding(self, split: Sequence[tuple[str, ...]]) -> NamedSharding:
        return NamedSharding(self.device_mesh, PartitionSpec(*(each or None for each in split)))

    def _pin(self, tree: Any, shardings: Any) -> Any:
        # On one device a constraint says nothing, and would only get between the compiler's fusions.
        return jax.lax.with_sharding_constraint(tree, shardings) if self.device_mesh.size > 1 else tree


class _OneDevice(Layout):
    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        return jax.local_devices()[:1]


def _same(x: jax.Array) -> jax.Array:
    return x


def _has_vocab(node: Any) -> bool:
    return is_param(node) and VOCAB in node.dims
