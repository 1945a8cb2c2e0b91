"""The settings for how files are read."""

from dataclasses import dataclass
from typing import Annotated, Literal

from meshloom.errors import InputError, require
from meshloom.readers.rows import Column, plain
from meshloom.settings import EXPORTED, FREE

_TEXTS = ("text", "sentence", "review", "content", "comment", "body", "tweet", "message", "document", "input")
_TABS = ("tab", "\\t")


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    """With "auto" or None, each file is judged by itself."""

    format: Annotated[
        Literal["auto", "text", "jsonl", "tfrecord", "csv", "tsv", "json", "parquet", "conll"], FREE
    ] = "auto"
    documents: Annotated[Literal["auto", "blank-lines", "lines"], FREE, EXPORTED] = "auto"
    encoding: Annotated[str | None, FREE] = None
    verbatim: Annotated[bool, EXPORTED] = False
    """Whether running text keeps its line breaks and spaces, as a language model needs."""
    separator: Annotated[str | None, FREE] = None
    header: Annotated[bool | None, FREE] = None
    quotes: Annotated[bool | None, FREE] = None
    text_field: Annotated[str | None, FREE, EXPORTED] = None
    pair_field: Annotated[str | None, FREE, EXPORTED] = None
    label_field: Annotated[str | None, FREE, EXPORTED] = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.separator is not None and self.separator not in _TABS:
            require(
                len(self.separator) == 1 and self.separator not in '"\r\n',
                f"data.separator is {self.separator!r}. It must be one character, or the word tab.",
            )

    @property
    def separator_character(self) -> str | None:
        if self.separator is None:
            return "\t" if self.format == "tsv" else None
        return "\t" if self.separator in _TABS else self.separator

    def text_column(self, role: str = "text", usual: tuple[str, ...] = _TEXTS) -> Column:
        return Column(role, "data.text_field", usual, self.text_field)

    def names_a_text(self, name: str) -> bool:
        return plain(name) in map(plain, (*_TEXTS, "prompt", "question", self.text_field or "text"))

    def pair_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.pair_field", usual, self.pair_field)

    def label_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.label_field", usual, self.label_field)


def _check_encoding(name: str) -> None:
    try:
        "".encode(name)  # Unlike codecs.lookup, this also refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise InputError(f"data.encoding is {name!r}, which Python does not know. Try latin-1.") from None
