"""Reading a collection of passages as a stream: tables, KILT's knowledge source, or text cut into chunks."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import TableFile

_IDS = ("id", "doc_id", "passage_id", "pid")
_TEXTS = ("text", "contents", "passage", "content", "body", "paragraph")


@dataclass(frozen=True)
class Passage:
    id: str
    text: str
    title: str = ""
    page: str | None = None
    """KILT's `wikipedia_id`."""
    paragraphs: Sequence[int] = ()
    """The numbers of its first and last paragraphs on that page."""

    @property
    def full_text(self) -> str:
        """As an encoder reads it, and as BEIR joins the two."""
        return f"{self.title} {self.text}".strip()

    @property
    def titled(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


def read_passages(
    paths: Sequence[Path], reader_config: ReaderConfig, *, words: int
) -> Iterator[tuple[str, Passage]]:
    """Each with its file and line. Pages and plain text are cut into chunks of up to `words` words."""
    root = os.path.commonpath([str(path.absolute().parent) for path in paths])
    numbers = itertools.count(1)
    for path in paths:
        file = TableFile(path, reader_config)
        if file.format in ("text, one record a line", "CoNLL"):
            name = os.path.relpath(str(path.absolute()), root)
            lines = enumerate(file.lines(), 1)
            for number, (text, (line, _)) in enumerate(chunks(lines, words), 1):
                yield f"{path}:{line}", Passage(f"{name}:{number}", text)
            continue
        for row, number in zip(file.rows(), numbers, strict=False):
            is_page = "wikipedia_id" in row.fields and isinstance(row.fields.get("text"), list)
            passages = _page_passages(row, words) if is_page else [_row_passage(row, reader_config, number)]
            for passage in passages:
                yield row.location, passage


def chunks(paragraphs: Iterable[tuple[int, str]], words: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Numbered paragraphs, joined while they fit. A longer one is cut into equal parts."""
    chunk: list[str] = []
    first = 0
    last = 0
    for number, paragraph in paragraphs:
        split = paragraph.split()
        size = math.ceil(len(split) / math.ceil(len(split) / words)) if split else 1
        for start in range(0, len(split), size):
            part = split[start : start + size]
            if len(chunk) + len(part) > words:
                yield " ".join(chunk), (first, last)
                chunk = []
            if not chunk:
                first = number
            last = number
            chunk += part
    if chunk:
        yield " ".join(chunk), (first, last)


def _row_passage(row: Row, reader_config: ReaderConfig, number: int) -> Passage:
    """Without a column of ids, a passage's id is its number. Two columns with no header are id and text."""
    is_headerless = row.columns == ("1", "2")
    row = row.by_itself
    text = reader_config.text_column("passage", ("2",) if is_headerless else _TEXTS)
    id_ = reader_config.label_column("passage's id", ("1",) if is_headerless else _IDS)
    title = reader_config.pair_column("title", ("title", "wikipedia_title"))
    page = _optional(row, Column("page", "", ("wikipedia_id",)))
    name = row.as_id(row.get(id_), id_.role) if id_.named or row.has(id_) else str(number)
    if not name:
        raise row.error("this passage's id is empty. Give it one.")
    content = "" if row.get(text) is None else row.text(text)
    return Passage(name, content, _optional(row, title), page or None)


def _optional(row: Row, column: Column) -> str:
    return "" if row.fields.get(row.find(column) or "") is None else row.text(column).strip()


def _page_passages(row: Row, words: int) -> Iterator[Passage]:
    """A page's first paragraph is its title, and others are only the headings of its sections."""
    page = row.as_text(row.fields.get("wikipedia_id", ""), "wikipedia_id")
    title = row.as_text(row.fields.get("wikipedia_title", ""), "wikipedia_title")
    texts = [row.as_text(text, "paragraph") for text in row.fields["text"]]
    paragraphs = [
        (number, text.removeprefix("BULLET::::"))
        for number, text in enumerate(texts)
        if not text.startswith("Section::::") and (number or text.strip() != title)
    ]
    # A page without text gives one empty passage, which is counted as skipped.
    parts = chunks(paragraphs, words) if paragraphs else [("", (0, 0))]
    for number, (text, span) in enumerate(parts, 1):
        yield Passage(f"{page}_{number}", text, title, page, span)
