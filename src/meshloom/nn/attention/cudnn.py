"""Attention in cuDNN's kernel.

Causal rows of one example need only the kernel's flag. Other rows go in as their segments' offsets and
lengths. A dense mask is the last resort: before Hopper, and for what segments cannot say.
"""

import functools
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Integer

from meshloom.mesh.layout import Layout
from meshloom.nn.attention import cudnn_call
from meshloom.nn.attention.cudnn_call import Call, Ragged
from meshloom.nn.attention.per_device import attend_per_device
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.spec import AttentionSpec, Backend, Feature
from meshloom.nn.inputs import Segments
from meshloom.nn.module import module
from meshloom.nn.saving import PRODUCT

_FEATURES = frozenset[Feature]({"window", "shared_prefix", "grouped_query", "bias"})
_BIAS_MULTIPLE = 8  # Each of its rows starts at a multiple of 16 bytes.
_HIDDEN = -(2.0**41)  # cuDNN goes wrong where it subtracts two numbers near the lowest there is.


def cudnn_backend(implementation: Literal["cudnn", "xla"] = "cudnn", *, dropout: bool = False) -> Backend:
    """With `dropout` it takes that too, and draws masks of its own. With "xla", the plain way stands in."""
    features = _FEATURES | frozenset[Feature]({"dropout"}) if dropout else _FEATURES
    if implementation == "xla":
        return Backend(features, PLAIN.attend)
    return Backend(features, _attend, counts_segments=True, applies_scale=True)


@module
class _Plan:
    """A call, and what has to be done around it."""

    call: Call
    mask: AttentionSpec | None = None
    """Each pass makes the mask from this, so that none is kept."""
    written_queries: Bool[Array, "*batch n"] | None = None
    written_keys: Bool[Array, "*batch seq"] | None = None
    """The tokens for which the kernel writes results, if it leaves any out."""


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, layout: Layout) -> jax.Array:
    call = Call(causal=spec.causal, scale=spec.scale)
    if spec.dropout_bits is not None:
        # Each call counts its own runs to draw its masks, and a scan's backward pass runs in reverse.
        if spec.dropout_seed is None:
            return PLAIN(q, k, v, spec, layout)
        call = replace(call, dropout=spec.dropout, seed=spec.dropout_seed)
    is_self = spec.causal or spec.window is not None or spec.queries.ids is spec.keys.ids
    kernel = functools.partial(_attend_locally, call=call, is_self=is_self)
    multiple = 2 if spec.bias is None else _BIAS_MULTIPLE
    return attend_per_device(kernel, q, k, v, spec, layout, multiple=multiple)


def _attend_locally(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    spec: AttentionSpec,
    *,
    call: Call,
    is_self: bool,
) -> jax.Array:
    is_two_sided = spec.window is not None and not spec.causal
    segments = max(spec.queries.max_segments or 0, spec.keys.max_segments or 0)
    needs_mask = (
        not (spec.queries.max_segments and spec.keys.max_segments)
        or spec.prefix_ids is not None
        or (is_two_sided and bias is not None)
    )
    if spec.causal and segments == 1 and not needs_mask:  # The padding comes last, so no token sees it.
        return _fused(_Plan(replace(call, window=spec.window)), q, k, v, bias)
    if needs_mask or not cudnn_call.takes_segments():
        # The kernel's own causal mask lets it skip blocks.
        return _fused(_Plan(call, mask=replace(spec, causal=False)), q, k, v, bias)
    if spec.window is not None and is_two_sided:
        return _attend_to_both_sides(q, k, v, spec.keys, call, segments=segments, reach=spec.window - 1)

    query_slots = _slots(spec.queries, segments)
    key_slots = _slots(spec.keys, segments)
    query_lengths = _lengths(query_slots, segments)
    key_lengths = _lengths(key_slots, segments)
    plan = _Plan(_with_segments(replace(call, window=spec.window), q, k, query_lengths, key_lengths))
    if not is_self:  # One side of a row may have padding where the other has none.
        plan = replace(
            plan,
            written_queries=jnp.take_along_axis(key_lengths, query_slots, axis=1) > 0,
            written_keys=jnp.take_along_axis(query_lengths, key_slots, axis=1) > 0,
        )
    return _fused(plan, q, k, v, bias)


