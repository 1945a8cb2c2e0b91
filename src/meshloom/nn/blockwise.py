"""Attention in plain XLA, a block of queries at a time, so that nothing of size length squared is kept.

The backward pass is FlashAttention's (Dao et al., 2022): it works the scores out again, and needs no
reduction over them, since the forward pass has left it each query's highest score and sum.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial
from jaxtyping import Array, Float, UInt32

from meshloom.nn.dropout import keeps
from meshloom.nn.linear import PRODUCT
from meshloom.nn.segments import Segments

_FEWEST = 128  # Queries in a block, however long the row.
_SCORES = 512 * 512  # For each head in a block. Smaller products keep two cores no busier than one.
_BANDS = 4  # With so many, causal attention leaves out 3/8 of the scores. Each is compiled apart.

Bias = Partial
"""From the places of n queries in their row to the [#batch, #heads, n, seq] that is added to their scores."""


class _Rule(NamedTuple):
    rate: float
    causal: bool


class _Marks(NamedTuple):
    """What tells queries apart. Each is [#batch, #heads, n, 1]."""

    ids: jax.Array
    positions: jax.Array
    places: jax.Array
    bits: jax.Array | None


class _Keys(NamedTuple):
    ids: jax.Array
    positions: jax.Array


def attend(
    q: Float[Array, "batch n heads head"],
    k: Float[Array, "batch heads seq head"],
    v: Float[Array, "batch heads seq head"],
    asking: Segments,
    held: Segments,
    *,
    causal: bool,
    bias: Bias | None = None,
    rate: float = 0.0,
    bits: UInt32[Array, "batch heads n"] | None = None,
) -> Float[Array, "batch n heads head"]:
    """`q` comes scaled. With `bits`, the weights have dropout at the `rate`."""
    marks = _Marks(
        asking.ids[:, None, :, None],
        asking.positions[:, None, :, None],
        jnp.arange(q.shape[1])[None, None, :, None],
        None if bits is None else bits[..., None],
    )
    return _attend(_Rule(rate, causal), q, k, v, bias, marks, _Keys(held.ids, held.positions))


def query_block(keys: int) -> int:
    return max(_SCORES // max(keys, 1), _FEWEST)


def is_one_block(length: int, *, causal: bool) -> bool:
    return length <= (_FEWEST if causal else query_block(length))


def _forward(
    rule: _Rule, q: jax.Array, k: jax.Array, v: jax.Array, bias: Bias | None, marks: _Marks, held: _Keys
) -> tuple[jax.Array, Any]:
    def block(count: int, _: None, queries: Any) -> tuple[None, Any]:
        q, marks = queries
        scores = _scores(rule, q, k[:, :, :count], _added(bias, marks, count), marks, held)
        highest = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - highest)
        share = 1 / weights.sum(axis=-1, keepdims=True)
        kept = _dropped(rule, weights, marks, held).astype(v.dtype)
        mixed = _product("bhqk,bhkd->bhqd", kept, v[:, :, :count]) * share
        return None, (mixed.astype(v.dtype), highest, share)

    _, (mixed, highest, share) = _sweep(block, None, (q.swapaxes(1, 2), marks), _bands(rule, q, k))
    mixed, highest, share = (checkpoint_name(x, PRODUCT) for x in (mixed.swapaxes(1, 2), highest, share))
    return mixed, (q, k, v, bias, marks, held, mixed, highest, share)


def _backward(rule: _Rule, kept: Any, dmixed: jax.Array) -> tuple[Any, ...]:
    q, k, v, bias, marks, held, mixed, highest, share = kept

    def block(count: int, totals: Any, queries: Any) -> tuple[Any, jax.Array]:
        q, marks, dmixed, highest, mean = queries
        added, pull_back = jax.vjp(lambda bias: _added(bias, marks, count), bias)
        weights = jnp.exp(_scores(rule, q, k[:, :, :count], added, marks, held) - highest)
        dweights = _dropped(rule, _product("bhqd,bhkd->bhqk", dmixed, v[:, :, :count]), marks, held)
        dscores = weights * (dweights - mean)
        (dbias,) = pull_back(None if added is None else _summed_like(added, dscores))
        dscores = dscores.astype(q.dtype)
        weights = _dropped(rule, weights, marks, held).astype(q.dtype)
        # These two come out as [head, seq], so that it is the small operand that has to be transposed.
        dk, dv = (
            _product("bhdq,bhqk->bhdk", jax.lax.optimization_barrier(small.swapaxes(2, 3)), large)
            for small, large in ((q, dscores), (dmixed, weights))
        )
        dq = _product("bhqk,bhkd->bhqd", dscores, k[:, :, :count]).astype(q.dtype)
        return jax.tree.map(_add_to_start, totals, (dk, dv, dbias)), dq

    mean = (dmixed.astype(jnp.float32) * mixed).sum(axis=-1, keepdims=True).swapaxes(1, 2) * share
    queries = (q.swapaxes(1, 2), marks, (dmixed.swapaxes(1, 2) * share).astype(q.dtype), highest, mean)
    zeros = jnp.zeros(k.swapaxes(2, 3).shape, jnp.float32)
    totals = (zeros, zeros, jax.tree.map(jnp.zeros_like, bias))
    (dk, dv, dbias), dq = _sweep(block, totals, queries, _bands(rule, q, k))
    dk, dv = (jax.lax.optimization_barrier(x).swapaxes(2, 3).astype(k.dtype) for x in (dk, dv))
    return dq.swapaxes(1, 2), dk, dv, dbias, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rule: _Rule, *arguments: Any) -> jax.Array:
    return _forward(rule, *arguments)[0]


