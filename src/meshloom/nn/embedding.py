"""Into a vocabulary's vectors and back out to its logits, without gathering it on one device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import VOCAB, Param
from meshloom.nn.context import Context


def embed_ids(
    table: Param, ids: Integer[Array, "batch seq"], ctx: Context
) -> Float[Array, "batch seq embed"]:
    # In float32, because a common token's gradient is a sum of thousands of terms.
    return ctx.constrain(ctx.weight(table, jnp.float32)[ids], "batch seq embed")


@jax.named_scope("vocabulary")
def vocab_logits(
    x: Float[Array, "batch seq embed"],
    table: Param,
    bias: Param | None,
    ctx: Context,
    soft_cap: float | None = None,
) -> Float[Array, "batch seq vocab"]:
    """In float32. The vocabulary's padding gets the lowest logit there is, and so no probability."""
    logits = jnp.einsum("bse,ve->bsv", x, ctx.weight(table), preferred_element_type=jnp.float32)
    if bias is not None:
        logits += ctx.weight(bias, jnp.float32)[None, None]
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if table.padding:
        real = jax.lax.broadcasted_iota(int, logits.shape, 2) < table.sizes[VOCAB]
        logits = jnp.where(real, logits, jnp.finfo(jnp.float32).min)
    return ctx.constrain(logits, "batch seq vocab")


@jax.named_scope("loss")
def cross_entropy(
    logits: Float[Array, "batch seq classes"], labels: Integer[Array, "batch seq"]
) -> tuple[Float[Array, "batch seq"], Bool[Array, "batch seq"]]:
    """Each label's loss, and whether it has the highest logit.

    Only reductions touch the classes, so when those are split the devices exchange a number for each token.
    """
    shifted = logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    is_label = jax.lax.broadcasted_iota(int, logits.shape, 2) == labels[..., None]
    of_label = jnp.where(is_label, shifted, 0).sum(axis=-1)
    return jnp.log(jnp.exp(shifted).sum(axis=-1)) - of_label, of_label == 0
