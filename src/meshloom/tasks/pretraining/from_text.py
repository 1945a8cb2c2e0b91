"""Pretraining examples from tokenised text. This is part of the run format.

A document is cut into spans that fill an example, and a last shorter one. For the next-sentence task a span
is split in two, and half the time its second part is swapped for as many tokens of another document. An
example's length is therefore fixed, which lets steps be packed from the index alone, and says nothing about
its label.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshloom.data.hashing import Ints, below, hashed
from meshloom.data.order import Selection
from meshloom.data.store.reader import Store, stored_table
from meshloom.tasks.pretraining.batches import Masked, MaskedExamples, row_capacity
from meshloom.tasks.pretraining.masking import (
    Flags,
    PretrainingConfig,
    choose_tokens,
    choose_words,
    mask_tokens,
)
from meshloom.tokenization.tokenizer import Tokenizer

_RANDOM_TRIES = 8


class TextExamples(MaskedExamples):
    def __init__(
        self, store: Store, tokenizer: Tokenizer, config: PretrainingConfig, *, length: int, cache: Path
    ) -> None:
        self.store = store
        self.is_remote = store.is_remote
        self.tokenizer = tokenizer
        self.config = config
        self.cls, self.sep, self.mask_id = map(tokenizer.special, ("cls", "sep", "mask"))
        self.continues_word = tokenizer.continues_word if config.whole_word else None
        self.specials = 3 if config.next_sentence else 2
        self.span = length - self.specials
        self.capacity = row_capacity(length=length, predictions=config.predictions_per_row(length))
        path = cache / "indexes" / f"{store.fingerprint}-spans-{self.span}.bin"
        self._documents = stored_table(path, width=2, build=self._index)

    def __len__(self) -> int:
        return int(self._documents[-1][1])

    def __str__(self) -> str:
        store = self.store
        summary = f"{len(self):,} examples from {store.tokens:,} tokens in {store.documents:,} documents"
        if empty := store.documents - (len(self._documents) - 1):
            summary += f"; {empty:,} skipped as empty"
        return summary

    def sizes(self, selection: Selection) -> Ints:
        start, stop, _ = self._spans(selection.index)
        tokens = stop - start
        if self.config.next_sentence:
            tokens = np.maximum(tokens, 2)  # A lone token is always given a random second part.
        predictions = self.config.predictions(tokens)
        return np.stack([tokens + self.specials, predictions, np.ones_like(tokens)], axis=1)

    def read(self, selection: Selection) -> Masked:
        lengths, counts, _ = self.sizes(selection).T
        tokens = np.zeros((len(selection), self.capacity[0]), np.int64)
        first_sep = lengths - 1
        random_next = np.zeros(len(selection), bool)
        if self.config.next_sentence:
            for row, (a, b, swapped) in enumerate(self._pairs(selection)):
                first_sep[row] = len(a) + 1
                random_next[row] = swapped
                tokens[row, 1 : len(a) + 1] = a
                tokens[row, len(a) + 2 : lengths[row] - 1] = b
        else:
            for row, (start, stop, _) in enumerate(zip(*self._spans(selection.index), strict=True)):
                tokens[row, 1 : lengths[row] - 1] = self.store.read("tokens", start, stop)

        position = np.arange(self.capacity[0])
        is_sep: Flags = (position == first_sep[:, None]) | (position == lengths[:, None] - 1)
        tokens[:, 0] = self.cls
        tokens[is_sep] = self.sep
        candidates = (position > 0) & (position < lengths[:, None]) & ~is_sep
        bits = selection.bits("masks")
        if self.continues_word is None:
            predicted = choose_tokens(bits, candidates, counts)
        else:
            predicted = choose_words(bits, candidates, counts, self.continues_word[tokens])
        inputs = mask_tokens(bits, tokens, predicted, self.tokenizer)
        return Masked(inputs, tokens, predicted, position > first_sep[:, None], lengths, random_next)

    def read_ahead(self, selection: Selection) -> None:
        starts, stops, _ = self._spans(selection.index)
        self.store.read_ahead("tokens", starts, stops)
        if self.config.next_sentence:
            self.store.read_ahead("starts_line", starts, stops)
            # The first try mostly gives the random second part, which may run on past its span.
            starts, stops, _ = self._spans(selection.random_others(1)[:, 0])
            self.store.read_ahead("starts_line", starts, stops)
            self.store.read_ahead("tokens", starts, stops + self.span)

    def _pairs(self, selection: Selection) -> Iterator[tuple[Ints, Ints, bool]]:
        bits = selection.bits("pairs")
        spans = np.stack(self._spans(selection.index), axis=-1).tolist()
        random_others = np.stack(self._spans(selection.random_others(_RANDOM_TRIES)), axis=-1).tolist()
        swaps = below(hashed(bits, "swap"), 2).tolist()
        draws = below(hashed(bits, "split"), 1 << 62).tolist()
        for (start, stop, end), others, swap, draw in zip(spans, random_others, swaps, draws, strict=True):
            # Lines are taken for sentences. A span inside one long line is split anywhere.
            lines = self._line_starts(start + 1, stop)
            split = lines[draw % len(lines)] if lines else start + 1 + draw % max(stop - start - 1, 1)
            a = self.store.read("tokens", start, split)
            if swap or split == stop:
                size = max(stop - split, 1)
                has_other_documents = len(self._documents) > 2
                if has_other_documents:
                    others = [span for span in others if span[2] != end]
                else:  # Any other span has to do.
                    others = [span for span in others if span[0] != start]
                other_start = self._random_start(others, size, at_line=bool(lines), draw=draw >> 20)
                yield a, self.store.read("tokens", other_start, other_start + size), True
            else:
                yield a, self.store.read("tokens", split, stop), False

    def _random_start(self, spans: list[list[int]], size: int, *, at_line: bool, draw: int) -> int:
        """Where to take `size` tokens from. They start as the true ones do, or that would give them away."""
        for start, stop, end in spans:
            stop = min(stop, end - size + 1)
            starts = self._line_starts(start, stop) if at_line else range(start, stop)
            if starts:
                return starts[draw % len(starts)]
        return min(spans[0][0] if spans else 0, self.store.tokens - size)

    def _line_starts(self, start: int, stop: int) -> list[int]:
        if start >= stop:
            return []
        return (start + np.flatnonzero(self.store.read("starts_line", start, stop))).tolist()

    def _spans(self, index: Ints) -> tuple[Ints, Ints, Ints]:
        """Where each span starts and stops in the store, and where its document ends."""
        document = self._documents.searchsorted(index, column=1, side="right") - 1
        first = self._documents[document]
        start = first[..., 0] + (index - first[..., 1]) * self.span
        end = self._documents[document + 1][..., 0]
        return start, np.minimum(start + self.span, end), end

    def _index(self) -> Iterator[Ints]:
        """For each document that has tokens, and once more for the end: its first token and first span."""
        total = 0
        for starts, stops in self.store.document_bounds():
            spans = -(-(stops - starts) // self.span)
            yield np.stack([starts, total + spans.cumsum() - spans], axis=1)[spans > 0]
            total += int(spans.sum())
        yield np.array([self.store.tokens, total])