def _attend_to_both_sides(
    q: jax.Array, k: jax.Array, v: jax.Array, tokens: Segments, call: Call, *, segments: int, reach: int
) -> jax.Array:
    """The kernel's window only looks back. So each segment's queries come `reach` late, after blank ones."""
    rows, length = tokens.ids.shape
    slots = _slots(tokens, segments)
    lengths = _lengths(slots, segments)
    delayed = (jnp.arange(rows)[:, None], jnp.arange(length)[None] + (slots + 1) * reach)
    widths = [(0, 0), (0, (segments + 1) * reach), (0, 0), (0, 0)]
    k = jnp.pad(k, widths)
    v = jnp.pad(v, widths)
    q = jnp.zeros((rows, k.shape[1], *q.shape[2:]), q.dtype).at[delayed].set(q, unique_indices=True)
    call = _with_segments(replace(call, causal=True, window=2 * reach + 1), q, k, lengths + reach, lengths)
    return _fused(_Plan(call), q, k, v, None).at[delayed].get(unique_indices=True)


def _slots(tokens: Segments, segments: int) -> Integer[Array, "batch seq"]:
    """The padding is one more segment, so that the kernel leaves none of it unwritten."""
    return jnp.where(tokens.ids > 0, tokens.ids - 1, segments)


def _lengths(slots: Integer[Array, "batch seq"], segments: int) -> Integer[Array, "batch slots"]:
    return (slots[:, None, :] == jnp.arange(segments + 1)[None, :, None]).sum(axis=2, dtype=jnp.int32)


def _with_segments(
    call: Call, q: jax.Array, k: jax.Array, query_lengths: jax.Array, key_lengths: jax.Array
) -> Call:
    """For segments that lie end to end from each row's start. Those with no query or no key are left out."""
    rows, slots = query_lengths.shape
    is_used = ((query_lengths > 0) & (key_lengths > 0)).ravel()
    (used,) = jnp.nonzero(is_used, size=rows * (slots + 1), fill_value=rows * slots)

    def ragged(vectors: jax.Array, lengths: jax.Array) -> Ragged:
        _, length, heads, head = vectors.shape
        starts = length * jnp.arange(rows)[:, None] + lengths.cumsum(axis=1) - lengths
        offsets = jnp.append(starts, rows * length)[used] * (heads * head)
        lengths = jnp.append(lengths, 0)[used[: rows * slots]]
        return Ragged(lengths.reshape(rows, slots), offsets.reshape(rows, slots + 1))

    return replace(call, queries=ragged(q, query_lengths), keys=ragged(k, key_lengths))


# The primitives have no rule for `vmap`. Ours are split over the mesh, so on a device the loop has one turn.
@sequential_vmap  # type: ignore[untyped-decorator]
def _run_forward(plan: _Plan, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> Any:
    out, statistics = cudnn_call.forward(plan.call, q, k, v, _kernel_bias(plan, bias, q.dtype))
    return _zero_unless(plan.written_queries, out), statistics


@sequential_vmap  # type: ignore[untyped-decorator]
def _run_backward(residuals: Any, dout: jax.Array) -> Any:
    plan, q, k, v, bias, out, statistics = residuals
    added = _kernel_bias(plan, bias, q.dtype)
    dq, dk, dv, *dadded = cudnn_call.backward(
        plan.call, q, k, v, added, out=out, statistics=statistics, dout=dout, with_dbias=bias is not None
    )
    dq = _zero_unless(plan.written_queries, dq)
    dk = _zero_unless(plan.written_keys, dk)
    dv = _zero_unless(plan.written_keys, dv)
    return dq, dk, dv, None if bias is None else dadded[0].sum(axis=0, keepdims=True, dtype=bias.dtype)


def _kernel_bias(plan: _Plan, bias: jax.Array | None, dtype: Any) -> jax.Array | None:
    if plan.mask is None:
        return None if bias is None else bias.astype(dtype)
    hidden = max(_HIDDEN, float(jnp.finfo(dtype).min) / 2)
    return jnp.where(plan.mask.visible(), 0 if bias is None else bias, hidden).astype(dtype)


def _zero_unless(is_written: jax.Array | None, vectors: jax.Array) -> jax.Array:
    return vectors if is_written is None else jnp.where(is_written[:, :, None, None], vectors, 0)


@jax.custom_vjp
def _fused(*inputs: Any) -> jax.Array:
    return _run_forward(*inputs)[0]


def _forward(*inputs: Any) -> tuple[jax.Array, Any]:
    out, statistics = (checkpoint_name(x, PRODUCT) for x in _run_forward(*inputs))
    return out, (*inputs, out, statistics)


def _backward(residuals: Any, dout: jax.Array) -> tuple[Any, ...]:
    return None, *_run_backward(residuals, dout)


_fused.defvjp(_forward, _backward)
