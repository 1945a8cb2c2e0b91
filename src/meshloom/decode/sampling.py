"""Choosing the next token from its logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.errors import require
from meshloom.nn.dropout import mix

MAX_BEAMS = 64


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    max_new_tokens: int | None = 64
    """With None, as many as a target may have."""
    beams: int = 1
    length_penalty: float = 1.0
    """A finished beam's log-probability is divided by its length to this power."""
    temperature: float | None = None
    """0 takes the likeliest token. Unless set, it is 1 with `top_k` or `top_p`, and otherwise 0."""
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        def check(name: str, valid: bool, rule: str) -> None:
            flag = name.replace("_", "-")
            require(valid, f"decode.{name} (--{flag}) is {getattr(self, name)}. It must be {rule}.")

        check("max_new_tokens", self.max_new_tokens is None or self.max_new_tokens > 0, "1 or more")
        check("beams", 1 <= self.beams <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}")
        check("beams", self.beams == 1 or not self.samples, "1 when sampling, as beam search draws nothing")
        check("length_penalty", abs(self.length_penalty) <= 8, "from -8 to 8")
        check("temperature", (self.temperature or 0) >= 0, "0 or more")
        check("top_k", self.top_k is None or self.top_k > 0, "1 or more")
        check("top_p", self.top_p is None or 0 < self.top_p <= 1, "above 0, and at most 1")
        check("seed", 0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)


def choose(
    logits: Float[Array, "batch vocab"], bits: UInt32[Array, "batch"], config: DecodeConfig
) -> Integer[Array, "batch"]:
    """The draw is a hash of a row's bits and each token's id, so no batch, mesh or padding changes it."""
    if not config.samples:
        return logits.argmax(axis=-1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / (config.temperature or 1)
    if config.top_k is not None:
        logits = jnp.where(_likeliest(logits, jnp.ones_like(logits), config.top_k), logits, -jnp.inf)
    if config.top_p is not None and config.top_p < 1:
        logits = jnp.where(_likeliest(logits, jax.nn.softmax(logits), config.top_p), logits, -jnp.inf)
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
