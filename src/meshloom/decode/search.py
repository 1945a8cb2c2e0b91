"""Which tokens come next: of a single text for each prompt, or of a beam search."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.decode.config import DecodeConfig
from meshloom.decode.sampling import choose
from meshloom.nn.context import gather
from meshloom.nn.dropout import mix
from meshloom.nn.module import module, static

NO_TOKEN = -1
Choice = tuple[Integer[Array, "batch beams"], Integer[Array, "batch beams"]]
"""For each new beam, the old one that it continues, and its token."""


@module
class Search:
    """Takes the likeliest token, or draws one."""

    ids: Integer[Array, "batch steps"]
    done: Bool[Array, "batch"]
    max_new_tokens: Integer[Array, "batch"]
    random_bits: UInt32[Array, "batch"]
    config: DecodeConfig = static()
    stop_ids: tuple[int, ...] = static()

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        token = choose(logits[:, 0], mix(self.random_bits, step), self.config)
        ids = self.ids.at[:, step].set(jnp.where(self.done, NO_TOKEN, token))
        done = self.done | self._stops(token) | (step + 1 >= self.max_new_tokens)
        parents = jnp.zeros_like(token)
        return replace(self, ids=ids, done=done), (parents[:, None], token[:, None])

    def _stops(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(self.stop_ids, tokens.dtype))


@module
class BeamSearch(Search):
    """Ranks and stops as `transformers` does by default. `ids` is the best finished beam."""

    running_ids: Integer[Array, "batch beams steps"]
    running_log_probs: Float[Array, "batch beams"]
    finished_scores: Float[Array, "batch beams"]
    """The best scores of finished beams, from the highest down."""

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        rows, beams, _ = logits.shape
        # So many that enough are left to go on with, even if every beam's best are the stop tokens.
        candidates = beams * max(2, 1 + len(self.stop_ids))
        top_logits, tokens = _top_k(logits, candidates)
        highest = top_logits[..., :1]
        log_probs = top_logits - highest - jnp.log(jnp.exp(logits - highest).sum(axis=-1, keepdims=True))
        log_probs += self.running_log_probs[..., None]
        log_probs, chosen = jax.lax.top_k(log_probs.reshape(rows, -1), candidates)
        parents = chosen // top_logits.shape[-1]
        tokens = gather(tokens.reshape(rows, -1), chosen)
        texts = gather(self.running_ids, parents).at[:, :, step].set(tokens)

        is_last = step + 1 >= self.max_new_tokens
        penalty = (step + 1.0) ** self.config.length_penalty
        ends = self._stops(tokens) | is_last[:, None]
        scores = jnp.where(ends & ~self.done[:, None], log_probs / penalty, -jnp.inf)[:, :beams]
        best_text = gather(texts, scores.argmax(axis=1, keepdims=True))[:, 0]
        is_better = scores.max(axis=1, keepdims=True) > self.finished_scores[:, :1]
        finished_scores, _ = jax.lax.top_k(jnp.concatenate([self.finished_scores, scores], axis=1), beams)

        log_probs, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), beams)
        can_improve = log_probs[:, 0] / penalty > finished_scores[:, -1]
        search = replace(
            self,
            ids=jnp.where(is_better, best_text, self.ids),
            done=self.done | is_last | ~can_improve,
            running_ids=gather(texts, kept),
            running_log_probs=log_probs,
            finished_scores=finished_scores,
        )
        return search, (gather(parents, kept), gather(tokens, kept))


def start_search(
    max_new_tokens: Integer[Array, "batch"],
    random_bits: UInt32[Array, "batch"],
    config: DecodeConfig,
    *,
    max_steps: int,
    stop_ids: tuple[int, ...],
) -> Search:
    rows = len(max_new_tokens)
    ids = jnp.full((rows, max_steps), NO_TOKEN)
    search = Search(ids, max_new_tokens == 0, max_new_tokens, random_bits, config, stop_ids)
    if config.beams == 1:
        return search
    impossible = jnp.full((rows, config.beams), -jnp.inf, jnp.float32)
    return BeamSearch(
        **vars(search),
        running_ids=jnp.full((rows, config.beams, max_steps), NO_TOKEN),
        running_log_probs=impossible.at[:, 0].set(0),
        finished_scores=impossible,
    )


def _top_k(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    rows, beams, vocab = logits.shape
    found = jax.lax.top_k(logits.reshape(rows * beams, vocab), min(count, vocab))
    # Without the barrier, a later slice has the CPU sort the whole vocabulary.
    # One barrier around both would abort the partitioner where the vocabulary is split and the batch is not.
    values, ids = map(jax.lax.optimization_barrier, found)
    return values.reshape(rows, beams, -1), ids.reshape(rows, beams, -1)