_attend.defvjp(_forward, _backward)


def _scores(
    rule: _Rule, q: jax.Array, k: jax.Array, added: jax.Array | None, marks: _Marks, held: _Keys
) -> jax.Array:
    scores = _product("bhqd,bhkd->bhqk", q, k)
    count = k.shape[2]
    visible = marks.ids == held.ids[:, None, None, :count]
    if rule.causal:
        visible &= marks.positions >= held.positions[:, None, None, :count]
    # Hidden scores stay finite, so padding that sees nothing takes a mean, and no softmax is empty.
    return jnp.where(visible, scores if added is None else scores + added, jnp.finfo(jnp.float32).min)


def _added(bias: Bias | None, marks: _Marks, count: int) -> jax.Array | None:
    return None if bias is None else bias(marks.places.ravel())[..., :count]


def _dropped(rule: _Rule, x: jax.Array, marks: _Marks, held: _Keys) -> jax.Array:
    if marks.bits is None:
        return x
    keep = keeps(marks.bits, held.positions[:, None, None, : x.shape[3]], rule.rate)
    return jnp.where(keep, x * (1 / (1 - rule.rate)), 0)


def _product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def _summed_like(small: jax.Array, large: jax.Array) -> jax.Array:
    axes = [axis for axis, size in enumerate(small.shape) if size == 1]
    return large.sum(axis=axes, keepdims=True).astype(small.dtype)


def _add_to_start(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + jnp.pad(x, [(0, whole - part) for whole, part in zip(total.shape, x.shape, strict=True)])


def _bands(rule: _Rule, q: jax.Array, k: jax.Array) -> list[tuple[slice, int]]:
    """Runs of queries, each with how many of the first keys it can see."""
    length = q.shape[1]
    keys = k.shape[2]
    if not rule.causal or length != keys:
        return [(slice(None), keys)]
    size = _FEWEST * -(-length // (_FEWEST * _BANDS))
    return [(slice(start, start + size), min(start + size, keys)) for start in range(0, length, size)]


def _sweep(
    block: Callable[[int, Any, Any], tuple[Any, Any]],
    totals: Any,
    queries: Any,
    bands: list[tuple[slice, int]],
) -> tuple[Any, Any]:
    """A scan of `block(keys seen, totals, queries)`. What goes in and out has the queries along axis 2."""
    parts = []
    for some, count in bands:
        band = jax.tree.map(operator.itemgetter(np.s_[:, :, some]), queries)
        totals, part = _scan(functools.partial(block, count), totals, band, size=query_block(count))
        parts.append(part)
    return totals, jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=2), *parts)


def _scan(
    block: Callable[[Any, Any], tuple[Any, Any]], totals: Any, queries: Any, *, size: int
) -> tuple[Any, Any]:
    length = queries[0].shape[2]
    if (blocks := -(-length // size)) <= 1:
        return block(totals, queries)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % blocks), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], blocks, -1, x.shape[3]), 2, 0)

    def joined(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4])[:, :, :length]

    totals, outputs = jax.lax.scan(block, totals, jax.tree.map(split, queries))
    return totals, jax.tree.map(joined, outputs)
