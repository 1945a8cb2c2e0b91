"""Texts that are paired by their place in two files: a sentence on each line, or WMT's SGML."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.encoding import detect_encoding, read_lines
from meshloom.readers.rows import Row
from meshloom.readers.sniffing import first_bytes, refuse_binary
from meshloom.readers.tables import LINE_COST, MAX_TABLE, Table
from meshloom.storage.files import expand, open_bytes

_OPENS_SGML = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!doctype[^>]*>\s*)?<((src|ref|tst)set|mteval|doc\s|seg\s)", re.I
)
_TAG = re.compile(r"<(/?seg|doc)\b([^<>]*)>", re.I)
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});")


class Segment(NamedTuple):
    line: int
    text: str
    name: str | None = None
    """In SGML, its document and its id there."""


def read_parallel(sources: Sequence[str], targets: Sequence[str], reading: ReaderConfig) -> Table:
    """Rows of `source` and `target`, from the first file of each kind, then from the second, and so on."""
    require(sources, "There are targets, but no texts to go with them. Name those with --data.")
    ours = expand(sources)
    theirs = expand(targets)
    require(
        len(ours) == len(theirs),
        f"There are {len(ours)} files of sources and {len(theirs)} of targets. "
        "Give as many of each, in the same order.",
    )
    return Table([row for pair in zip(ours, theirs, strict=True) for row in _paired(*pair, reading)])


def read_sources(path: Path, reading: ReaderConfig) -> list[Row]:
    """An empty line is a row too, so that line n of the predictions belongs to line n here."""
    return [
        Row(f"{path}:{line}", {"source": text}, ("source",)) for line, text, _ in _segments(path, reading)
    ]


def is_sgml(path: Path, reading: ReaderConfig) -> bool:
    lines = read_lines(path, detect_encoding(path, reading.encoding))
    return _opens_sgml(line for _, line in lines)


def _opens_sgml(lines: Iterable[str]) -> bool:
    return bool(_OPENS_SGML.match("".join(line[:500] for line in itertools.islice(lines, 10))))


def _paired(source: Path, target: Path, reading: ReaderConfig) -> Iterator[Row]:
    ours = _segments(source, reading)
    theirs = _segments(target, reading)
    # Empty lines at the end shift nothing, so either file may have more of them.
    count = max(max(n for n, each in enumerate(side, start=1) if each.text) for side in (ours, theirs))
    require(
        count <= min(len(ours), len(theirs)),
        f"{source} has {len(ours):,} {_unit(ours)}, and {target} has {len(theirs):,} {_unit(theirs)}. "
        "They are paired in order, so find where one gains or loses some, and repair it.",
    )
    if ours[0].name and theirs[0].name and [each.name for each in ours] != [each.name for each in theirs]:
        named = {each.name: each for each in theirs}
        odd = next((each for each in ours if each.name not in named), ours[0] if len(named) < count else None)
        if odd:
            raise InputError(
                f"{source}:{odd.line}: {target} has no single {odd.name}. Give files of one test set."
            )
        theirs = [named[each.name] for each in ours]
    for one, other in zip(ours[:count], theirs, strict=False):
        yield Row(f"{source}:{one.line}", {"source": one.text, "target": other.text}, ("source", "target"))


def _unit(segments: Sequence[Segment]) -> str:
    return "segments" if segments[0].name else "lines"


def _segments(path: Path, reading: ReaderConfig) -> list[Segment]:
    refuse_binary(path, first_bytes(path), reading)
    with open_bytes(path) as file:
        has_line_feeds = b"\n" in file.read(1 << 20)
    lines = []
    size = 0
    # Crawled text has stray CRs inside its lines, and breaking at one would shift all the later pairs.
    for _, line in read_lines(path, detect_encoding(path, reading.encoding), lone_cr=not has_line_feeds):
        lines.append(line.replace("\r", " ").strip())
        size += len(line) + LINE_COST
        if size > MAX_TABLE:
            raise InputError(
                f"{path}: over the limit of {MAX_TABLE >> 30} GiB for a file of pairs. Use a part."
            )
    if reading.format != "text" and _opens_sgml(lines):
        segments = list(_from_sgml(path, "\n".join(lines)))
    else:
        segments = [Segment(number, line) for number, line in enumerate(lines, start=1)]
    require(
        any(each.text for each in segments), f"{path}: the file has no text. Remove it, or write it again."
    )
    return segments


def _from_sgml(path: Path, text: str) -> Iterator[Segment]:
    """By its tags alone, since WMT's files have bare ampersands, which no XML parser takes."""
    document = ""
    opened = None
    line = 1
    counted = 0
    for tag in _TAG.finditer(text):
        kind = tag[1].lower()
        if opened is None:
            line = line + text.count("\n", counted, tag.start())
            counted = tag.start()
        require(
            (kind == "/seg") == bool(opened), f"{path}:{line}: <seg> and </seg> do not match here. Repair it."
        )
        if kind == "doc":
            document = _attribute(tag, "docid")
        elif opened:
            inside = text[opened.end() : tag.start()].replace("\n", " ").strip()
            name = f"segment {_attribute(opened, 'id')} of the document {document!r}"
            yield Segment(line, _ENTITY.sub(lambda entity: html.unescape(entity[0]), inside), name)
        opened = tag if kind == "seg" else None
    require(opened is None, f"{path}:{line}: this <seg> never ends. Copy the file again.")


def _attribute(tag: re.Match[str], name: str) -> str:
    found = re.search(rf"""\b{name}\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", tag[2], re.I)
    return "".join(found.groups("")) if found else ""
