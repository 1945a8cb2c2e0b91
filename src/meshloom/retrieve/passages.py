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
    """The first and the last that it has of that page."""

    @property
    def titled(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


def read_passages(
    paths: Sequence[Path], reading: ReaderConfig, *, words: int
) -> Iterator[tuple[str, Passage]]:
    """Each with its place in the files. Pages and plain text are cut into chunks of up to `words` words."""
    root = os.path.commonpath([str(path.absolute().parent) for path in paths])
    numbers = itertools.count(1)
    for path in paths:
        file = TableFile(path, reading)
        if file.format in ("text, one record a line", "CoNLL"):
            name = os.path.relpath(str(path.absolute()), root)
            for number, (text, (line, _)) in enumerate(chunks(enumerate(file.lines(), 1), words), 1):
                yield f"{path}:{line}", Passage(f"{name}:{number}", text)
            continue
        for row, number in zip(file.stream(), numbers, strict=False):
            is_page = "wikipedia_id" in row.fields and isinstance(row.fields.get("text"), list)
            for passage in _of_page(row, words) if is_page else [_of_row(row, reading, number)]:
                yield row.place, passage


def chunks(paragraphs: Iterable[tuple[int, str]], words: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Numbered paragraphs, joined while they fit. A longer one is cut into equal parts."""
    held: list[str] = []
    first = last = 0
    for number, paragraph in paragraphs:
        split = paragraph.split()
        size = math.ceil(len(split) / math.ceil(len(split) / words)) if split else 1
        for start in range(0, len(split), size):
            part = split[start : start + size]
            if len(held) + len(part) > words:
                yield " ".join(held), (first, last)
                held = []
            first = first if held else number
            last = number
            held += part
    if held:
        yield " ".join(held), (first, last)


def _of_row(row: Row, reading: ReaderConfig, number: int) -> Passage:
    """Without a column of ids, a passage's id is its number. Two columns with no header are id and text."""
    bare = row.columns == ("1", "2")
    row = row.by_itself
    text = reading.text_column("passage", ("2",) if bare else _TEXTS)
    id_ = reading.label_column("passage's id", ("1",) if bare else _IDS)
    title = reading.pair_column("title", ("title", "wikipedia_title"))
    page = _optional(row, Column("page", "", ("wikipedia_id",)))
    name = row.as_id(row.get(id_), id_.role) if id_.named or row.has(id_) else str(number)
    if not name:
        raise row.error("this passage's id is empty. Give it one.")
    return Passage(name, "" if row.get(text) is None else row.text(text), _optional(row, title), page or None)


def _optional(row: Row, column: Column) -> str:
    return "" if row.fields.get(row.find(column) or "") is None else row.text(column).strip()


def _of_page(row: Row, words: int) -> Iterator[Passage]:
    """A page's first paragraph is its title, and others are only the headings of its sections."""
    page, title = (row.as_text(row.fields.get(key, ""), key) for key in ("wikipedia_id", "wikipedia_title"))
    texts = [row.as_text(text, "paragraph") for text in row.fields["text"]]
    paragraphs = [
        (number, text.removeprefix("BULLET::::"))
        for number, text in enumerate(texts)
        if not text.startswith("Section::::") and (number or text.strip() != title)
    ]
    for number, (text, span) in enumerate(chunks(paragraphs, words) if paragraphs else [("", (0, 0))], 1):
        yield Passage(f"{page}_{number}", text, title, page, span)
