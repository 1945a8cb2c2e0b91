"""Counting what a tokenizer does not keep: spellings of control tokens, and characters that it lacks."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

log = logging.getLogger(__name__)

_SHOWN = 5
_ADVICE = " To read them as tokens, as `transformers` does, add --set data.parse_control_tokens=true."


class TextCounts:
    def __init__(
        self,
        control_tokens: Collection[str],
        *,
        unknown_id: int | None,
        unknown_parts: Callable[[str], Sequence[str]],
    ) -> None:
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if control_tokens else None
        self._unknown_id = unknown_id
        self._unknown_parts = unknown_parts
        self._is_unknown = functools.cache(unknown_parts)
        self._control_tokens = Counter[str]()
        self._characters = Counter[str]()
        self._texts_with_unknown = 0

    def add(self, texts: Iterable[str], encoded: Iterable[Sequence[int]]) -> None:
        for text, ids in zip(texts, encoded, strict=True):
            if self._pattern and (found := self._pattern.findall(text)):
                self._control_tokens.update(found)
            if self._unknown_id in ids:
                # WordPiece gives up a whole word for one character.
                parts = self._unknown_parts(text)
                unknown = [x for part in parts for x in list(filter(self._is_unknown, part)) or [part[:20]]]
                self._characters.update(unknown)
                self._texts_with_unknown += bool(unknown)

    def report(self, *, has_setting: bool = True) -> None:
        """Gives notices of those since the last, if there were any."""
        if self._control_tokens:
            log.warning(
                "Spellings of control tokens were read as ordinary text: %s.%s",
                _listed(self._control_tokens, str),
                _ADVICE if has_setting else "",
            )
        if self._characters:
            log.warning(
                "The tokenizer does not know some characters, so the model can neither read nor write them. "
                "Texts with any: %s. Characters: %s.",
                f"{self._texts_with_unknown:,}",
                _listed(self._characters, repr),
            )
        self.clear()

    def clear(self) -> None:
        self._control_tokens.clear()
        self._characters.clear()
        self._texts_with_unknown = 0


def _listed(counts: Counter[str], spell: Callable[[str], str]) -> str:
    commonest = ", ".join(f"{count:,} of {spell(each)}" for each, count in counts.most_common(_SHOWN))
    return f"{counts.total():,} in all, with {commonest}"
