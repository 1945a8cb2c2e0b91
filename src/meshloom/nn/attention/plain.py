"""Attention in plain XLA, a block of queries at a time, so that nothing of size length squared is kept.

The backward pass is FlashAttention's (Dao et al., 2022): it works the scores out again, and needs no
reduction over them, since the forward pass has left it each query's highest score and sum.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from meshloom.mesh.layout import Layout
from meshloom.nn.attention.spec import AttentionSpec, Backend, Bias, Feature
from meshloom.nn.dropout import keep_mask
from meshloom.nn.inputs import Segments
from meshloom.nn.linear import PRODUCT

_MIN_BLOCK = 128  # Queries in a block, however long the row.
_SCORES = 512 * 512  # For each head in a block. Smaller products keep two cores no busier than one.
_BANDS = 4  # With so many, causal attention leaves out 3/8 of the scores. Each is compiled apart.


class _Queries(NamedTuple):
    """What a spec has for each query, as [#batch, #heads, n, 1], to be cut into blocks as the queries are."""

    ids: jax.Array
    positions: jax.Array
    indices: jax.Array
    prefix_ids: jax.Array | None
    dropout_bits: jax.Array | None


def attend(
    q: Float[Array, "batch n heads head"],
    k: Float[Array, "batch kv_heads seq head"],
    v: Float[Array, "batch kv_heads seq head"],
    spec: AttentionSpec,
    layout: Layout | None = None,
) -> Float[Array, "batch n heads head"]:
    """The partitioner splits this by itself, so it has no use for the layout."""
    return _attend(q, k, v, spec.bias, replace(spec, bias=None))  # Of the spec, only the bias has a gradient.


PLAIN = Backend(frozenset(get_args(Feature)), attend)


def is_one_block(length: int, *, causal: bool) -> bool:
    return length <= (_MIN_BLOCK if causal else _block_size(length))


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Bias | None, spec: AttentionSpec
) -> tuple[jax.Array, Any]:
    def attend_block(seen: int, _: None, block: Any) -> tuple[None, Any]:
        q, queries = block
        part = _narrowed(spec, queries, seen)
        scores = _masked(_capped(_times_keys(q, k[:, :, :seen]), spec), _bias_of(bias, queries, seen), part)
        row_max = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - row_max)
        normalizer = 1 / weights.sum(axis=-1, keepdims=True)
        out = _times_values(_dropout(weights, part).astype(v.dtype), v[:, :, :seen]) * normalizer
        return None, (out.astype(v.dtype), row_max, normalizer)

    _, (out, *statistics) = _sweep(attend_block, None, (q.swapaxes(1, 2), _queries(spec)), _bands(spec))
    out, row_max, normalizer = (checkpoint_name(x, PRODUCT) for x in (out.swapaxes(1, 2), *statistics))
    return out, (q, k, v, bias, spec, out, row_max, normalizer)


def _backward(residuals: Any, dout: jax.Array) -> tuple[Any, ...]:
    q, k, v, bias, spec, out, row_max, normalizer = residuals

    def differentiate_block(seen: int, totals: Any, block: Any) -> tuple[Any, jax.Array]:
        q, queries, dout, row_max, mean = block
        part = _narrowed(spec, queries, seen)
        added, bias_vjp = jax.vjp(lambda bias: _bias_of(bias, queries, seen), bias)
        capped = _capped(_times_keys(q, k[:, :, :seen]), spec)
        weights = jnp.exp(_masked(capped, added, part) - row_max)
        dscores = weights * (_dropout(_times_keys(dout, v[:, :, :seen]), part) - mean)
        (dbias,) = bias_vjp(None if added is None else _sum_to_shape(dscores, added))
        if spec.soft_cap is not None:
            dscores *= 1 - jnp.square(capped / spec.soft_cap)
        dscores = dscores.astype(q.dtype)
        dk = _sum_over_queries(q, dscores, kv_heads=k.shape[1])
        dv = _sum_over_queries(dout, _dropout(weights, part).astype(q.dtype), kv_heads=k.shape[1])
        dq = _times_values(dscores, k[:, :, :seen]).astype(q.dtype)
        return jax.tree.map(_add_to_start, totals, (dk, dv, dbias)), dq

    mean = (dout.astype(jnp.float32) * out).sum(axis=-1, keepdims=True).swapaxes(1, 2) * normalizer
    dout = (dout.swapaxes(1, 2) * normalizer).astype(q.dtype)
    per_query = (q.swapaxes(1, 2), _queries(spec), dout, row_max, mean)
    zeros = jnp.zeros(k.swapaxes(2, 3).shape, jnp.float32)
    totals = (zeros, zeros, jax.tree.map(jnp.zeros_like, bias))
    (dk, dv, dbias), dq = _sweep(differentiate_block, totals, per_query, _bands(spec))
    dk, dv = (jax.lax.optimization_barrier(x).swapaxes(2, 3).astype(k.dtype) for x in (dk, dv))
    return dq.swapaxes(1, 2), dk, dv, dbias, None


