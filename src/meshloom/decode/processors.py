"""Logit processors: the penalties, bans and forced tokens of a strategy, in `transformers`' order."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.decode.strategy import SequenceBias, Strategy
from meshloom.nn.module import module, static

NO_TOKEN = -1
Scores = Float[Array, "batch beams vocab"]
Ids = Integer[Array, "batch beams n"]
"""With NO_TOKEN where there is none."""


@module
class Processors:
    prompts: Integer[Array, "batch seq"]
    """Padded on the left with NO_TOKEN, as is the next."""
    prefixes: Integer[Array, "batch prefix"]
    """What the decoder read before it generated: the prompt, or an encoder-decoder's start token."""
    max_new_tokens: Integer[Array, "batch"]
    strategy: Strategy = static()

    def __call__(
        self, scores: Scores, generated: Integer[Array, "batch beams steps"], step: Integer[Array, ""]
    ) -> Scores:
        """A setting at its default adds nothing to the program."""
        strategy = self.strategy
        beams = generated.shape[1]
        prompts = self.prompts[:, None].repeat(beams, axis=1)
        texts = jnp.concatenate([self.prefixes[:, None].repeat(beams, axis=1), generated], axis=2)
        end = self.prefixes.shape[1] + step
        prefix_lengths = (self.prefixes != NO_TOKEN).sum(axis=1)
        lengths = prefix_lengths + step
        is_first = jnp.broadcast_to(step == 0, lengths.shape)

        scores = _biased(scores, strategy.sequence_bias, texts, end)
        if strategy.encoder_repetition_penalty != 1:
            scores = _penalised(scores, prompts, 1 / strategy.encoder_repetition_penalty)
        if strategy.repetition_penalty != 1:
            scores = _penalised(scores, texts, strategy.repetition_penalty)
        if size := strategy.no_repeat_ngram_size:
            scores = _banned(scores, _continuations(texts, _last(texts, end, size - 1)))
        if size := strategy.encoder_no_repeat_ngram_size:
            scores = _banned(scores, _continuations(prompts, _last(texts, end, size - 1)))
        scores = _biased(scores, _bad_words(strategy), texts, end)

        if strategy.min_new_tokens:
            is_short = jnp.broadcast_to(step < strategy.min_new_tokens, lengths.shape)
            scores = _suppressed(scores, strategy.eos_token_id, is_short)
        elif strategy.min_length and strategy.min_new_tokens is None:
            scores = _suppressed(scores, strategy.eos_token_id, lengths < strategy.min_length)
        if strategy.forced_bos_token_id is not None:
            scores = _forced(scores, (strategy.forced_bos_token_id,), lengths == 1)
            is_first = step == (prefix_lengths == 1)  # The first that is not forced.
        if strategy.forced_eos_token_id:
            scores = _forced(scores, strategy.forced_eos_token_id, step + 1 == self.max_new_tokens)

        if strategy.remove_invalid_values:
            scores = jnp.nan_to_num(scores)
        if strategy.exponential_decay_length_penalty:
            start, factor = strategy.exponential_decay_length_penalty
            gain = jnp.abs(scores) * (factor ** jnp.maximum(step - start, 0) - 1)
            scores += jnp.where(_is_one_of(scores, strategy.eos_token_id) & jnp.isfinite(scores), gain, 0)
        scores = _suppressed(scores, strategy.suppress_tokens, jnp.ones_like(is_first))
        scores = _suppressed(scores, strategy.begin_suppress_tokens, is_first)
        return jax.nn.log_softmax(scores) if strategy.renormalize_logits else scores


def changes_scores(strategy: Strategy) -> bool:
    has_penalty = strategy.repetition_penalty != 1 or strategy.encoder_repetition_penalty != 1
    others = (
        strategy.sequence_bias,
        strategy.no_repeat_ngram_size,
        strategy.encoder_no_repeat_ngram_size,
        strategy.bad_words_ids,
        strategy.min_new_tokens,
        strategy.min_length,
        strategy.forced_eos_token_id,
        strategy.remove_invalid_values,
        strategy.exponential_decay_length_penalty,
        strategy.suppress_tokens,
        strategy.begin_suppress_tokens,
    )
    return has_penalty or strategy.forced_bos_token_id is not None or any(others)


def _bad_words(strategy: Strategy) -> list[SequenceBias]:
    """An end token is never one, so that a text can still end."""
    ends = [(id_,) for id_ in strategy.eos_token_id]
    return [SequenceBias(ids, -float("inf")) for ids in strategy.bad_words_ids if ids not in ends]


def _biased(scores: Scores, biases: Sequence[SequenceBias], texts: Ids, end: jax.Array) -> Scores:
    def length(each: SequenceBias) -> int:
        return len(each.ids)

    for size, group in itertools.groupby(sorted(biases, key=length), length):
        ids, values = map(jnp.array, zip(*((each.ids, each.bias) for each in group), strict=True))
        follows = (_last(texts, end, size - 1)[:, :, None] == ids[None, None, :, :-1]).all(axis=-1)
        scores = scores.at[:, :, ids[:, -1]].add(jnp.where(follows, values[None, None], 0))
    return scores


def _last(texts: Ids, end: jax.Array, count: int) -> Ids:
    """The `count` tokens before the index `end`."""
    padded = jnp.pad(texts, [(0, 0), (0, 0), (count, 0)], constant_values=NO_TOKEN)
    return jax.lax.dynamic_slice_in_dim(padded, end, count, axis=2)


def _continuations(texts: Ids, context: Ids) -> Ids:
    """The tokens of the texts that come right after the context."""
    count = context.shape[2]
    earlier = jnp.pad(texts, [(0, 0), (0, 0), (count, 0)], constant_values=NO_TOKEN)
    follows = jnp.broadcast_to((context != NO_TOKEN).all(axis=2, keepdims=True), texts.shape)
    for offset in range(count):
        follows &= earlier[:, :, offset : offset + texts.shape[2]] == context[:, :, offset, None]
    return jnp.where(follows, texts, NO_TOKEN)


def _penalised(scores: Scores, ids: Ids, penalty: float) -> Scores:
    old = jnp.take_along_axis(scores, jnp.maximum(ids, 0), axis=2)
    return _replaced(scores, ids, jnp.where(old < 0, old * penalty, old / penalty))


def _banned(scores: Scores, ids: Ids) -> Scores:
    return _replaced(scores, ids, jnp.full(ids.shape, -jnp.inf, scores.dtype))


def _replaced(scores: Scores, ids: Ids, values: Float[Array, "batch beams n"]) -> Scores:
    indices = jnp.where(ids == NO_TOKEN, scores.shape[2], ids)  # Out of range, and so dropped.
    return jax.vmap(jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop")))(scores, indices, values)


def _suppressed(scores: Scores, ids: tuple[int, ...], rows: Bool[Array, "batch"]) -> Scores:
    if not ids:
        return scores
    return jnp.where(rows[:, None, None] & _is_one_of(scores, ids), -jnp.inf, scores)


def _forced(scores: Scores, ids: tuple[int, ...], rows: Bool[Array, "batch"]) -> Scores:
    return jnp.where(rows[:, None, None], jnp.where(_is_one_of(scores, ids), 0, -jnp.inf), scores)


def _is_one_of(scores: Scores, ids: tuple[int, ...]) -> Bool[Array, "1 1 vocab"]:
    return jnp.zeros(scores.shape[2], bool).at[jnp.array(ids, int)].set(True, mode="drop")[None, None]
