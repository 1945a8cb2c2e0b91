"""A sum of terms from all replicas that is always ((first + second) + third) and so on.

An all-reduce adds in an order that depends on the devices. Here the replicas trade slices of their terms, and
each adds up one slice. That sends as much as an all-reduce's first half, and rounds as a loop on one device.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from meshloom.mesh.exact.replicas import ByReplica, Replicas
from meshloom.mesh.placement import stored_shardings


class OrderedSum:
    def __init__(self, replicas: Replicas, like: Any) -> None:
        """Of pytrees with the shapes of `like`."""
        self._replicas = replicas
        self._like = like
        self._total: Any = None

    def add(self, terms: ByReplica, *, count: int) -> None:
        """The next terms, one from each of the first `count` replicas. Every process must take part."""
        replicas = self._replicas
        if replicas.count == 1:
            self._total = terms[0] if self._total is None else _add(self._total, terms[0])
            return
        every = {n: terms[n] if n in terms else self._zeros(n) for n in replicas.local}
        arrays = jax.tree.leaves(replicas.joined(every))
        self._total = _add_slices(self._total, arrays, np.int32(count), **self._where)

    def result(self) -> ByReplica:
        """It ends the sum."""
        total = self._total
        self._total = None
        if self._replicas.count == 1:
            return {0: total}
        shardings = jax.tree.leaves(self._replicas.whole(self._like))
        arrays, structure = jax.tree.flatten(self._like)
        shapes = tuple(each.shard_shape(x.shape) for each, x in zip(shardings, arrays, strict=True))
        whole = _join_slices(total, shapes=shapes, **self._where)
        return self._replicas.apart(jax.tree.unflatten(structure, whole))

    @functools.cached_property
    def _where(self) -> dict[str, Any]:
        replicas = self._replicas
        specs = tuple(each.spec for each in jax.tree.leaves(replicas.whole(self._like)))
        return {"mesh": replicas.layout.device_mesh, "axes": replicas.axes, "specs": specs}

    def _zeros(self, number: int) -> Any:
        """For an idle replica to send, which nobody adds."""
        shardings = stored_shardings(self._replicas.local[number], self._like)
        return jax.tree.map(lambda x, each: jnp.zeros(x.shape, x.dtype, device=each), self._like, shardings)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


@functools.partial(jax.jit, donate_argnums=0, static_argnames=("mesh", "axes", "specs"))
def _add_slices(
    totals: list[jax.Array] | None,
    terms: list[jax.Array],
    count: jax.Array,
    *,
    mesh: Mesh,
    axes: tuple[str, ...],
    specs: tuple[PartitionSpec, ...],
) -> list[jax.Array]:
    def traded(term: jax.Array) -> jax.Array:
        """This replica's slice of each replica's term."""
        replicas = jax.lax.axis_size(axes)
        slices = jnp.pad(term.ravel(), (0, -term.size % replicas)).reshape(replicas, -1)
        return jax.lax.all_to_all(slices, axes, split_axis=0, concat_axis=0)

    def on_device(
        totals: list[jax.Array] | None, terms: list[jax.Array], count: jax.Array
    ) -> list[jax.Array]:
        slices = list(map(traded, terms))

        def add(number: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return [total + each[number] for total, each in zip(totals, slices, strict=True)]

        if totals is None:
            return jax.lax.fori_loop(1, count, add, [each[0] for each in slices])
        return jax.lax.fori_loop(0, count, add, totals)

    by_device = PartitionSpec(mesh.axis_names)
    in_specs = (by_device, list(specs), PartitionSpec())
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=by_device, check_vma=False)
    return mapped(totals, terms, count)


@functools.partial(jax.jit, static_argnames=("mesh", "axes", "specs", "shapes"))
def _join_slices(
    totals: list[jax.Array],
    *,
    mesh: Mesh,
    axes: tuple[str, ...],
    specs: tuple[PartitionSpec, ...],
    shapes: tuple[tuple[int, ...], ...],
) -> list[jax.Array]:
    """`shapes` are those on one device."""

    def joined(total: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.lax.all_gather(total, axes, tiled=True)[: np.prod(shape, dtype=int)].reshape(shape)

    def on_device(totals: list[jax.Array]) -> list[jax.Array]:
        return list(map(joined, totals, shapes))

    by_device = PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=by_device, out_specs=list(specs), check_vma=False)(
        totals
    )
