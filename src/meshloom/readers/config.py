"""The settings for how files are read."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import InputError, require
from meshloom.readers.rows import Column, Row, plain
from meshloom.settings import DECIDED_ONCE, EXPORTED, FREE

_TEXTS = ("text", "sentence", "review", "content", "comment", "body", "tweet", "message", "document", "input")
_OTHER_NAMES = (
    "label",
    "labels",
    "prompt",
    "question",
    "context",
    "source",
    "target",
    "tokens",
    "id",
    "query",
    "premise",
    "sentence1",
    "question1",
    "messages",
    "conversations",
    "instruction",
    "chosen",
    "rejected",
    "anchor",
    "query-id",
    "corpus-id",
)
_IDS = ("id", "idx", "uid", "guid", "uuid", "qid", "row_id", "record_id", "example_id", "question_id")
_TABS = ("tab", "\\t")


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    """With "auto" or None, each file is judged by itself."""

    format: Annotated[
        Literal[
            "auto", "text", "jsonl", "tfrecord", "csv", "tsv", "json", "parquet", "arrow", "xlsx", "conll"
        ],
        FREE,
    ] = "auto"
    documents: Annotated[Literal["auto", "blank-lines", "lines"], FREE, EXPORTED] = "auto"
    encoding: Annotated[str | None, FREE] = None
    verbatim: Annotated[bool, EXPORTED] = False
    """Whether running text keeps its line breaks and spaces, as a language model needs."""
    separator: Annotated[str | None, FREE] = None
    header: Annotated[bool | None, FREE] = None
    quotes: Annotated[bool | None, FREE] = None
    sheet: Annotated[str | None, FREE] = None
    legacy_tables: Annotated[Literal["auto"] | bool, FREE, DECIDED_ONCE] = "auto"
    """Whether tables are read as before run format 4. Only a run from then has it on."""
    id_field: Annotated[str | None, FREE] = None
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

    @property
    def is_legacy(self) -> bool:
        return self.legacy_tables is True

    def text_column(self, role: str = "text", usual: tuple[str, ...] = _TEXTS) -> Column:
        return Column(role, "data.text_field", usual, self.text_field)

    def names_a_text(self, name: str) -> bool:
        return plain(name) in map(plain, (*_TEXTS, "prompt", "question", self.text_field or "text"))

    def names_a_column(self, name: str) -> bool:
        """Whether it is a usual name or a chosen one, and so shows a header. A number shows none."""
        chosen = (self.text_field, self.pair_field, self.label_field)
        names = [*_TEXTS, *_OTHER_NAMES, *(each for each in chosen if each and not each.isdecimal())]
        return plain(name) in map(plain, names)

    def id_of(self, row: Row) -> Any:
        """None if the record has none."""
        column = Column("id", "data.id_field", _IDS, self.id_field)
        if self.id_field:
            return row.get(column)
        return next((row.fields[name] for name in row.by_itself.matching(column)), None)

    def pair_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.pair_field", usual, self.pair_field)

    def label_column(self, role: str, usual: tuple[str, ...]) -> Column:
        return Column(role, "data.label_field", usual, self.label_field)


def _check_encoding(name: str) -> None:
    try:
        "".encode(name)  # Unlike codecs.lookup, this also refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise InputError(f"data.encoding is {name!r}, which Python does not know. Try latin-1.") from None
