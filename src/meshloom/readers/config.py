"""The settings for how files are read."""

from dataclasses import dataclass
from typing import Literal

from meshloom.errors import require
from meshloom.readers.encoding import check_encoding
from meshloom.readers.rows import Column, plain

_TEXTS = ("text", "sentence", "review", "content", "comment", "body", "tweet", "message", "document", "input")
_TABS = ("tab", "\\t")


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    """With "auto" or None, each file is judged by itself."""

    format: Literal["auto", "text", "jsonl", "tfrecord", "csv", "tsv", "json", "parquet", "conll"] = "auto"
    documents: Literal["auto", "blank-lines", "lines"] = "auto"
    encoding: str | None = None
    verbatim: bool = False
    """Whether running text keeps its line breaks and spaces, as a language model needs."""
    separator: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    text_field: str | None = None
    pair_field: str | None = None
    label_field: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_encoding(self.encoding)
        require(
            self.separator in (None, *_TABS)
            or (len(self.separator or "") == 1 and self.separator not in '"\r\n'),
            f"data.separator is {self.separator!r}. It must be one character, or the word tab.",
        )

    @property
    def separator_character(self) -> str | None:
        by_format = "\t" if self.format == "tsv" else None
        return "\t" if self.separator in _TABS else self.separator or by_format

    def text_column(self, role: str = "text", usual: tuple[str, ...] = _TEXTS) -> Column:
        return Column(role, "data.text_field", usual, self.text_field)

    def names_a_text(self, name: str) -> bool:
        return plain(name) in map(plain, (*_TEXTS, "prompt", "question", self.text_field or "text"))

    def pair_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.pair_field", usual, self.pair_field)

    def label_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.label_field", usual, self.label_field)
