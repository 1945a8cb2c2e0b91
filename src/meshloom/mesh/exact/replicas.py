"""A mesh as its data-parallel replicas, each of which runs a program as if it were the whole mesh.

XLA compiles one program for several devices differently for each count of them, and so rounds differently.
Between replicas, arrays are only moved.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from meshloom.errors import require
from meshloom.mesh.axes import Sizes, format_mesh
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT, VOCAB
from meshloom.mesh.placement import stored_shardings

ByReplica = Mapping[int, Any]
"""A pytree on each of this process's replicas, by their numbers."""


@dataclass(frozen=True)
class Replica(Layout):
    """The devices that work on one group of a step. Most often that is one."""

    _mesh: Any = field(kw_only=True, repr=False)

    @property
    def device_mesh(self) -> Mesh:
        return self._mesh

    @property
    def _devices(self) -> Sequence[Any]:
        return list(self._mesh.devices.flat)

    def _stated_sizes(self) -> Sizes:
        return dict(self._mesh.shape)


class Replicas:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.axes = replica_axes(layout)
        self.count = count_replicas(layout)
        every = _replicas_of(layout)
        self.local = {n: each for n, each in enumerate(every) if jax.process_index() in processes_of(each)}
        self.first = next(iter(self.local.values()))
        """This process's first, which also evaluates."""
        _require_alike(layout, every)

    def gather(self, stored: Any) -> ByReplica:
        """Each replica's copy of a stored tree. What FSDP has not split shares its memory with that."""
        return self.apart(_resharded(stored, self.whole(stored)))

    def scatter(self, copies: ByReplica) -> Any:
        """The other way, for copies that are equal."""
        joined = self.joined(copies)
        return _resharded(joined, stored_shardings(self.layout, joined))

    def whole(self, tree: Any) -> Any:
        """The shardings with which each replica has all of a tree."""
        on_one = stored_shardings(self.first, tree)
        return jax.tree.map(lambda each: NamedSharding(self.layout.device_mesh, each.spec), on_one)

    def apart(self, tree: Any) -> ByReplica:
        """Of arrays that each replica has whole. Nothing is copied."""

        def on(replica: Replica, x: jax.Array, sharding: NamedSharding) -> jax.Array:
            shards = [shard.data for shard in x.addressable_shards if shard.device in replica.open()]
            return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

        return {
            number: jax.tree.map(functools.partial(on, replica), tree, stored_shardings(replica, tree))
            for number, replica in self.local.items()
        }

    def joined(self, copies: ByReplica) -> Any:
        """The other way. JAX takes the copies for equal, so if they are not, only `shard_map` may read it."""

        def join(sharding: NamedSharding, *arrays: jax.Array) -> jax.Array:
            shards = [shard.data for x in arrays for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(arrays[0].shape, sharding, shards)

        placed = [jax.device_put(x, stored_shardings(self.local[n], x)) for n, x in copies.items()]
        return jax.tree.map(join, self.whole(placed[0]), *placed)


def replica_axes(layout: Layout) -> tuple[str, ...]:
    """Those that split the batch. But devices that exchange tokens for their experts are one replica."""
    return tuple(axis for axis in layout.axes_of("batch") if axis not in layout.axes_of(EXPERT))


def count_replicas(layout: Layout) -> int:
    return math.prod(layout.sizes[axis] for axis in replica_axes(layout))


def _replicas_of(layout: Layout) -> list[Replica]:
    """In the order in which collectives count them."""
    mesh = layout.device_mesh
    axes = replica_axes(layout)
    outermost = np.moveaxis(mesh.devices, [mesh.axis_names.index(axis) for axis in axes], range(len(axes)))
    sizes = dict(layout.sizes) | dict.fromkeys(axes, 1)
    return [
        Replica(
            format_mesh(sizes),
            rules=layout.rules,
            _named_dims=layout._named_dims,
            _mesh=Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types),
        )
        for grid in outermost.reshape(-1, *sizes.values())
    ]


def _require_alike(layout: Layout, replicas: Sequence[Replica]) -> None:
    require(
        layout.ways(VOCAB, stored=True) == replicas[0].ways(VOCAB, stored=True),
        "In an exact run, an axis that splits the batch cannot also split `vocab`, whose padding would then "
        "depend on it. Change the rules.",
    )
    holders = set(map(processes_of, replicas))
    require(
        sum(map(len, holders)) == len(frozenset().union(*holders)),
        f"In an exact run, the {replicas[0].size} devices of a replica ({replicas[0]}) must be in one "
        "process, or be spread evenly over some. Change the number of devices in a process.",
    )


def processes_of(replica: Layout) -> frozenset[int]:
    return frozenset(device.process_index for device in replica.open())


def _resharded(tree: Any, shardings: Any) -> Any:
    """A program would also copy the arrays that stay where they are, so it is given only the others."""
    leaves, structure = jax.tree.flatten(tree)
    moving = {
        n: wanted
        for n, (x, wanted) in enumerate(zip(leaves, jax.tree.leaves(shardings), strict=True))
        if not x.sharding.is_equivalent_to(wanted, x.ndim)
    }
    moved = _move([leaves[n] for n in moving], tuple(moving.values())) if moving else []
    by_number = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
    return jax.tree.unflatten(structure, by_number.values())


@functools.partial(jax.jit, static_argnums=1)
def _move(arrays: list[jax.Array], shardings: tuple[NamedSharding, ...]) -> list[jax.Array]:
    return jax.lax.with_sharding_constraint(arrays, list(shardings))
