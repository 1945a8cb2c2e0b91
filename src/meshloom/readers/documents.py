"""Running text: recognising its format, and streaming it, so that a document may be of any size."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.formats.tfrecord import TfRecords, is_tfrecord
from meshloom.readers.rows import Column
from meshloom.readers.tables import TableFile, binary_format
from meshloom.readers.text import first_bytes, read_lines, refuse_binary
from meshloom.storage.files import expand, suffix

_TEXT = Column("text", "data.text_field", ("text",))
_IDS = Column("ids", "data.text_field", ("input_ids", "ids"))
_PASSAGE = 1 << 14
_LOOKAHEAD = 16 << 20  # Characters in which a blank line must appear for blank lines to separate documents.


class Passage(NamedTuple):
    """A line of a document, or of verbatim text any stretch that can be tokenised by itself."""

    text: str
    path: Path
    line: int
    opens_document: bool
    ids: Sequence[int] = ()
    """In place of text, for data that is tokenised already."""


@dataclass(frozen=True)
class PlainText:
    path: Path
    encoding: str | None
    blank_lines: bool
    """Whether blank lines separate the documents. Otherwise each line is one."""
    verbatim: bool = False

    def __str__(self) -> str:
        return "text, blank lines between documents" if self.blank_lines else "text, one document a line"

    def passages(self) -> Iterator[Passage]:
        opens_document = True
        for number, line in read_lines(self.path, self.encoding):
            text = line.strip()
            if not text:
                opens_document = True
                continue
            if self.verbatim:
                text = line if opens_document else f"\n{line}"
            yield Passage(text, self.path, number, opens_document)
            opens_document = not self.blank_lines


@dataclass(frozen=True)
class WholeText:
    path: Path
    encoding: str | None

    def __str__(self) -> str:
        return "text, one document"

    def passages(self) -> Iterator[Passage]:
        buffer = ""
        first_line = 1
        for number, line in read_lines(self.path, self.encoding, end="\n"):
            buffer += line
            if len(buffer) <= _PASSAGE:
                continue
            # No token runs from a word into the space after it.
            if line_end := re.search(r"\S( *\n)\Z", line[-100:]):
                cut = len(buffer) - len(line_end[1])
                yield Passage(buffer[:cut], self.path, first_line, opens_document=first_line == 1)
                buffer = buffer[cut:]
                first_line = number + 1
        yield Passage(buffer, self.path, first_line, opens_document=first_line == 1)


@dataclass(frozen=True)
class TableText:
    """A document in each row of a table."""

    path: Path
    config: ReaderConfig

    def __str__(self) -> str:
        return "JSON Lines" if self.config.format == "jsonl" else str(TableFile(self.path, self.config))

    def passages(self) -> Iterator[Passage]:
        column = self.config.text_column()
        for number, row in enumerate(TableFile(self.path, self.config).rows(), start=1):
            place = row.location.rpartition(":")[2]
            line = int(place) if place.isdecimal() else number
            own = row.by_itself  # Records of texts and of ids may be mixed.
            chosen = next((each for each in (_TEXT, _IDS) if not column.named and own.has(each)), column)
            row = row if chosen is column else own
            ids = row.get(chosen)
            if isinstance(ids, list) and all(type(id_) is int for id_ in ids):
                yield Passage("", self.path, line, opens_document=True, ids=ids)
            else:
                yield from _document(row.text(chosen), self.path, line, verbatim=self.config.verbatim)


def _document(text: str, path: Path, line: int, *, verbatim: bool) -> Iterator[Passage]:
    parts = [text] if verbatim else [part.strip() for part in text.replace("\r", "\n").split("\n")]
    # A record without text is still a document, so that it is counted as empty and not lost.
    parts = [part for part in parts if part] or [""]
    for index, part in enumerate(parts):
        yield Passage(part, path, line, opens_document=index == 0)


def has_blank_lines(path: Path, encoding: str | None) -> bool:
    """Whether a blank line stands between two lines of text near the start of a file."""
    seen = 0
    for passage in PlainText(path, encoding, blank_lines=True).passages():
        if seen and passage.opens_document:
            return True
        seen += len(passage.text)
        if seen > _LOOKAHEAD:
            break
    return False


Source = PlainText | WholeText | TableText | TfRecords


def find_sources(patterns: Iterable[str], config: ReaderConfig) -> list[Source]:
    return [recognise(path, config) for path in expand(patterns)]


def recognise(path: Path, config: ReaderConfig) -> Source:
    head = first_bytes(path)
    is_auto = config.format == "auto"
    if config.format == "tfrecord" or (is_auto and is_tfrecord(path, head)):
        return TfRecords(path)
    if config.format not in ("auto", "text", "jsonl") or binary_format(path, head):
        return TableText(path, config)
    encoding = config.encoding
    refuse_binary(path, head, encoding)
    non_blank = (line.strip() for _, line in read_lines(path, encoding) if line.strip())
    first_lines = list(itertools.islice(non_blank, 3))
    require(first_lines, f"{path}: the file is empty. Remove it from the data, or write it again.")
    if is_auto and _is_table(path, first_lines, config):
        return TableText(path, config)
    if config.format == "jsonl" or (is_auto and _is_json_lines(path, first_lines)):
        return TableText(path, replace(config, format="jsonl"))
    if config.documents != "auto":
        return PlainText(path, encoding, config.documents == "blank-lines", config.verbatim)
    if config.verbatim:
        return WholeText(path, encoding)
    return PlainText(path, encoding, blank_lines=has_blank_lines(path, encoding))


def _is_table(path: Path, first_lines: list[str], config: ReaderConfig) -> bool:
    if suffix(path) in ("csv", "tsv"):
        return TableFile(path, config).format == "CSV or TSV"
    return suffix(path) == "json" and not (len(first_lines) > 1 and _is_object(first_lines[0]))


def _is_json_lines(path: Path, first_lines: list[str]) -> bool:
    if suffix(path) == "txt":
        return all(map(_is_object, first_lines))
    return suffix(path) in ("jsonl", "ndjson", "json") or any(map(_is_object, first_lines))


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False
