"""Which passages an example gets. The draws are part of the run format."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from meshloom.data.hashing import Bits, Ints, hashed, uniform
from meshloom.data.order import permute
from meshloom.retrieve.search import Hits

Candidates = Callable[[Ints], Hits]
"""Gives the best passages of some questions, by the questions' numbers."""


def draw(hits: Hits, bits: Bits, *, k: int, temperature: float) -> Ints:
    """`k` of each row, without replacement, each by the softmax of the scores that are left. Best first.

    That is what the `k` largest are, once Gumbel noise is added (Vieira, 2014).
    """
    if temperature == 0:
        return hits.numbers[:, :k]
    with np.errstate(divide="ignore"):
        noise = -np.log(-np.log(uniform(hashed(bits[:, None], hits.numbers))))
    chosen = np.argsort(-(hits.scores + temperature * noise), axis=1, kind="stable")[:, :k]
    return np.take_along_axis(hits.numbers, np.sort(chosen, axis=1), axis=1)


def from_hits(hits: Hits) -> Candidates:
    return lambda numbers: Hits(hits.numbers[numbers], hits.scores[numbers])


def when_needed(
    retrieve: Callable[[Sequence[str], int], Hits], questions: Sequence[str], count: int
) -> Candidates:
    """Searches for a question when it first comes up. The encoder is frozen, so once is enough."""
    hits = Hits(np.full((len(questions), count), -1), np.zeros((len(questions), count), np.float32))

    def candidates(numbers: Ints) -> Hits:
        new = np.unique(numbers[hits.numbers[numbers, -1] < 0])
        if new.size:
            found = retrieve([questions[number] for number in new], count)
            hits.scores[new] = found.scores
            hits.numbers[new] = found.numbers
        return from_hits(hits)(numbers)

    return candidates


def at_random(questions: Sequence[str], count: int, *, passages: int) -> Hits:
    """A control: passages that have nothing to do with the question, though its text decides them."""
    keys = hashed("random passages", np.array([zlib.crc32(text.encode()) for text in questions]))
    numbers = permute(np.tile(np.arange(count), len(questions)), passages, np.repeat(keys, count))
    return Hits(numbers.reshape(-1, count), np.zeros((len(questions), count), np.float32))
