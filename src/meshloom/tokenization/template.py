"""Putting a tokenizer's special tokens around one text or a pair, and truncating those to fit."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.tokenization.tokenizer import Tokenizer


class ModelInput(NamedTuple):
    """One text or a pair, with the special tokens added."""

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
    """Inferred from how the tokenizer encodes an example, so it holds for any kind."""

    def __init__(self, tokenizer: Tokenizer, *, pair: bool) -> None:
        self._cut = tokenizer.truncated
        sample = tokenizer.backend.encode("a", "a" if pair else None)
        type_ids = sample.type_ids if tokenizer.conventions.token_types else [0] * len(sample)
        self._parts: list[_Part] = []
        for part in map(_Part, sample.sequence_ids, sample.ids, type_ids):
            if part.text is None or not self._parts or self._parts[-1].text != part.text:
                self._parts.append(part)
        self.overhead = sum(part.text is None for part in self._parts)

    def __call__(self, *texts: Sequence[int]) -> ModelInput:
        inputs = ModelInput([], [], [])
        for part in self._parts:
            if part.text is not None:
                inputs.starts.append(len(inputs.ids))
            ids = [part.special_id] if part.text is None else texts[part.text]
            inputs.ids.extend(ids)
            inputs.type_ids.extend([part.type_id] * len(ids))
        return inputs

    def truncate(self, texts: Sequence[list[int]], length: int) -> list[list[int]]:
        """As `transformers` does: of a pair, the longer text first."""
        capacity = length - self.overhead
        if len(texts) == 1:
            return [self._cut(texts[0], capacity)]
        first, second = texts
        shorter = min(len(first), len(second), capacity // 2)
        if len(first) > len(second):
            return [self._cut(first, capacity - shorter), self._cut(second, shorter)]
        return [self._cut(first, shorter), self._cut(second, capacity - shorter)]
