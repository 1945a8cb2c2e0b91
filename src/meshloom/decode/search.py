"""What to write next: a single text for each prompt, or a beam search."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.decode.sampling import DecodeConfig, choose
from meshloom.nn.dropout import mix
from meshloom.nn.module import module, static

NOTHING = -1
Choice = tuple[Integer[Array, "batch beams"], Integer[Array, "batch beams"]]
"""For each new beam, the old one that it continues, and its token."""


@module
class Search:
    """Takes the likeliest token, or draws one."""

    written: Integer[Array, "batch most"]
    done: Bool[Array, "batch"]
    allowed: Integer[Array, "batch"]
    """The most tokens that each prompt may get."""
    bits: UInt32[Array, "batch"]
    config: DecodeConfig = static()
    end: int = static()

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        token = choose(logits[:, 0], mix(self.bits, step), self.config)
        written = self.written.at[:, step].set(jnp.where(self.done, NOTHING, token))
        done = self.done | (token == self.end) | (step + 1 >= self.allowed)
        return replace(self, written=written, done=done), (0 * token[:, None], token[:, None])


@module
class BeamSearch(Search):
    """Ranks and stops as `transformers` does by default. `written` is the best finished beam."""

    running: Integer[Array, "batch beams most"]
    log_probabilities: Float[Array, "batch beams"]
    finished: Float[Array, "batch beams"]
    """The best scores of finished beams, from the highest down."""

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        rows, beams, _ = logits.shape
        # Each beam has one end token, so twice as many candidates leave enough to go on with.
        best, tokens = _highest(logits, 2 * beams)
        top = best[..., :1]
        totals = best - top - jnp.log(jnp.exp(logits - top).sum(axis=-1, keepdims=True))
        totals += self.log_probabilities[..., None]
        totals, which = jax.lax.top_k(totals.reshape(rows, -1), 2 * beams)
        parents = which // best.shape[-1]
        tokens = _take(tokens.reshape(rows, -1), which)
        texts = _take(self.running, parents).at[:, :, step].set(tokens)

        is_last = step + 1 >= self.allowed
        penalty = (step + 1.0) ** self.config.length_penalty
        ends = (tokens == self.end) | is_last[:, None]
        scores = jnp.where(ends & ~self.done[:, None], totals / penalty, -jnp.inf)[:, :beams]
        winner = _take(texts, scores.argmax(axis=1, keepdims=True))[:, 0]
        written = jnp.where(scores.max(axis=1, keepdims=True) > self.finished[:, :1], winner, self.written)
        finished = jax.lax.top_k(jnp.concatenate([self.finished, scores], axis=1), beams)[0]

        totals, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
        done = self.done | is_last | ~(totals[:, 0] / penalty > finished[:, -1])
        search = replace(
            self,
            written=written,
            done=done,
            running=_take(texts, kept),
            log_probabilities=totals,
            finished=finished,
        )
        return search, (_take(parents, kept), _take(tokens, kept))


def start(
    allowed: Integer[Array, "batch"],
    bits: UInt32[Array, "batch"],
    config: DecodeConfig,
    *,
    most: int,
    end: int,
) -> Search:
    rows = len(allowed)
    beams = config.beams
    common = (jnp.full((rows, most), NOTHING), allowed == 0, allowed, bits, config, end)
    if beams == 1:
        return Search(*common)
    none = jnp.full((rows, beams), -jnp.inf, jnp.float32)
    return BeamSearch(*common, jnp.full((rows, beams, most), NOTHING), none.at[:, 0].set(0), none)


def _take(x: jax.Array, which: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, some: row[some])(x, which)


def _highest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    rows, beams, vocab = logits.shape
    found = jax.lax.top_k(logits.reshape(rows * beams, vocab), min(count, vocab))
    values, ids = jax.lax.optimization_barrier(
        found
    )  # Or a later slice has the CPU sort the whole vocabulary.
    return values.reshape(rows, beams, -1), ids.reshape(rows, beams, -1)
