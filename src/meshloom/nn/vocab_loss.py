"""Cross-entropy over a vocabulary, a chunk of positions at a time, so that the full logits never exist."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import VOCAB, Param
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy, vocab_logits

LOGITS_AT_ONCE = 1 << 26  # On one shard of the batch. Each further chunk is a pass over the table's gradient.

Sums = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Penalties:
    """What training adds to the plain cross-entropy."""

    label_smoothing: float = 0.0
    """The share of each target that is spread evenly over the vocabulary."""
    z_loss: float = 0.0
    """Times the squared logarithm of the softmax's denominator, which keeps logits from drifting."""


def vocab_loss(
    x: Float[Array, "batch seq embed"],
    table: Param,
    targets: Integer[Array, "batch seq"],
    counted: Bool[Array, "batch seq"],
    ctx: Context,
    penalties: Penalties | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Over the counted places: the sum of the losses, and how many targets have the highest logit."""
    rows, length = targets.shape
    ways = ctx.layout.ways("seq")
    chunks = chunks_for(max(rows // ctx.layout.row_shards(rows), 1), -(-length // ways), len(table.value))

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -length % (chunks * ways) if axis == 1 else 0) for axis in range(x.ndim)])
        # Where the length is split, a chunk takes some places from each device.
        by_device = jnp.moveaxis(x.reshape(rows, ways, chunks, -1, *x.shape[2:]), 2, 0)
        return by_device.reshape(chunks, rows, -1, *x.shape[2:])

    with jax.named_scope("vocabulary"):
        return _summed(
            ctx.untraced, penalties or Penalties(), split(x), table, split(targets), split(counted)
        )


def chunks_for(rows: int, length: int, vocab: int) -> int:
    return min(-(-rows * length * vocab // LOGITS_AT_ONCE), length)


def _sums(
    logits: jax.Array, targets: jax.Array, counted: jax.Array, penalties: Penalties, vocab: int
) -> Sums:
    losses, right = cross_entropy(logits, targets)
    if penalties != Penalties():
        ids = jax.lax.broadcasted_iota(int, logits.shape, 2)
        of_target = jnp.where(ids == targets[..., None], logits, 0).sum(axis=-1)
        mean = jnp.where(ids < vocab, logits, 0).sum(axis=-1) / vocab
        losses += (
            penalties.label_smoothing * (of_target - mean) + penalties.z_loss * (losses + of_target) ** 2
        )
    return jnp.where(counted, losses, 0).sum(), (counted & right).sum(dtype=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summed(
    ctx: Context, penalties: Penalties, x: jax.Array, table: Param, targets: jax.Array, counted: jax.Array
) -> Sums:
    """Its gradient is worked out in the forward pass, while a chunk's logits are at hand.

    The result is a single sum, so the backward pass only has to scale that, and no logit is computed twice.
    """
    sums = functools.partial(_sums, penalties=penalties, vocab=table.sizes[VOCAB])
    each = jax.lax.map(lambda c: sums(vocab_logits(c[0], table, None, ctx), *c[1:]), (x, targets, counted))
    return each[0].sum(), each[1].sum()


def _forward(
    ctx: Context, penalties: Penalties, x: jax.Array, table: Param, targets: jax.Array, counted: jax.Array
) -> tuple[Sums, tuple[jax.Array, Param]]:
    def one_chunk(dtable: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        x, targets, counted = chunk
        sums, dlogits = jax.value_and_grad(_sums, has_aux=True)(
            vocab_logits(x, table, None, ctx), targets, counted, penalties, table.sizes[VOCAB]
        )
        dlogits = dlogits.astype(x.dtype)
        dx = ctx.constrain(jnp.einsum("bsv,ve->bse", dlogits, ctx.weight(table)), "batch seq embed")
        # Embed by vocab, so that the small operand is the one that the CPU has to transpose.
        parts = (a.reshape(shards, -1, ways, a.shape[1] // ways, a.shape[2]) for a in (x, dlogits))
        dtable += jnp.einsum("gbwse,gbwsv->gwev", *parts, preferred_element_type=jnp.float32)
        return ctx.constrain(dtable, "batch seq embed vocab"), (sums, dx)

    # Each device adds up its own part of the gradient, so that they talk once, and not for each chunk.
    shards = math.gcd(x.shape[1], ctx.layout.row_shards(x.shape[1]))
    ways = ctx.layout.ways("seq")
    zeros = jnp.zeros((shards, ways, *table.value.shape[::-1]), jnp.float32)
    dtable, (each, dx) = jax.lax.scan(one_chunk, zeros, (x, targets, counted))
    dtable = jax.lax.optimization_barrier(dtable.sum(axis=(0, 1))).T.astype(table.value.dtype)
    return (each[0].sum(), each[1].sum()), (dx, replace(table, value=dtable))


def _backward(
    ctx: Context, penalties: Penalties, grads: tuple[jax.Array, Param], dsums: Sums
) -> tuple[Any, ...]:
    return *jax.tree.map(lambda grad: (dsums[0] * grad).astype(grad.dtype), grads), None, None


_summed.defvjp(_forward, _backward)
