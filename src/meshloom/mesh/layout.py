"""A layout: a mesh of devices, and the shardings that dimension names get on it."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from meshloom.errors import InputError, require
from meshloom.mesh import axes
from meshloom.mesh.axes import AXES, COMPUTE, STORAGE, Rules, Sizes, format_mesh, parse_mesh, parse_rules
from meshloom.mesh.devices import find_devices
from meshloom.mesh.dim_patterns import WHOLE, NamedDims
from meshloom.mesh.param import KV_HEADS, LAYER, Param
from meshloom.mesh.topology import count_slices, device_grid, spans_slices

ATTENTION_HEADS = "attention_heads"
"""The heads inside attention, where they also take over the axes that split the sequence elsewhere."""
_ALL_ROWS = "all_rows"


@dataclass(frozen=True)
class Layout:
    """`Layout("data=2,tensor=4")`, or with axes of your own, `Layout("all=8", rules="hidden=all")`.

    With no mesh, all devices (or `devices` of them) do data parallelism.
    """

    mesh: str | None = None
    devices: int | None = None
    rules: str | None = None
    _named_dims: tuple[NamedDims, ...] | None = field(default=None, repr=False, kw_only=True)
    """For a user's model: the names of its plain arrays' dimensions."""
    _excluded_axes: tuple[str, ...] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        require(
            self.devices is None or self.devices > 0, f"--devices is {self.devices}. It must be 1 or more."
        )
        known = self._stated_sizes() or AXES  # What cannot be parsed is refused before any device is touched.
        for axis in axes.axes_in(parse_rules(self.rules)):
            require(axis in known, f"The rules name the axis {axis!r}, which the mesh lacks. Add {axis}=N.")

    def __str__(self) -> str:
        mesh = self.mesh or "auto"
        return f"{mesh} with {self.rules}" if self.rules else mesh

    @functools.cached_property
    def sizes(self) -> Sizes:
        """The size of each axis."""
        return self._stated_sizes() or parse_mesh(f"data={self.devices or len(self.open())}")

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def open(self) -> Sequence[Any]:
        """Find the devices. Virtual ones can be made only before anything else has used JAX."""
        return self._devices

    @functools.cached_property
    def device_mesh(self) -> Mesh:
        """For `jax.shard_map` and the like."""
        require_fit(self, {}, padded=())
        grid = device_grid(self.sizes, self._devices)
        return Mesh(grid, tuple(self.sizes), axis_types=tuple(AxisType.Auto for _ in self.sizes))

    def axes_of(self, dim: str, *, stored: bool = False) -> tuple[str, ...]:
        """The axes that split a dimension during computation, or with `stored`, between steps."""
        rules = self.storage_rules if stored else self._compute_rules
        return tuple(axis for axis in rules.get(dim, ()) if self.sizes[axis] > 1)

    def ways(self, dim: str, *, stored: bool = False) -> int:
        """Into how many parts a dimension is split."""
        return math.prod(self.sizes[axis] for axis in self.axes_of(dim, stored=stored))

    @property
    def batch_shards(self) -> int:
        return self.ways("batch")

    def row_shards(self, rows: int) -> int:
        """Outside the pipeline the stages would all do the same work, so there they share out the rows."""
        return self.batch_shards if rows % self.ways(_ALL_ROWS) else self.ways(_ALL_ROWS)

    def without(self, *excluded: str) -> Self:
        """The layout without these axes, for code inside a `vmap` that is already split over them."""
        return replace(self, _excluded_axes=(*self._excluded_axes, *excluded)) if excluded else self

    @property
    def replicated(self) -> NamedSharding:
        return named_sharding(self, ())

    def sharding(self, dims: Sequence[str]) -> NamedSharding:
        """For an activation. An axis goes to the first dimension that asks for it."""
        split: list[tuple[str, ...]] = []
        for dim in dims:
            used = {axis for earlier in split for axis in earlier}
            split.append(tuple(axis for axis in self.axes_of(dim) if axis not in used))
        return named_sharding(self, split)

    def constrain(self, x: jax.Array, dims: str | Sequence[str]) -> jax.Array:
        """Tell the compiler how to split an activation, as in "batch seq mlp"."""
        dims = dims.split() if isinstance(dims, str) else list(dims)
        require(len(dims) <= x.ndim, f"{' '.join(dims)!r} names too many dimensions for the shape {x.shape}.")
        if dims[:1] == ["batch"] and self.row_shards(len(x)) > self.batch_shards:
            dims[0] = _ALL_ROWS
        if KV_HEADS in dims and x.shape[dims.index(KV_HEADS)] % self.ways(KV_HEADS):
            dims[dims.index(KV_HEADS)] = WHOLE
        return with_shardings(self, x, self.sharding(dims))

    @functools.cached_property
    def storage_rules(self) -> Rules:
        return self._with_user_rules(STORAGE)

    @functools.cached_property
    def _compute_rules(self) -> Rules:
        rules = self._with_user_rules(COMPUTE)
        rules[ATTENTION_HEADS] = tuple(dict.fromkeys(rules["heads"] + rules["seq"]))
        rules[_ALL_ROWS] = tuple(dict.fromkeys(rules["batch"] + rules[LAYER]))
        return {
            dim: tuple(axis for axis in dim_axes if axis not in self._excluded_axes)
            for dim, dim_axes in rules.items()
        }

    def _with_user_rules(self, standard: Rules) -> dict[str, tuple[str, ...]]:
        user = parse_rules(self.rules)
        by_axis = {axis: (axis,) for axis in self.sizes}  # An axis's name is also a dimension that it splits.
        if "expert" in axes.axes_in(user):  # It is then the user's own axis, as in runs from before ours.
            standard = {**standard, "batch": tuple(axis for axis in standard["batch"] if axis != "expert")}
        return {**by_axis, **standard, KV_HEADS: user.get("heads", standard["heads"]), **user}

    def _stated_sizes(self) -> Sizes | None:
        return None if self.mesh in (None, "auto") else parse_mesh(self.mesh, parse_rules(self.rules))

    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        stated = self._stated_sizes()
        mesh_size = math.prod(stated.values()) if stated else None
        return find_devices(self.devices or mesh_size)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            from meshloom.mesh.released import released_attribute

            return released_attribute(self, name)


class OneDevice(Layout):
    """For work that each process does alone, and that must give the same bits on any mesh."""

    def _stated_sizes(self) -> Sizes:
        return parse_mesh("data=1")

    @functools.cached_property
    def _devices(self) -> Sequence[Any]:
        return jax.local_devices()[:1]


def named_sharding(layout: Layout, split: Sequence[tuple[str, ...]]) -> NamedSharding:
    """`split` has the axes of each dimension."""
    return NamedSharding(layout.device_mesh, PartitionSpec(*(each or None for each in split)))


def with_shardings(layout: Layout, tree: Any, shardings: Any) -> Any:
    # On one device a constraint says nothing, and would only get between the compiler's fusions.
    return jax.lax.with_sharding_constraint(tree, shardings) if layout.device_mesh.size > 1 else tree


def require_fit(layout: Layout, params: Mapping[str, Param], *, padded: Collection[str]) -> None:
    """Refuse a mesh that does not fit the devices or these weights, and name one that does."""
    found = len(layout.open())
    if layout.devices not in (None, found):
        raise InputError(f"--devices is {layout.devices}, but this hardware has {found}. Leave it out.")
    slices = count_slices(layout.open())

    def misfit(sizes: Sizes) -> str | None:
        if not spans_slices(sizes, slices):
            return f"cannot span {slices} TPU slices, for which data must be a multiple of {slices}"
        return axes.misfit(params, layout.storage_rules, sizes, padded=padded)

    problem = misfit(layout.sizes)
    if layout.size != found:
        problem = f"needs {layout.size} devices, and there are {found}"
    if problem:
        other = axes.nearest_mesh(layout.sizes, devices=found, fits=lambda sizes: not misfit(sizes))
        fix = "Change it, or the rules." if layout.rules or not other else f"Try --mesh {other}."
        raise InputError(f"The mesh {format_mesh(layout.sizes)} {problem}. {fix}")