@jax.custom_vjp
def _attend(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


_attend.defvjp(_forward, _backward)


def _queries(spec: AttentionSpec) -> _Queries:
    def column(x: jax.Array) -> jax.Array:
        return x[:, None, :, None]

    return _Queries(
        ids=column(spec.queries.ids),
        positions=column(spec.queries.positions),
        indices=column(jnp.arange(spec.queries.ids.shape[1])[None]),
        prefix_ids=jax.tree.map(column, spec.prefix_ids),
        dropout_bits=jax.tree.map(lambda bits: bits[..., None], spec.dropout_bits),
    )


def _narrowed(spec: AttentionSpec, queries: _Queries, seen: int) -> AttentionSpec:
    """The spec of one block of queries and the first `seen` keys."""
    return replace(
        spec,
        queries=Segments(queries.ids[:, 0, :, 0], queries.positions[:, 0, :, 0]),
        keys=jax.tree.map(lambda x: x[:, :seen], spec.keys),
        prefix_ids=jax.tree.map(lambda ids: ids[:, 0, :, 0], queries.prefix_ids),
        dropout_bits=jax.tree.map(lambda bits: bits[..., 0], queries.dropout_bits),
    )


def _capped(scores: jax.Array, spec: AttentionSpec) -> jax.Array:
    return scores if spec.soft_cap is None else spec.soft_cap * jnp.tanh(scores / spec.soft_cap)


def _masked(scores: jax.Array, bias: jax.Array | None, spec: AttentionSpec) -> jax.Array:
    # Hidden scores stay finite, so padding that sees nothing takes a mean, and no softmax is empty.
    return jnp.where(spec.visible(), scores if bias is None else scores + bias, jnp.finfo(jnp.float32).min)


def _bias_of(bias: Bias | None, queries: _Queries, seen: int) -> jax.Array | None:
    return None if bias is None else bias(queries.indices.ravel())[..., :seen]


def _dropout(weights: jax.Array, spec: AttentionSpec) -> jax.Array:
    if spec.dropout_bits is None:
        return weights
    keep = keep_mask(spec.dropout_bits[..., None], spec.keys.positions[:, None, None], spec.dropout)
    return jnp.where(keep, weights * (1 / (1 - spec.dropout)), 0)


def _grouped(x: jax.Array, kv_heads: int) -> jax.Array:
    """Heads that share their keys count as further queries of one head, so that no key is copied."""
    return x.reshape(len(x), kv_heads, -1, x.shape[3])


def _times_keys(x: jax.Array, k: jax.Array) -> jax.Array:
    return _product("bhqd,bhkd->bhqk", _grouped(x, k.shape[1]), k).reshape(*x.shape[:3], k.shape[2])


def _times_values(x: jax.Array, v: jax.Array) -> jax.Array:
    return _product("bhqk,bhkd->bhqd", _grouped(x, v.shape[1]), v).reshape(*x.shape[:3], v.shape[3])


def _sum_over_queries(vectors: jax.Array, weights: jax.Array, *, kv_heads: int) -> jax.Array:
    """It comes out as [head, seq], so that it is the small operand that has to be transposed."""
    transposed = jax.lax.optimization_barrier(_grouped(vectors, kv_heads).swapaxes(2, 3))
    return _product("bhdq,bhqk->bhdk", transposed, _grouped(weights, kv_heads))


def _product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def _sum_to_shape(x: jax.Array, like: jax.Array) -> jax.Array:
    axes = [axis for axis, size in enumerate(like.shape) if size == 1]
    return x.sum(axis=axes, keepdims=True).astype(like.dtype)


def _add_to_start(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + jnp.pad(x, [(0, whole - part) for whole, part in zip(total.shape, x.shape, strict=True)])


def _block_size(keys: int) -> int:
    return max(_SCORES // max(keys, 1), _MIN_BLOCK)


def _bands(spec: AttentionSpec) -> list[tuple[slice, int]]:
    """Runs of queries, each with how many of the first keys it can see."""
    length = spec.queries.ids.shape[1]
    keys = spec.keys.ids.shape[1]
    if not spec.causal or length != keys:
        return [(slice(None), keys)]
    size = _MIN_BLOCK * -(-length // (_MIN_BLOCK * _BANDS))
    return [(slice(start, start + size), min(start + size, keys)) for start in range(0, length, size)]


def _sweep(
    function: Callable[[int, Any, Any], tuple[Any, Any]],
    totals: Any,
    per_query: Any,
    bands: list[tuple[slice, int]],
) -> tuple[Any, Any]:
    """A scan of `function(keys seen, totals, block)`. What goes in and out has the queries along axis 2."""
    outputs = []
    for queries, seen in bands:
        band = jax.tree.map(operator.itemgetter(np.s_[:, :, queries]), per_query)
        totals, output = _scan(functools.partial(function, seen), totals, band, size=_block_size(seen))
        outputs.append(output)
    return totals, jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=2), *outputs)


def _scan(
    function: Callable[[Any, Any], tuple[Any, Any]], totals: Any, per_query: Any, *, size: int
) -> tuple[Any, Any]:
    length = per_query[0].shape[2]
    blocks = -(-length // size)
    if blocks <= 1:
        return function(totals, per_query)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % blocks), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], blocks, -1, x.shape[3]), 2, 0)

    def join(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4])[:, :, :length]

    totals, outputs = jax.lax.scan(function, totals, jax.tree.map(split, per_query))
    return totals, jax.tree.map(join, outputs)
