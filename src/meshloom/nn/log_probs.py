"""Each label's log-probability, a chunk of positions at a time, so that the full logits never exist."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import VOCAB, Param
from meshloom.mesh.tuning import einsum, tuning
from meshloom.nn.context import Context
from meshloom.nn.embedding import aligned, cross_entropy, vocab_logits

LOGITS_AT_ONCE = 1 << 26  # On one shard of the batch. Each further chunk is a pass over the table's gradient.


@dataclass(frozen=True)
class Penalties:
    """What training adds to the plain cross-entropy."""

    label_smoothing: float = 0.0
    """The share of each label that is spread evenly over the vocabulary."""
    z_loss: float = 0.0
    """Times the squared logarithm of the softmax's denominator, which keeps logits from drifting."""


NO_PENALTIES = Penalties()


class TokenLogProbs(NamedTuple):
    """Positions outside the mask have a log-probability of 0, and are not top."""

    log_probs: jax.Array
    is_top: jax.Array
    """Whether each label has the highest logit."""
    loss: jax.Array
    """The sum of the cross-entropies and their penalties."""


@dataclass(frozen=True)
class _Softmax:
    """All that is static."""

    ctx: Context
    penalties: Penalties
    soft_cap: float | None
    in_float16: bool


def token_log_probs(
    hidden: Float[Array, "batch seq embed"],
    table: Param,
    labels: Integer[Array, "batch seq"],
    mask: Bool[Array, "batch seq"],
    ctx: Context,
    penalties: Penalties = NO_PENALTIES,
    soft_cap: float | None = None,
    *,
    may_round: bool = False,
) -> TokenLogProbs:
    """Under the softmax of `hidden` times the output embeddings in `table`, within any `soft_cap`.

    The gradient of `loss` is taken in the forward pass, while a chunk's logits are at hand. That of anything
    else that is made of `log_probs` computes the logits a second time, unless the table is frozen.

    With `may_round`, a 16-bit model's logits may be float16, which is 8 times as fine as bfloat16. That suits
    a training loss, but not scores, nor log-probabilities that are compared with a reference's.
    """
    rows, length = labels.shape
    shards = ctx.layout.ways("seq")
    local_rows = max(rows // ctx.layout.row_shards(rows), 1)
    has_16_bits = hidden.dtype.itemsize == 2
    in_float16 = may_round and has_16_bits and tuning(ctx.layout).float16_logits
    scale: float = tuning(ctx.layout).logits_scale if has_16_bits else 1
    if ctx.saves_memory:
        scale /= 4
    chunks = chunks_for(local_rows, -(-length // shards), len(table.value), scale)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -length % (chunks * shards) if axis == 1 else 0) for axis in range(x.ndim)])
        # Where the sequence is split, a chunk takes some positions from each device.
        by_device = jnp.moveaxis(x.reshape(rows, shards, chunks, -1, *x.shape[2:]), 2, 0)
        return by_device.reshape(chunks, rows, -1, *x.shape[2:])

    def join(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(chunks, rows, shards, -1), 0, 2).reshape(rows, -1)[:, :length]

    with jax.named_scope("vocabulary"):
        softmax = _Softmax(ctx.untraced, penalties, soft_cap, in_float16)
        result = _chunked(softmax, split(hidden), table, split(labels), split(mask))
    return TokenLogProbs(join(result.log_probs), join(result.is_top), result.loss)


def chunks_for(rows: int, length: int, vocab: int, scale: float = 1) -> int:
    return min(math.ceil(rows * length * vocab / (scale * LOGITS_AT_ONCE)), length)


def _for_products(table: Param, ctx: Context) -> Param:
    """Cast, gathered and padded, which the compiler would otherwise do again for each chunk."""
    return aligned(replace(table, value=ctx.weight(table)), ctx)


def _logits_function(table: Param, softmax: _Softmax) -> Callable[[jax.Array], jax.Array]:
    if not softmax.in_float16:
        return lambda hidden: vocab_logits(hidden, table, None, softmax.ctx, softmax.soft_cap)
    # A product can give float16 only if its operands are.
    ctx = replace(softmax.ctx, dtype=jnp.float16)
    table = replace(table, value=ctx.weight(table))
    return lambda hidden: vocab_logits(
        hidden.astype(jnp.float16), table, None, ctx, softmax.soft_cap, rounded_to=jnp.float16
    )


def _of_logits(
    logits: jax.Array, labels: jax.Array, weights: jax.Array, softmax: _Softmax, vocab: int
) -> tuple[jax.Array, TokenLogProbs]:
    """Of one chunk, with each position's loss times its weight."""
    penalties = softmax.penalties
    # Logits of 16 bits are read twice in less time than the further exponentials take.
    online = tuning(softmax.ctx.layout).online_softmax and not softmax.in_float16
    losses, is_top = cross_entropy(logits, labels, online=online)
    mask = weights != 0
    log_probs = jnp.where(mask, -losses, 0)
    if penalties != NO_PENALTIES:
        ids = jax.lax.broadcasted_iota(int, logits.shape, 2)
        label_logits = jnp.where(ids == labels[..., None], logits, 0).sum(axis=-1)
        mean_logits = jnp.where(ids < vocab, logits, 0).sum(axis=-1) / vocab
        log_denominators = losses + label_logits
        losses += penalties.label_smoothing * (label_logits - mean_logits)
        losses += penalties.z_loss * log_denominators**2
    loss = jnp.where(mask, weights * losses, 0).sum()
    return loss, TokenLogProbs(log_probs, is_top & mask, loss)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    softmax: _Softmax, hidden: jax.Array, table: Param, labels: jax.Array, mask: jax.Array
) -> TokenLogProbs:
    table = _for_products(table, softmax.ctx)
    logits_of = _logits_function(table, softmax)

    def of_chunk(chunk: Any) -> TokenLogProbs:
        hidden, labels, weights = chunk
        return _of_logits(logits_of(hidden), labels, weights, softmax, table.sizes[VOCAB])[1]

    result = jax.lax.map(of_chunk, (hidden, labels, mask.astype(jnp.float32)))
    return result._replace(loss=result.loss.sum())


def _with_gradients(
    softmax: _Softmax, hidden: jax.Array, stored: Param, labels: jax.Array, weights: jax.Array
) -> tuple[TokenLogProbs, tuple[jax.Array, Param]]:
    """The gradients are those of the weighted loss, for `hidden` and the `stored` table."""
    ctx = softmax.ctx
    table = _for_products(stored, ctx)
    logits_of = _logits_function(table, softmax)
    row_shards = math.gcd(hidden.shape[1], ctx.layout.row_shards(hidden.shape[1]))
    sequence_shards = ctx.layout.ways("seq")
    # With embed first, the small operand is the one that has to be transposed.
    is_transposed = tuning(ctx.layout).transposes_operands
    formula = "gbwse,gbwsv->gwev" if is_transposed else "gbwse,gbwsv->gwve"
    dims = "batch seq embed vocab" if is_transposed else "batch seq vocab embed"
    shape = table.value.shape[::-1] if is_transposed else table.value.shape

    def by_device(x: jax.Array) -> jax.Array:
        return x.reshape(row_shards, -1, sequence_shards, x.shape[1] // sequence_shards, x.shape[2])

    def add_chunk(dtable: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        hidden, labels, weights = chunk
        logits = logits_of(hidden)
        differentiate = jax.grad(_of_logits, has_aux=True)
        dlogits, result = differentiate(logits, labels, weights, softmax, table.sizes[VOCAB])
        if softmax.soft_cap is not None:  # The vocabulary's padding lies far below the cap.
            dlogits *= 1 - jnp.square(jnp.maximum(logits / softmax.soft_cap, -1))
        dlogits = dlogits.astype(hidden.dtype)
        dhidden = ctx.constrain(einsum("bsv,ve->bse", dlogits, table.value, hidden.dtype), "batch seq embed")
        dtable += einsum(formula, by_device(hidden), by_device(dlogits))
        return ctx.constrain(dtable, dims), (result, dhidden)

    # Each device adds up its own part of the gradient, so that they talk once, and not for each chunk.
    zeros = jnp.zeros((row_shards, sequence_shards, *shape), jnp.float32)
    dtable, (result, dhidden) = jax.lax.scan(add_chunk, zeros, (hidden, labels, weights))
    dtable = dtable.sum(axis=(0, 1))
    if is_transposed:
        dtable = jax.lax.optimization_barrier(dtable).T
    dtable = dtable[: len(stored.value)].astype(stored.value.dtype)
    return result._replace(loss=result.loss.sum()), (dhidden, replace(stored, value=dtable))


def _forward(softmax: _Softmax, *primals: Any) -> tuple[TokenLogProbs, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    hidden, table, labels, mask = inputs
    result, loss_gradients = _with_gradients(softmax, hidden, table, labels, mask.astype(jnp.float32))
    # A position's log-probability depends on its own hidden state alone, so that gradient only needs scaling.
    can_scale = not primals[1].value.perturbed and softmax.penalties == NO_PENALTIES
    return result, (loss_gradients, None if can_scale else inputs)


def _backward(softmax: _Softmax, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    """An output that the caller does not use has a symbolic zero, and the compiler drops its work."""
    loss_gradients, inputs = residuals
    terms = []
    if not isinstance(cotangents.loss, SymbolicZero):
        terms.append(jax.tree.map(lambda x: (cotangents.loss * x).astype(x.dtype), loss_gradients))
    if not isinstance(cotangents.log_probs, SymbolicZero):
        if inputs is None:
            dhidden, unused = loss_gradients
            terms.append(((-cotangents.log_probs[..., None] * dhidden).astype(dhidden.dtype), unused))
        else:
            hidden, table, labels, mask = inputs
            weights = jnp.where(mask, -cotangents.log_probs, 0)
            plain = replace(softmax, penalties=NO_PENALTIES)
            terms.append(_with_gradients(plain, hidden, table, labels, weights)[1])
    dhidden, dtable = jax.tree.map(lambda *parts: sum(parts), *terms) if terms else (None, None)
    return dhidden, dtable, None, None


_chunked.defvjp(_forward, _backward, symbolic_zeros=True)
