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
        """With one replica, which trades nothing."""
        self._slices: dict[tuple[int, ...], jax.Array] = {}
        """With several, each bundle's sum so far."""

    def add(self, terms: ByReplica, *, count: int) -> None:
        """The next terms, one from each of the first `count` replicas. Every process must take part."""
        replicas = self._replicas
        if replicas.count == 1:
            self._total = terms[0] if self._total is None else _add(self._total, terms[0])
            return
        every = {n: terms[n] if n in terms else self._zeros(n) for n in replicas.local}
        arrays = jax.tree.leaves(replicas.joined(every))
        for numbers, bundle in self._bundles.items():
            sent = [arrays[n] for n in numbers]
            self._slices[numbers] = _add_slices(bundle, self._slices.get(numbers), sent, np.int32(count))

    def result(self) -> ByReplica:
        """It can be taken once."""
        if self._replicas.count == 1:
            return {0: self._total}
        by_number: dict[int, jax.Array] = {}
        for numbers, bundle in self._bundles.items():  # Each slice is freed once it is joined.
            by_number.update(zip(numbers, _join_slices(bundle, self._slices.pop(numbers)), strict=True))
        arrays = [by_number[n] for n in sorted(by_number)]
        return self._replicas.apart(jax.tree.unflatten(jax.tree.structure(self._like), arrays))

    @functools.cached_property
    def _bundles(self) -> dict[tuple[int, ...], "_Bundle"]:
        """By the numbers of their arrays."""
        arrays = jax.tree.leaves(self._like)
        shardings = jax.tree.leaves(self._replicas.whole(self._like))
        return {
            numbers: _Bundle(
                self._replicas.axes,
                tuple(shardings[n] for n in numbers),
                tuple(shardings[n].shard_shape(arrays[n].shape) for n in numbers),
            )
            for numbers in _sent_together(arrays)
        }

    def _zeros(self, number: int) -> Any:
        """For an idle replica to send, which nobody adds."""
        shardings = stored_shardings(self._replicas.local[number], self._like)
        return jax.tree.map(lambda x, each: jnp.zeros(x.shape, x.dtype, device=each), self._like, shardings)


@dataclass(frozen=True)
class _Bundle:
    """Arrays that are sent together. Each bundle has its own programs, so that only one's buffers exist."""

    axes: tuple[str, ...]
    shardings: tuple[NamedSharding, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of each array, on one device."""

    @property
    def term_specs(self) -> list[PartitionSpec]:
        return [each.spec for each in self.shardings]

    @property
    def slice_spec(self) -> PartitionSpec:
        return PartitionSpec(self.shardings[0].mesh.axis_names)

    def on_each_device(self, function: Any, **specs: Any) -> Any:
        return jax.shard_map(function, mesh=self.shardings[0].mesh, check_vma=False, **specs)


def _sent_together(arrays: list[jax.ShapeDtypeStruct]) -> list[tuple[int, ...]]:
    bundles: list[list[int]] = []
    for number, x in enumerate(arrays):
        alike = (each for each in bundles if arrays[each[0]].dtype == x.dtype)
        bundle = next((each for each in alike if x.size + sum(arrays[n].size for n in each) <= _BUNDLE), None)
        if bundle:
            bundle.append(number)
        else:
            bundles.append([number])
    return list(map(tuple, bundles))


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, term: Any) -> Any:
    return jax.tree.map(jnp.add, total, term)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add_slices(
    bundle: _Bundle, total: jax.Array | None, terms: list[jax.Array], count: jax.Array
) -> jax.Array:
    def on_device(total: jax.Array | None, terms: list[jax.Array], count: jax.Array) -> jax.Array:
        replicas = jax.lax.axis_size(bundle.axes)
        flat = jnp.concatenate([x.ravel() for x in terms])
        sent = jnp.pad(flat, (0, -flat.size % replicas)).reshape(replicas, -1)
        received = jax.lax.all_to_all(sent, bundle.axes, split_axis=0, concat_axis=0)
        first, total = (1, received[0]) if total is None else (0, total)
        return jax.lax.fori_loop(first, count, lambda number, total: total + received[number], total)

    in_specs = (bundle.slice_spec, bundle.term_specs, PartitionSpec())
    return bundle.on_each_device(on_device, in_specs=in_specs, out_specs=bundle.slice_spec)(
        total, terms, count
    )


@functools.partial(jax.jit, static_argnums=0)
def _join_slices(bundle: _Bundle, total: jax.Array) -> list[jax.Array]:
    def on_device(total: jax.Array) -> list[jax.Array]:
        ends = np.cumsum([math.prod(shape) for shape in bundle.shapes])
        *pieces, _padding = jnp.split(jax.lax.all_gather(total, bundle.axes, tiled=True), ends)
        return [piece.reshape(shape) for piece, shape in zip(pieces, bundle.shapes, strict=True)]

    return bundle.on_each_device(on_device, in_specs=bundle.slice_spec, out_specs=bundle.term_specs)(total)
