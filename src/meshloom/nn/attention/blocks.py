"""Cutting attention into blocks of queries, each with only the keys that its mask lets it see."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.nn.attention.spec import AttentionSpec

_MIN_BLOCK = 128  # Queries in a block, however long the row.
_SCORES = 512 * 512  # For each head in a block. Smaller products keep two cores no busier than one.
_BANDS = 4  # With so many, causal attention leaves out 3/8 of the scores. Each is compiled apart.


class KeySpan(NamedTuple):
    start: jax.Array | int
    size: int

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def add(self, total: jax.Array, x: jax.Array, axis: int) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(total, self.of(total, axis) + x, self.start, axis)


class _Band(NamedTuple):
    """A run of queries whose blocks all have one shape."""

    queries: slice
    block: int
    """Queries in a block, at most."""
    keys: int
    before: int | None = None
    """How far before its first query a block's keys start, if not at the start of the row."""


BlockFunction = Callable[[KeySpan, Any, Any], tuple[Any, Any]]
"""From a block's keys, the totals so far and its part of the inputs, to the new totals and its outputs."""


def sweep(function: BlockFunction, totals: Any, per_query: Any, spec: AttentionSpec) -> tuple[Any, Any]:
    """A scan over the blocks. What goes in and out has the queries along axis 2."""
    outputs = []
    for band in _bands(spec):
        inputs = jax.tree.map(operator.itemgetter(np.s_[:, :, band.queries]), per_query)
        totals, output = _scan(function, totals, inputs, band, row=spec.keys.ids.shape[1])
        outputs.append(output)
    return totals, jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=2), *outputs)


def count_scores(spec: AttentionSpec) -> int:
    """Of one head."""
    rows, length = spec.queries.ids.shape
    return rows * sum(len(range(length)[band.queries]) * band.keys for band in _bands(spec))


def is_one_block(length: int, *, causal: bool) -> bool:
    """Of a row that attends to itself, with no window."""
    return length <= (_MIN_BLOCK if causal else _block_size(length))


def _block_size(keys: int) -> int:
    return max(_SCORES // max(keys, 1), _MIN_BLOCK)


def _bands(spec: AttentionSpec) -> list[_Band]:
    """Indices stand in for positions only if the whole row asks, as an example's tokens lie side by side."""
    length = spec.queries.ids.shape[1]
    keys = spec.keys.ids.shape[1]
    if length == keys and spec.window is not None and spec.prefix_ids is None:
        reach = spec.window - 1
        seen = _MIN_BLOCK + (reach if spec.causal else 2 * reach)
        if seen < (length // 2 if spec.causal else length * 3 // 4):
            return [_Band(slice(None), _MIN_BLOCK, seen, before=reach)]
    if length != keys or not spec.causal:
        return [_Band(slice(None), _block_size(keys), keys)]
    size = _MIN_BLOCK * -(-length // (_MIN_BLOCK * _BANDS))
    stops = {start: min(start + size, keys) for start in range(0, length, size)}
    return [_Band(slice(start, stop), _block_size(stop), stop) for start, stop in stops.items()]


def _scan(function: BlockFunction, totals: Any, per_query: Any, band: _Band, *, row: int) -> tuple[Any, Any]:
    length = per_query[0].shape[2]
    blocks = -(-length // band.block)
    if blocks <= 1:
        return function(KeySpan(0, band.keys), totals, per_query)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % blocks), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], blocks, -1, x.shape[3]), 2, 0)

    def join(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4])[:, :, :length]

    def one_block(totals: Any, numbered: Any) -> tuple[Any, Any]:
        first_query, block = numbered
        start = 0 if band.before is None else jnp.clip(first_query - band.before, 0, row - band.keys)
        return function(KeySpan(start, band.keys), totals, block)

    first_queries = jnp.arange(blocks) * -(-length // blocks)
    totals, outputs = jax.lax.scan(one_block, totals, (first_queries, jax.tree.map(split, per_query)))
    return totals, jax.tree.map(join, outputs)
