"""Into a vocabulary's vectors and back out to its logits, without gathering it on one device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import VOCAB, Param
from meshloom.mesh.tuning import einsum, tuning
from meshloom.nn.context import Context
from meshloom.nn.linear import times_transposed


def embed_ids(
    table: Param, ids: Integer[Array, "batch seq"], ctx: Context
) -> Float[Array, "batch seq embed"]:
    # In float32, because a common token's gradient is a sum of thousands of terms.
    return ctx.constrain(ctx.weight(table, jnp.float32)[ids], "batch seq embed")


def aligned(param: Param, ctx: Context) -> Param:
    """With the padding of its vocabulary that makes products fast. One that is split stays as it is."""
    multiple = tuning(ctx.layout).vocab_multiple if ctx.layout.ways(VOCAB) == 1 else 1
    return param.with_padding(param.padding + -len(param.value) % multiple)


@jax.named_scope("vocabulary")
def vocab_logits(
    x: Float[Array, "batch seq embed"],
    table: Param,
    bias: Param | None,
    ctx: Context,
    soft_cap: float | None = None,
    *,
    rounded_to: DTypeLike = jnp.float32,
) -> Float[Array, "batch seq vocab"]:
    """In float32. The vocabulary's padding gets the lowest logit there is, and so no probability."""
    logits = _times_table(ctx.untraced, rounded_to, x, ctx.weight(table)).astype(jnp.float32)
    if bias is not None:
        logits += ctx.weight(bias, jnp.float32)[None, None]
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if table.padding:
        real = jax.lax.broadcasted_iota(int, logits.shape, 2) < table.sizes[VOCAB]
        logits = jnp.where(real, logits, jnp.finfo(jnp.float32).min)
    return ctx.constrain(logits, "batch seq vocab")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _times_table(ctx: Context, dtype: DTypeLike, x: jax.Array, table: jax.Array) -> jax.Array:
    """JAX's own backward pass would multiply in float32, because the logits are."""
    return times_transposed(x, table, ctx, dtype)


def _table_backward(
    ctx: Context, dtype: DTypeLike, inputs: Any, dlogits: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, table = inputs
    dlogits = dlogits.astype(x.dtype)
    return einsum("bsv,ve->bse", dlogits, table, x.dtype), einsum("bsv,bse->ve", dlogits, x, table.dtype)


_times_table.defvjp(lambda ctx, dtype, *inputs: (_times_table(ctx, dtype, *inputs), inputs), _table_backward)


@jax.named_scope("loss")
def cross_entropy(
    logits: Float[Array, "batch seq classes"], labels: Integer[Array, "batch seq"], *, online: bool = False
) -> tuple[Float[Array, "batch seq"], Bool[Array, "batch seq"]]:
    """Each label's loss, and whether it has the highest logit.

    When the classes are split, the devices exchange only a few numbers for each token.
    With `online`, one reduction finds both the highest logit and the sum (Milakov and Gimelshein, 2018).
    """
    return _cross_entropy(online, logits, labels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(online: bool, logits: jax.Array, labels: jax.Array) -> Any:
    return _forward(online, logits, labels)[0]


def _forward(online: bool, logits: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
    highest, total, of_label = (_in_one_pass if online else _in_two_passes)(logits, labels)
    return (jnp.log(total) - (of_label - highest), of_label == highest), (logits, labels, highest, total)


def _backward(online: bool, residuals: Any, cotangents: Any) -> tuple[jax.Array, None]:
    logits, labels, highest, total = residuals
    dlosses, _ = cotangents
    dlogits = jnp.exp(logits - highest[..., None]) * (dlosses / total)[..., None]
    return dlogits - jnp.where(_is_label(logits, labels), dlosses[..., None], 0), None


_cross_entropy.defvjp(_forward, _backward)


def _in_two_passes(logits: jax.Array, labels: jax.Array) -> Any:
    """The highest logit, the sum of exponentials relative to that, and the label's logit."""
    highest = logits.max(axis=-1)
    total = jnp.exp(logits - highest[..., None]).sum(axis=-1)
    return highest, total, jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]


def _in_one_pass(logits: jax.Array, labels: jax.Array) -> Any:
    def merge(first: Any, second: Any) -> Any:
        highest = jnp.maximum(first[0], second[0])
        total = first[1] * jnp.exp(first[0] - highest) + second[1] * jnp.exp(second[0] - highest)
        return highest, total, first[2] + second[2]

    singly = (logits, jnp.ones_like(logits), jnp.where(_is_label(logits, labels), logits, 0))
    return jax.lax.reduce(singly, (jnp.finfo(logits.dtype).min, 0.0, 0.0), merge, dimensions=(2,))


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(int, logits.shape, 2) == labels[..., None]
