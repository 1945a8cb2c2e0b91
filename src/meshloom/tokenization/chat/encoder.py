"""From a rendered conversation to ids, in which only the template's own text gives control tokens."""

import bisect
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from meshloom.errors import InputError
from meshloom.tokenization.chat.sandbox import Span
from meshloom.tokenization.special_tokens import special_tokens_of
from meshloom.tokenization.tokenizer import Tokenizer

_NONCHARACTER = "\ufdd0"
_PRIVATE_USE = 0xF0000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]

    def overlapping(self, span: Span) -> range:
        start = bisect.bisect_right(self.offsets, span.start, key=lambda offset: offset[1])
        stop = bisect.bisect_left(self.offsets, span.stop, key=lambda offset: offset[0])
        return range(start, max(start, stop) if span.stop > span.start else start)


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._parser = tokenizer.parsing_control_tokens(True)
        special = special_tokens_of(tokenizer.backend)
        self.control = {id_: token for token, id_ in special.items() if token not in tokenizer.stated.markers}
        spellings = self.control.values()
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._beginnings = {token[:length] for token in spellings for length in range(1, len(token))}
        self._longest = max(map(len, spellings), default=0)

    def parse(self, text: str) -> Tokens:
        """As `transformers` does, with every spelling read as its token."""
        if not text.isascii() and (surrogate := _SURROGATE.search(text)):
            raise InputError(f"{surrogate[0]!a} is half of a surrogate pair. Repair or remove it.")
        return Tokens(*self._parser.encode_with_offsets(text))

    def disguised(self, value: Any) -> Any:
        """Messages or tools, with one character changed in each spelling of a control token."""
        if isinstance(value, str):
            return self._disguised_text(value)
        if isinstance(value, dict):
            return {self.disguised(key): self.disguised(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.disguised, value))
        return tuple(map(self.disguised, value)) if isinstance(value, tuple) else value

    def _disguised_text(self, text: str) -> str:
        text = self._spelling.sub(lambda match: _disguise(match[0]), text)
        # Whatever the template writes next could complete a spelling that the text only begins.
        stop = len(text.rstrip())
        for start in range(max(stop - self._longest, 0), stop):
            if text[start:stop] in self._beginnings:
                text = text[:start] + _disguise(text[start:])
        return text

    def encode(self, text: str, disguised: str) -> Tokens:
        """A control token is the template's if the rendering of the `disguised` messages spells it too."""
        tokens = self.parse(text)
        unknown = self._tokenizer.find("unk")
        found = [(id_, at) for id_, at in zip(*tokens, strict=True) if id_ in self.control or id_ == unknown]
        starts = [disguised.find(self._tokenizer.spell(id_), *at) for id_, at in found]
        if -1 not in starts:
            return tokens
        written = [(start, id_) for start, (id_, _) in zip(starts, found, strict=True) if start != -1]
        return self._encode_only(text, [(start, id_) for start, id_ in written if id_ in self.control])

    def _encode_only(self, text: str, written: Sequence[tuple[int, int]]) -> Tokens:
        """With aliases for the control tokens that are `written`, each a start and an id.

        Encoding the pieces between them one by one would put SentencePiece's spaces in other places.
        """
        characters = list(text)
        for start, id_ in written:
            alias = self._aliases[id_]
            characters[start : start + len(alias)] = alias
        ids, offsets = self._alias_tokenizer.encode_with_offsets("".join(characters))
        originals = self._originals
        if [originals[id_] for id_ in ids if id_ in originals] != [id_ for _, id_ in written]:
            raise InputError(
                "a message's text cannot be told from the template's control tokens. Remove their "
                f"spellings, and any {_NONCHARACTER!a}, from the messages."
            )
        return Tokens([originals.get(id_, id_) for id_ in ids], offsets)

    @functools.cached_property
    def _aliases(self) -> dict[int, str]:
        """Each is as long as its token, so that offsets stay true, and is no text that anyone writes."""
        return {
            id_: chr(_PRIVATE_USE + number).ljust(len(token), _NONCHARACTER)
            for number, (id_, token) in enumerate(self.control.items())
        }

    @functools.cached_property
    def _originals(self) -> dict[int, int]:
        return {self._alias_tokenizer.ids[alias]: id_ for id_, alias in self._aliases.items()}

    @functools.cached_property
    def _alias_tokenizer(self) -> Tokenizer:
        source = self._tokenizer
        backend = tokenizers.Tokenizer.from_str(source.backend.to_str())
        added = backend.get_added_tokens_decoder()
        backend.add_tokens([_added_like(added[id_], alias) for id_, alias in self._aliases.items()])
        tokenizer = Tokenizer(backend, name=source.name, stated=source.stated, conventions=source.conventions)
        tokenizer.text_counts = source.text_counts
        return tokenizer


def _disguise(text: str) -> str:
    """The stand-in is ASCII, so that it is as long in JSON as what it replaces."""
    return ("x" if text[0] != "x" else "y") + text[1:]


def _added_like(token: tokenizers.AddedToken, content: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )
