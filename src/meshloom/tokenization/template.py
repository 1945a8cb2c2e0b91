"""Putting a tokenizer's special tokens around one text or a pair, and truncating those to fit."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.tokenization.tokenizer import Tokenizer


class Framed(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    starts: list[int]
    """Where each text starts among the tokens."""


class _Part(NamedTuple):
    text: int | None
    """Which of the texts goes here. With None, the special token does."""
    special_id: int
    type_id: int


class Template:
    """Learnt by watching the tokenizer frame an example, so it holds for any kind."""

    def __init__(self, tokenizer: Tokenizer, *, pair: bool) -> None:
        sample = tokenizer.backend.encode("a", "a" if pair else None)
        self._parts: list[_Part] = []
        for part in map(_Part, sample.sequence_ids, sample.ids, sample.type_ids):
            if part.text is None or not self._parts or self._parts[-1].text != part.text:
                self._parts.append(part)
        self.overhead = sum(part.text is None for part in self._parts)

    def __call__(self, *texts: Sequence[int]) -> Framed:
        framed = Framed([], [], [])
        for part in self._parts:
            if part.text is not None:
                framed.starts.append(len(framed.ids))
            ids = [part.special_id] if part.text is None else texts[part.text]
            framed.ids.extend(ids)
            framed.type_ids.extend([part.type_id] * len(ids))
        return framed

    def truncate(self, texts: Sequence[list[int]], length: int) -> list[list[int]]:
        """As `transformers` does: from the end, and of a pair the longer text first."""
        capacity = length - self.overhead
        if len(texts) == 1:
            return [texts[0][:capacity]]
        shorter = 1 if len(texts[0]) > len(texts[1]) else 0
        kept = min(len(texts[shorter]), capacity // 2)
        return [text[: kept if number == shorter else capacity - kept] for number, text in enumerate(texts)]
