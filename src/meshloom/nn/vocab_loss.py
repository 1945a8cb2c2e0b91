"""Cross-entropy over a vocabulary, a chunk of positions at a time, so that the full logits never exist."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy, vocab_logits

LOGITS_AT_ONCE = 1 << 26  # On one shard of the batch. Each further chunk is a pass over the table's gradient.

Sums = tuple[jax.Array, jax.Array]


def vocab_loss(
    x: Float[Array, "batch seq embed"],
    table: Param,
    targets: Integer[Array, "batch seq"],
    counted: Bool[Array, "batch seq"],
    ctx: Context,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Over the counted places: the sum of the losses, and how many targets have the highest logit."""
    rows, length = targets.shape
    logits = max(rows // ctx.layout.batch_shards, 1) * length * len(table.value)
    chunks = min(-(-logits // LOGITS_AT_ONCE), length)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -length % chunks if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    return _summed(ctx.untraced, split(x), table, split(targets), split(counted))


def _sums(logits: jax.Array, targets: jax.Array, counted: jax.Array) -> Sums:
    losses, right = cross_entropy(logits, targets)
    return jnp.where(counted, losses, 0).sum(), (counted & right).sum(dtype=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(ctx: Context, x: jax.Array, table: Param, targets: jax.Array, counted: jax.Array) -> Sums:
    """Its gradient is worked out in the forward pass, while a chunk's logits are at hand.

    The result is a single sum, so the backward pass only has to scale that, and no logit is computed twice.
    """
    each = jax.lax.map(lambda c: _sums(vocab_logits(c[0], table, None, ctx), *c[1:]), (x, targets, counted))
    return each[0].sum(), each[1].sum()


def _forward(
    ctx: Context, x: jax.Array, table: Param, targets: jax.Array, counted: jax.Array
) -> tuple[Sums, tuple[jax.Array, Param]]:
    def one_chunk(dtable: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        x, targets, counted = chunk
        sums, dlogits = jax.value_and_grad(_sums, has_aux=True)(
            vocab_logits(x, table, None, ctx), targets, counted
        )
        dlogits = dlogits.astype(x.dtype)
        dx = ctx.constrain(jnp.einsum("bsv,ve->bse", dlogits, ctx.weight(table)), "batch seq embed")
        # Embed by vocab, so that the small operand is the one that the CPU has to transpose.
        dtable += jnp.einsum("bse,bsv->ev", x, dlogits, preferred_element_type=jnp.float32)
        return ctx.constrain(dtable, "embed vocab"), (sums, dx)

    zeros = jnp.zeros(table.value.shape[::-1], jnp.float32)
    dtable, (each, dx) = jax.lax.scan(one_chunk, zeros, (x, targets, counted))
    dtable = jax.lax.optimization_barrier(dtable).T.astype(table.value.dtype)
    return (each[0].sum(), each[1].sum()), (dx, replace(table, value=dtable))


def _backward(_: Context, grads: tuple[jax.Array, Param], dsums: Sums) -> tuple[Any, ...]:
    return *jax.tree.map(lambda grad: (dsums[0] * grad).astype(grad.dtype), grads), None, None


_summed.defvjp(_forward, _backward)
