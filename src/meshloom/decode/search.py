"""Which tokens come next: of a single text for each prompt, or of a beam search."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.decode.processors import NO_TOKEN, Processors, changes_scores
from meshloom.decode.sampling import choose
from meshloom.decode.stop_strings import StopStrings
from meshloom.decode.strategy import Strategy
from meshloom.nn.context import gather
from meshloom.nn.dropout import mix
from meshloom.nn.module import module, static

Choice = tuple[Integer[Array, "batch beams"], Integer[Array, "batch beams"]]
"""For each new beam, the old one that it continues, and its token."""


@module
class Search:
    """Takes the likeliest token, or draws one."""

    ids: Integer[Array, "batch steps"]
    done: Bool[Array, "batch"]
    max_new_tokens: Integer[Array, "batch"]
    random_bits: UInt32[Array, "batch"]
    processors: Processors | None
    string_states: Integer[Array, "batch beams"] | None
    """Those of `stop_strings`."""
    stop_strings: StopStrings | None = static()
    strategy: Strategy = static()

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        if self.processors:
            logits = self.processors(logits, self.ids[:, None], step)
        token = choose(logits[:, 0], mix(self.random_bits, step), self.strategy)
        stops, string_states = self._stops(token[:, None], self.string_states)
        ids = self.ids.at[:, step].set(jnp.where(self.done, NO_TOKEN, token))
        done = self.done | stops[:, 0] | (step + 1 >= self.max_new_tokens)
        parents = jnp.zeros_like(token)
        search = replace(self, ids=ids, done=done, string_states=string_states)
        return search, (parents[:, None], token[:, None])

    def _stops(
        self, tokens: jax.Array, string_states: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Whether each token ends its text, and the states after it."""
        is_end = jnp.isin(tokens, jnp.array(self.strategy.eos_token_id, tokens.dtype))
        if self.stop_strings is None or string_states is None:
            return is_end, None
        string_states, ends_string = self.stop_strings.advance(string_states, tokens)
        return is_end | ends_string, string_states


@module
class BeamSearch(Search):
    """Ranks and stops as `transformers` does. `ids` is the best finished beam."""

    running_ids: Integer[Array, "batch beams steps"]
    running_log_probs: Float[Array, "batch beams"]
    finished_scores: Float[Array, "batch beams"]
    """The best scores of finished beams, from the highest down."""

    def advance(
        self, logits: Float[Array, "batch beams vocab"], step: Integer[Array, ""]
    ) -> tuple[Self, Choice]:
        rows, beams, _ = logits.shape
        # So many that enough are left to go on with, even if every beam's best are the stop tokens.
        candidates = beams * max(2, 1 + len(self.strategy.eos_token_id))
        log_probs, tokens = self._likeliest(logits, candidates, step)
        log_probs += self.running_log_probs[..., None]
        log_probs, chosen = jax.lax.top_k(log_probs.reshape(rows, -1), candidates)
        parents = chosen // tokens.shape[-1]
        tokens = gather(tokens.reshape(rows, -1), chosen)
        texts = gather(self.running_ids, parents).at[:, :, step].set(tokens)

        is_last = step + 1 >= self.max_new_tokens
        penalty = (step + 1.0) ** self.strategy.length_penalty
        stops, string_states = self._stops(tokens, gather(self.string_states, parents))
        ends = stops | is_last[:, None]
        scores = jnp.where(ends & ~self.done[:, None], log_probs / penalty, -jnp.inf)[:, :beams]
        best_text = gather(texts, scores.argmax(axis=1, keepdims=True))[:, 0]
        is_better = scores.max(axis=1, keepdims=True) > self.finished_scores[:, :1]
        finished_scores, _ = jax.lax.top_k(jnp.concatenate([self.finished_scores, scores], axis=1), beams)

        log_probs, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), beams)
        can_improve = self._best_hope(log_probs[:, 0], penalty) > finished_scores[:, -1]
        if self.strategy.early_stopping is True:
            can_improve &= finished_scores[:, -1] == -jnp.inf
        search = replace(
            self,
            ids=jnp.where(is_better, best_text, self.ids),
            done=self.done | is_last | ~can_improve,
            string_states=gather(string_states, kept),
            running_ids=gather(texts, kept),
            running_log_probs=log_probs,
            finished_scores=finished_scores,
        )
        return search, (gather(parents, kept), gather(tokens, kept))

    def _likeliest(self, logits: jax.Array, count: int, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each beam's best tokens, after their log-probabilities. It is those that processors change."""
        if self.processors:
            return _top_k(self.processors(jax.nn.log_softmax(logits), self.running_ids, step), count)
        top_logits, tokens = _top_k(logits, count)
        highest = top_logits[..., :1]
        return top_logits - highest - jnp.log(jnp.exp(logits - highest).sum(axis=-1, keepdims=True)), tokens

    def _best_hope(self, log_probs: jax.Array, penalty: jax.Array) -> jax.Array:
        """A running beam's score if it ended now, or with "never", at the length that would suit it best."""
        power = self.strategy.length_penalty
        if self.strategy.early_stopping == "never" and power > 0:
            return log_probs / self.max_new_tokens.astype(jnp.float32) ** power
        return log_probs / penalty


def start_search(
    strategy: Strategy,
    stop_strings: StopStrings | None,
    *,
    prompts: Integer[Array, "batch seq"],
    prefixes: Integer[Array, "batch prefix"],
    max_new_tokens: Integer[Array, "batch"],
    random_bits: UInt32[Array, "batch"],
    max_steps: int,
) -> Search:
    """`prompts` and `prefixes` are as for `Processors`."""
    rows = len(max_new_tokens)
    beams = strategy.num_beams
    processors = Processors(prompts, prefixes, max_new_tokens, strategy) if changes_scores(strategy) else None
    search = Search(
        ids=jnp.full((rows, max_steps), NO_TOKEN),
        done=max_new_tokens == 0,
        max_new_tokens=max_new_tokens,
        random_bits=random_bits,
        processors=processors,
        string_states=stop_strings.after(prefixes)[:, None].repeat(beams, axis=1) if stop_strings else None,
        stop_strings=stop_strings,
        strategy=strategy,
    )
    if beams == 1:
        return search
    impossible = jnp.full((rows, beams), -jnp.inf, jnp.float32)
    return BeamSearch(
        **vars(search),
        running_ids=jnp.full((rows, beams, max_steps), NO_TOKEN),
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
