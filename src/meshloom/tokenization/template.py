"""Putting a tokenizer's special tokens around one text or a pair, and cutting those to fit."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.tokenization.tokenizer import Tokenizer


class Framed(NamedTuple):
    tokens: list[int]
    types: list[int]
    starts: list[int]
    """Where each text starts among the tokens."""


class Template:
    """Learnt by watching the tokenizer frame an example, so it holds for any kind."""

    def __init__(self, tokenizer: Tokenizer, *, pair: bool) -> None:
        shown = tokenizer.backend.encode("a", "a" if pair else None)
        self._parts: list[tuple[int | None, int, int]] = []  # Which text, or else which token; and its type.
        for text, token, type_ in zip(shown.sequence_ids, shown.ids, shown.type_ids, strict=True):
            if text is None or not self._parts or self._parts[-1][0] != text:
                self._parts.append((text, token, type_))
        self.overhead = sum(text is None for text, _, _ in self._parts)

    def __call__(self, *texts: Sequence[int]) -> Framed:
        framed = Framed([], [], [])
        for text, token, type_ in self._parts:
            if text is not None:
                framed.starts.append(len(framed.tokens))
            tokens = [token] if text is None else texts[text]
            framed.tokens.extend(tokens)
            framed.types.extend([type_] * len(tokens))
        return framed

    def cut(self, texts: Sequence[list[int]], length: int) -> list[list[int]]:
        """As `transformers` does: from the end, and of a pair the longer text first."""
        room = length - self.overhead
        if len(texts) == 1:
            return [texts[0][:room]]
        shorter = int(len(texts[0]) > len(texts[1]))
        kept = min(len(texts[shorter]), room // 2)
        return [text[: kept if number == shorter else room - kept] for number, text in enumerate(texts)]
