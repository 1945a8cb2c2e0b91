"""Running text, as a stream of passages, so that a document may be of any size."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshloom.data.encoding import read_lines
from meshloom.data.reading import Reading
from meshloom.data.tables import TableFile
from meshloom.errors import InputError, require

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
        held, first = "", 1
        for number, line in read_lines(self.path, self.encoding, end="\n"):
            held += line
            # No token runs from a word into the space after it.
            if len(held) > _PASSAGE and (last := re.search(r"\S(\n)\Z|\S( +\n)\Z", line[-100:])):
                cut = len(held) - len(last[1] or last[2])
                yield Passage(held[:cut], self.path, first, opens_document=first == 1)
                held, first = held[cut:], number + 1
        yield Passage(held, self.path, first, opens_document=first == 1)


@dataclass(frozen=True)
class TableText:
    """A document in each row of a table."""

    path: Path
    reading: Reading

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
