"""Counting the spellings of control tokens, such as `[SEP]`, in texts that are read as ordinary text."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable

log = logging.getLogger(__name__)

_TOKENS_SHOWN = 5
_ADVICE = " To read them as tokens, as `transformers` does, add --set data.parse_control_tokens=true."


class ControlTokenCount:
    def __init__(self, tokens: Collection[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if tokens else None
        self._counts = Counter[str]()

    def add(self, texts: Iterable[str]) -> None:
        if self._pattern:
            self._counts.update(token for text in texts for token in self._pattern.findall(text))

    def report(self, *, has_setting: bool = True) -> None:
        """Gives a notice of those since the last, if there were any."""
        if not self._counts:
            return
        commonest = self._counts.most_common(_TOKENS_SHOWN)
        log.warning(
            "Spellings of control tokens were read as ordinary text: %s in all, with %s.%s",
            f"{self._counts.total():,}",
            ", ".join(f"{count:,} of {token}" for token, count in commonest),
            _ADVICE if has_setting else "",
        )
        self._counts.clear()
