"""Attention in plain XLA, a block of queries at a time, so that nothing of size length squared is kept.

The backward pass is FlashAttention's (Dao et al., 2022): it works the scores out again, and needs no
reduction over them, since the forward pass has left it each query's highest score and sum.
"""

from dataclasses import replace
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.layout import Layout
from meshloom.mesh.tuning import afresh, einsum, to_be_summed
from meshloom.nn.attention.blocks import KeySpan, sweep
from meshloom.nn.attention.spec import AttentionSpec, Backend, Bias, Feature
from meshloom.nn.dropout import keep_mask
from meshloom.nn.inputs import Segments
from meshloom.nn.saving import saved_as_bits

_HIDDEN = -1e30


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


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Bias | None, spec: AttentionSpec
) -> tuple[jax.Array, Any]:
    def attend_block(seen: KeySpan, _: None, block: Any) -> tuple[None, Any]:
        q, queries = block
        part = _narrowed(spec, queries, seen)
        scores = _masked(_capped(_times_keys(q, seen.of(k, 2)), spec), _bias_of(bias, queries, seen), part)
        row_max = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - row_max)
        normalizer = 1 / weights.sum(axis=-1, keepdims=True)
        out = _times_values(_dropout(weights, part).astype(v.dtype), seen.of(v, 2)) * normalizer
        return None, (out.astype(v.dtype), row_max, normalizer)

    _, (out, *statistics) = sweep(attend_block, None, (q.swapaxes(1, 2), _queries(spec)), spec)
    out, row_max, normalizer = map(saved_as_bits, (out.swapaxes(1, 2), *statistics))
    return out, (q, k, v, bias, spec, out, row_max, normalizer)


def _backward(residuals: Any, dout: jax.Array) -> tuple[Any, ...]:
    q, k, v, bias, spec, out, row_max, normalizer = residuals
    q, spec, dout = afresh((q, spec, dout))  # Or the scores and dropout's masks would be kept.

    def differentiate_block(seen: KeySpan, totals: Any, block: Any) -> tuple[Any, jax.Array]:
        q, queries, dout, row_max, mean = block
        part = _narrowed(spec, queries, seen)
        added, bias_vjp = jax.vjp(lambda bias: _bias_of(bias, queries, seen), bias)
        capped = _capped(_times_keys(q, seen.of(k, 2)), spec)
        weights = jnp.exp(_masked(capped, added, part) - row_max)
        dscores = weights * (_dropout(_times_keys(dout, seen.of(v, 2)), part) - mean)
        (dbias,) = bias_vjp(None if added is None else _sum_to_shape(dscores, added))
        if spec.soft_cap is not None:
            dscores *= 1 - jnp.square(capped / spec.soft_cap)
        dscores = dscores.astype(q.dtype)
        dk = _sum_over_queries(q, dscores, kv_heads=k.shape[1])
        dv = _sum_over_queries(dout, _dropout(weights, part).astype(q.dtype), kv_heads=k.shape[1])
        dq = _times_values(dscores, seen.of(k, 2)).astype(q.dtype)
        all_dk, all_dv, all_dbias = totals
        return (seen.add(all_dk, dk, 3), seen.add(all_dv, dv, 3), jax.tree.map(jnp.add, all_dbias, dbias)), dq

    products = to_be_summed(dout.astype(jnp.float32) * out)
    mean = products.sum(axis=-1, keepdims=True).swapaxes(1, 2) * normalizer
    dout = (dout.swapaxes(1, 2) * normalizer).astype(q.dtype)
    per_query = (q.swapaxes(1, 2), _queries(spec), dout, row_max, mean)
    zeros = jnp.zeros(k.swapaxes(2, 3).shape, jnp.float32)
    totals = (zeros, zeros, jax.tree.map(jnp.zeros_like, bias))
    (dk, dv, dbias), dq = sweep(differentiate_block, totals, per_query, spec)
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


def _narrowed(spec: AttentionSpec, queries: _Queries, seen: KeySpan) -> AttentionSpec:
    """The spec of one block of queries and the keys that it can see."""
    return replace(
        spec,
        queries=Segments(queries.ids[:, 0, :, 0], queries.positions[:, 0, :, 0]),
        keys=jax.tree.map(lambda x: seen.of(x, 1), spec.keys),
        prefix_ids=jax.tree.map(lambda ids: ids[:, 0, :, 0], queries.prefix_ids),
        dropout_bits=jax.tree.map(lambda bits: bits[..., 0], queries.dropout_bits),
    )


def _capped(scores: jax.Array, spec: AttentionSpec) -> jax.Array:
    return scores if spec.soft_cap is None else spec.soft_cap * jnp.tanh(scores / spec.soft_cap)


def _masked(scores: jax.Array, bias: jax.Array | None, spec: AttentionSpec) -> jax.Array:
    # Hidden scores stay finite, so padding that sees nothing takes a mean, and no softmax is empty.
    # As a sum, the mask lets XLA's CPU back end fuse the scores with their softmax.
    mask = jnp.where(spec.visible(), 0, _HIDDEN)
    return scores + (mask if bias is None else mask + bias)


def _bias_of(bias: Bias | None, queries: _Queries, seen: KeySpan) -> jax.Array | None:
    return None if bias is None else seen.of(bias(queries.indices.ravel()), 3)


def _dropout(weights: jax.Array, spec: AttentionSpec) -> jax.Array:
    if spec.dropout_bits is None:
        return weights
    keep = keep_mask(spec.dropout_bits[..., None], spec.keys.positions[:, None, None], spec.dropout)
    return jnp.where(keep, weights * (1 / (1 - spec.dropout)), 0)


def _grouped(x: jax.Array, kv_heads: int) -> jax.Array:
    """Heads that share their keys count as further queries of one head, so that no key is copied."""
    return x.reshape(len(x), kv_heads, -1, x.shape[3])


def _times_keys(x: jax.Array, k: jax.Array) -> jax.Array:
    return einsum("bhqd,bhkd->bhqk", _grouped(x, k.shape[1]), k).reshape(*x.shape[:3], k.shape[2])


def _times_values(x: jax.Array, v: jax.Array) -> jax.Array:
    return einsum("bhqk,bhkd->bhqd", _grouped(x, v.shape[1]), v).reshape(*x.shape[:3], v.shape[3])


def _sum_over_queries(vectors: jax.Array, weights: jax.Array, *, kv_heads: int) -> jax.Array:
    """It comes out as [head, seq], so that it is the small operand that has to be transposed."""
    transposed = jax.lax.optimization_barrier(_grouped(vectors, kv_heads).swapaxes(2, 3))
    return einsum("bhdq,bhqk->bhdk", transposed, _grouped(weights, kv_heads))


def _sum_to_shape(x: jax.Array, like: jax.Array) -> jax.Array:
    axes = [axis for axis, size in enumerate(like.shape) if size == 1]
    return x.sum(axis=axes, keepdims=True).astype(like.dtype)
