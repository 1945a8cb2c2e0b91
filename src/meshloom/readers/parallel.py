"""Texts that are paired by their position in two files: a sentence on each line, or WMT's SGML."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Row
from meshloom.readers.tables import LINE_COST, MAX_TABLE, Table
from meshloom.readers.text import first_bytes, read_lines, refuse_binary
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


def read_parallel(sources: Sequence[str], targets: Sequence[str], config: ReaderConfig) -> Table:
    """Rows of `source` and `target`, from the first file of each kind, then from the second, and so on."""
    require(sources, "There are targets, but no texts to go with them. Name those with --data.")
    source_files = expand(sources)
    target_files = expand(targets)
    require(
        len(source_files) == len(target_files),
        f"There are {len(source_files)} files of sources and {len(target_files)} of targets. "
        "Give as many of each, in the same order.",
    )
    pairs = zip(source_files, target_files, strict=True)
    return Table([row for source, target in pairs for row in _paired(source, target, config)])


def read_sources(path: Path, config: ReaderConfig) -> list[Row]:
    """An empty line is a row too, so that line n of the predictions belongs to line n here."""
    return [Row(f"{path}:{line}", {"source": text}, ("source",)) for line, text, _ in _segments(path, config)]


def is_sgml(path: Path, config: ReaderConfig) -> bool:
    lines = read_lines(path, config.encoding)
    return _opens_sgml(line for _, line in lines)


def _opens_sgml(lines: Iterable[str]) -> bool:
    return bool(_OPENS_SGML.match("".join(line[:500] for line in itertools.islice(lines, 10))))


def _paired(source: Path, target: Path, config: ReaderConfig) -> Iterator[Row]:
    sources = _segments(source, config)
    targets = _segments(target, config)
    # Empty lines at the end shift nothing, so either file may have more of them.
    count = max(_last_with_text(sources), _last_with_text(targets))
    require(
        count <= min(len(sources), len(targets)),
        f"{source} has {len(sources):,} {_unit(sources)}, "
        f"and {target} has {len(targets):,} {_unit(targets)}. "
        "They are paired in order, so find where one gains or loses some, and repair it.",
    )
    have_names = sources[0].name and targets[0].name
    if have_names and [each.name for each in sources] != [each.name for each in targets]:
        by_name = {each.name: each for each in targets}
        unmatched = [each for each in sources if each.name not in by_name]
        if unmatched or len(by_name) < count:
            line, _, name = (unmatched or sources)[0]
            raise InputError(f"{source}:{line}: {target} has no single {name}. Give files of one test set.")
        targets = [by_name[each.name] for each in sources]
    for one, other in zip(sources[:count], targets, strict=False):
        yield Row(f"{source}:{one.line}", {"source": one.text, "target": other.text}, ("source", "target"))


def _last_with_text(segments: Sequence[Segment]) -> int:
    return max(number for number, segment in enumerate(segments, start=1) if segment.text)


def _unit(segments: Sequence[Segment]) -> str:
    return "segments" if segments[0].name else "lines"


def _segments(path: Path, config: ReaderConfig) -> list[Segment]:
    refuse_binary(path, first_bytes(path), config.encoding)
    with open_bytes(path) as file:
        has_line_feeds = b"\n" in file.read(1 << 20)
    lines = []
    size = 0
    # Crawled text has stray CRs inside its lines, and breaking at one would shift all the later pairs.
    for _, line in read_lines(path, config.encoding, lone_cr=not has_line_feeds):
        lines.append(line.replace("\r", " ").strip())
        size += len(line) + LINE_COST
        if size > MAX_TABLE:
            raise InputError(
                f"{path}: over the limit of {MAX_TABLE >> 30} GiB for a file of pairs. Use a part."
            )
    if config.format != "text" and _opens_sgml(lines):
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
    open_tag = None
    line = 1
    previous_start = 0
    for tag in _TAG.finditer(text):
        kind = tag[1].lower()
        if open_tag is None:
            line += text.count("\n", previous_start, tag.start())
            previous_start = tag.start()
        require(
            (kind == "/seg") == bool(open_tag),
            f"{path}:{line}: <seg> and </seg> do not match here. Repair it.",
        )
        if kind == "doc":
            document = _attribute(tag, "docid")
        elif open_tag:
            inside = text[open_tag.end() : tag.start()].replace("\n", " ").strip()
            name = f"segment {_attribute(open_tag, 'id')} of the document {document!r}"
            yield Segment(line, _ENTITY.sub(lambda entity: html.unescape(entity[0]), inside), name)
        open_tag = tag if kind == "seg" else None
    require(open_tag is None, f"{path}:{line}: this <seg> never ends. Copy the file again.")


def _attribute(tag: re.Match[str], name: str) -> str:
    found = re.search(rf"""\b{name}\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", tag[2], re.I)
    return "".join(found.groups("")) if found else ""
