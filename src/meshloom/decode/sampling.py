"""Choosing the next token from its logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.decode.strategy import Strategy
from meshloom.nn.dropout import mix


def choose(
    logits: Float[Array, "batch vocab"], bits: UInt32[Array, "batch"], strategy: Strategy
) -> Integer[Array, "batch"]:
    """The draw is a hash of a row's bits and each token's id, so no batch, mesh or padding changes it."""
    if not strategy.do_sample:
        return logits.argmax(axis=-1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / strategy.temperature
    if strategy.top_k is not None:
        logits = jnp.where(_likeliest(logits, jnp.ones_like(logits), strategy.top_k), logits, -jnp.inf)
    if strategy.top_p < 1:
        logits = jnp.where(_likeliest(logits, jax.nn.softmax(logits), strategy.top_p), logits, -jnp.inf)
    if strategy.min_p:
        logits = jnp.where(jnp.exp(logits) >= strategy.min_p, logits, -jnp.inf)
    noise = mix(bits[:, None], jax.lax.broadcasted_iota(int, logits.shape, 1))
    uniform = ((noise >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return (logits - jnp.log(-jnp.log(uniform))).argmax(axis=-1)  # The Gumbel-max trick.


def _likeliest(
    logits: Float[Array, "batch vocab"], weights: Float[Array, "batch vocab"], enough: float
) -> Bool[Array, "batch vocab"]:
    """The fewest top tokens whose weights add up to `enough`, given logits whose highest is 0.

    Positive floats are ordered as their bits are, so the cut-off is found a bit at a time. Unlike a sort,
    that is quick on a CPU, and leaves a split vocabulary where it is.
    """
    gap = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(number: int, cut: jax.Array) -> jax.Array:
        wider = cut | (1 << (30 - number))
        reached = jnp.where(gap < wider, weights, 0).sum(axis=-1, keepdims=True) >= enough
        return jnp.where(reached, cut, wider)

    return gap <= jax.lax.fori_loop(0, 31, refine, jnp.zeros((len(gap), 1), jnp.int32))
