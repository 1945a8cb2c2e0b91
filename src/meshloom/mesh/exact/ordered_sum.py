"""A sum of terms from all replicas that is always ((first + second) + third) and so on.

An all-reduce adds in an order that depends on the devices. Here the replicas trade slices of their terms, and
each adds up one slice. That sends as much as an all-reduce's first half, and rounds as a loop on one device.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from meshloom.mesh.exact.replicas import ByReplica, Replicas
from meshloom.mesh.placement import stored_shardings

_BUNDLE = 1 << 20  # Elements. Small arrays are sent end to end up to this size, as each exchange has a cost.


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
        self._total = _add_slices(self._exchange, self._total, arrays, np.int32(count))

    def result(self) -> ByReplica:
        """It ends the sum."""
        total = self._total
        self._total = None
        if self._replicas.count == 1:
            return {0: total}
        arrays = _join_slices(self._exchange, total)
        return self._replicas.apart(jax.tree.unflatten(jax.tree.structure(self._like), arrays))

    @functools.cached_property
    def _exchange(self) -> "_Exchange":
        arrays = jax.tree.leaves(self._like)
        shardings = tuple(jax.tree.leaves(self._replicas.whole(self._like)))
        shapes = tuple(each.shard_shape(x.shape) for each, x in zip(shardings, arrays, strict=True))
        return _Exchange(self._replicas.axes, shardings, shapes, _bundles(arrays))

    def _zeros(self, number: int) -> Any:
        """For an idle replica to send, which nobody adds."""
        shardings = stored_shardings(self._replicas.local[number], self._like)
        return jax.tree.map(lambda x, each: jnp.zeros(x.shape, x.dtype, device=each), self._like, shardings)


@dataclass(frozen=True)
class _Exchange:
    """All that is static."""

    axes: tuple[str, ...]
    shardings: tuple[NamedSharding, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of each array, on one device."""
    bundles: tuple[tuple[int, ...], ...]
    """The numbers of the arrays that are sent together."""

    @property
    def term_specs(self) -> list[PartitionSpec]:
        return [each.spec for each in self.shardings]

    @property
    def slice_spec(self) -> PartitionSpec:
        return PartitionSpec(self.shardings[0].mesh.axis_names)

    def on_each_device(self, function: Any, **specs: Any) -> Any:
        return jax.shard_map(function, mesh=self.shardings[0].mesh, check_vma=False, **specs)


def _bundles(arrays: list[jax.ShapeDtypeStruct]) -> tuple[tuple[int, ...], ...]:
    bundles: list[list[int]] = []
    for number, x in enumerate(arrays):
        alike = (each for each in bundles if arrays[each[0]].dtype == x.dtype)
        bundle = next((each for each in alike if x.size + sum(arrays[n].size for n in each) <= _BUNDLE), None)
        if bundle:
            bundle.append(number)
        else:
            bundles.append([number])
    return tuple(map(tuple, bundles))


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add_slices(
    exchange: _Exchange, totals: list[jax.Array] | None, terms: list[jax.Array], count: jax.Array
) -> list[jax.Array]:
    def traded(bundle: list[jax.Array]) -> jax.Array:
        """This replica's slice of each replica's bundle."""
        replicas = jax.lax.axis_size(exchange.axes)
        flat = jnp.concatenate([x.ravel() for x in bundle])
        slices = jnp.pad(flat, (0, -flat.size % replicas)).reshape(replicas, -1)
        return jax.lax.all_to_all(slices, exchange.axes, split_axis=0, concat_axis=0)

    def on_device(
        totals: list[jax.Array] | None, terms: list[jax.Array], count: jax.Array
    ) -> list[jax.Array]:
        slices = [traded([terms[n] for n in bundle]) for bundle in exchange.bundles]

        def add(number: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return [total + each[number] for total, each in zip(totals, slices, strict=True)]

        if totals is None:
            return jax.lax.fori_loop(1, count, add, [each[0] for each in slices])
        return jax.lax.fori_loop(0, count, add, totals)

    in_specs = (exchange.slice_spec, exchange.term_specs, PartitionSpec())
    return exchange.on_each_device(on_device, in_specs=in_specs, out_specs=exchange.slice_spec)(
        totals, terms, count
    )


@functools.partial(jax.jit, static_argnums=0)
def _join_slices(exchange: _Exchange, totals: list[jax.Array]) -> list[jax.Array]:
    def on_device(totals: list[jax.Array]) -> list[jax.Array]:
        arrays: dict[int, jax.Array] = {}
        for bundle, total in zip(exchange.bundles, totals, strict=True):
            ends = np.cumsum([math.prod(exchange.shapes[n]) for n in bundle])
            *pieces, _padding = jnp.split(jax.lax.all_gather(total, exchange.axes, tiled=True), ends)
            arrays.update(zip(bundle, pieces, strict=True))
        return [arrays[number].reshape(shape) for number, shape in enumerate(exchange.shapes)]

    return exchange.on_each_device(on_device, in_specs=exchange.slice_spec, out_specs=exchange.term_specs)(
        totals
    )
