"""Running text: recognising its format, and streaming it, so that a document may be of any size."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.encoding import detect_encoding, read_lines
from meshloom.readers.sniffing import first_bytes, is_parquet, is_tfrecord, refuse_binary, suffix
from meshloom.readers.tables import TableFile
from meshloom.readers.tfrecord import TfRecords
from meshloom.storage.files import expand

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
    encoding: str
    blank_lines: bool
    """Whether blank lines separate the documents. Otherwise each line is one."""
    verbatim: bool = False

    def __str__(self) -> str:
        return "text, blank lines between documents" if self.blank_lines else "text, one document a line"

    def passages(self) -> Iterator[Passage]:
        opens = True
        for number, line in read_lines(self.path, self.encoding):
            if trimmed := line.strip():
                text = "\n" * (not opens) + line if self.verbatim else trimmed
                yield Passage(text, self.path, number, opens)
            opens = not (trimmed and self.blank_lines)


@dataclass(frozen=True)
class WholeText:
    path: Path
    encoding: str

    def __str__(self) -> str:
        return "text, one document"

    def passages(self) -> Iterator[Passage]:
        held = ""
        first = 1
        for number, line in read_lines(self.path, self.encoding, end="\n"):
            held += line
            # No token runs from a word into the space after it.
            if len(held) > _PASSAGE and (last := re.search(r"\S(\n)\Z|\S( +\n)\Z", line[-100:])):
                cut = len(held) - len(last[1] or last[2])
                yield Passage(held[:cut], self.path, first, opens_document=first == 1)
                held = held[cut:]
                first = number + 1
        yield Passage(held, self.path, first, opens_document=first == 1)


@dataclass(frozen=True)
class TableText:
    """A document in each row of a table."""

    path: Path
    reading: ReaderConfig

    def __str__(self) -> str:
        return str(TableFile(self.path, self.reading))

    def passages(self) -> Iterator[Passage]:
        column = self.reading.text_column()
        for number, row in enumerate(TableFile(self.path, self.reading).rows(), start=1):
            yield from _document(row.text(column), self.path, number, verbatim=self.reading.verbatim)


def _document(text: str, path: Path, line: int, *, verbatim: bool) -> Iterator[Passage]:
    parts = [text] if verbatim else [part.strip() for part in text.replace("\r", "\n").split("\n")]
    # A record without text is still a document, so that it is counted as empty and not lost.
    for index, part in enumerate([part for part in parts if part] or [""]):
        yield Passage(part, path, line, opens_document=index == 0)


def has_blank_lines(path: Path, encoding: str) -> bool:
    """Whether a blank line stands between two lines of text near the start of a file."""
    seen = 0
    for passage in PlainText(path, encoding, blank_lines=True).passages():
        if seen and passage.opens_document:
            return True
        if (seen := seen + len(passage.text)) > _LOOKAHEAD:
            break
    return False


@dataclass(frozen=True)
class JsonLines:
    path: Path
    encoding: str
    field: str
    verbatim: bool = False

    def __str__(self) -> str:
        return "JSON Lines"

    def passages(self) -> Iterator[Passage]:
        for number, line in read_lines(self.path, self.encoding):
            if line := line.strip():
                text = self._text(line, place=f"{self.path}:{number}")
                if isinstance(text, list):
                    yield Passage("", self.path, number, opens_document=True, ids=text)
                else:
                    yield from _document(text, self.path, number, verbatim=self.verbatim)

    def _text(self, line: str, *, place: str) -> str | list[int]:
        advice = "JSON Lines has one whole object on each line. For plain text, use --set data.format=text."
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place}: not valid JSON ({cause}). {advice}") from None
        require(isinstance(record, dict), f"{place}: this line is not a JSON object. {advice}")
        keys = [self.field] if self.field in record else [k for k in record if _same_name(k, self.field)]
        if not keys and self.field == "text":
            keys = [key for key in ("input_ids", "ids") if key in record]
        if len(keys) != 1:
            raise InputError(
                f"{place}: no field {self.field!r}; this record has {sorted(record)[:20]}. "
                "Add the field, or set data.text_field to the one that holds the text."
            )
        text = record[keys[0]]
        if isinstance(text, list) and all(type(id_) is int for id_ in text):
            return text
        if not isinstance(text, str):
            raise InputError(
                f"{place}: field {keys[0]!r} is {json.dumps(text)[:40]}. Make it text or a list of ids."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{place}: {text[error.start]!a} is half of a surrogate pair. Repair or remove it."
            ) from None
        return text


def _same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


Source = PlainText | WholeText | JsonLines | TableText | TfRecords


def find_sources(patterns: Iterable[str], reading: ReaderConfig) -> list[Source]:
    return [recognise(path, reading) for path in expand(patterns)]


def recognise(path: Path, reading: ReaderConfig) -> Source:
    head = first_bytes(path)
    guessing = reading.format == "auto"
    if reading.format == "tfrecord" or (guessing and is_tfrecord(path, head)):
        return TfRecords(path)
    if reading.format not in ("auto", "text", "jsonl") or is_parquet(head):
        return TableText(path, reading)
    refuse_binary(path, head, reading)
    encoding = detect_encoding(path, reading.encoding)
    filled = (line.strip() for _, line in read_lines(path, encoding) if line.strip())
    first = list(itertools.islice(filled, 3))
    require(first, f"{path}: the file is empty. Remove it from the data, or write it again.")
    if guessing and _is_table(path, first, reading):
        return TableText(path, reading)
    if reading.format == "jsonl" or (guessing and _is_json_lines(path, first)):
        return JsonLines(path, encoding, reading.text_field or "text", reading.verbatim)
    if reading.documents != "auto":
        return PlainText(path, encoding, reading.documents == "blank-lines", reading.verbatim)
    if reading.verbatim:
        return WholeText(path, encoding)
    return PlainText(path, encoding, blank_lines=has_blank_lines(path, encoding))


def _is_table(path: Path, first_lines: list[str], reading: ReaderConfig) -> bool:
    if suffix(path) in ("csv", "tsv"):
        return TableFile(path, reading).format == "CSV or TSV"
    if suffix(path) in ("jsonl", "ndjson"):
        return bool(re.match(r"\[\s*\{", "".join(first_lines)))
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
