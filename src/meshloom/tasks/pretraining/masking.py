"""Choosing the tokens to predict, and masking them. This is part of the run format."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from meshloom.data.hashing import Bits, Ints, below, hashed, uniform
from meshloom.errors import require
from meshloom.settings import ADJUSTABLE
from meshloom.tokenization.tokenizer import Tokenizer

Flags = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig:
    next_sentence: bool = True
    mask_rate: Annotated[float, ADJUSTABLE] = 0.15
    max_predictions: Annotated[int | None, ADJUSTABLE] = None
    whole_word: Annotated[bool, ADJUSTABLE] = False

    def __post_init__(self) -> None:
        require(
            0 < self.mask_rate <= 1, f"task.mask_rate is {self.mask_rate}. It must be above 0, and at most 1."
        )
        cap = self.max_predictions
        require(cap is None or cap > 0, f"task.max_predictions is {cap}. It must be 1 or more.")

    def predictions(self, tokens: Ints) -> Ints:
        """How many of an example's tokens, not counting the special ones, are predicted."""
        return np.clip(np.rint(tokens * self.mask_rate).astype(np.int64), 1, self.max_predictions)

    def predictions_per_row(self, length: int) -> int:
        return math.ceil(length * self.mask_rate)


def choose_tokens(bits: Bits, candidates: Flags, counts: Ints) -> Flags:
    """In each example, `counts` of its candidates."""
    draws = np.where(candidates, uniform(_per_token(bits, "choose", candidates.shape[1])), np.inf)
    ranks = draws.argsort(axis=1, kind="stable").argsort(axis=1, kind="stable")
    return candidates & (ranks < counts[:, None])


def choose_words(bits: Bits, candidates: Flags, counts: Ints, continues: Flags) -> Flags:
    """Whole words in a random order, passing over any that would go beyond the example's count."""
    size, length = candidates.shape
    example = np.arange(size)
    joined = continues & np.roll(candidates, 1, axis=1)
    # A word is known by its first position.
    word = np.maximum.accumulate(np.where(joined, 0, np.arange(length)), axis=1)
    pieces = np.zeros(candidates.shape, np.int64)
    np.add.at(pieces, (example[:, None], word), candidates)

    chosen = np.zeros_like(candidates)
    remaining = counts.copy()
    for first in _per_token(bits, "choose", length).argsort(axis=1, kind="stable").T:
        fits = pieces[example, first] <= remaining
        chosen[example, first] = fits
        remaining -= np.where(fits, pieces[example, first], 0)
        if not remaining.any():
            break
    return candidates & np.take_along_axis(chosen, word, axis=1)


def mask_tokens(bits: Bits, tokens: Ints, predicted: Flags, tokenizer: Tokenizer) -> Ints:
    """Of the predicted tokens, 80% become [MASK], 10% a random token, and 10% stay as they are."""
    example, position = np.nonzero(predicted)
    draw = uniform(hashed(bits[example], "hide", position))
    random = tokenizer.ordinary[below(hashed(bits[example], "replace", position), len(tokenizer.ordinary))]
    mask_id = tokenizer.special("mask")
    inputs = tokens.copy()
    inputs[predicted] = np.select([draw < 0.8, draw < 0.9], [mask_id, random], tokens[predicted])
    return inputs


def _per_token(bits: Bits, purpose: str, length: int) -> Bits:
    return hashed(bits[:, None], purpose, np.arange(length))
