"""Texts that are paired by their position in two files: a sentence on each line, or WMT's SGML."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Row
from meshloom.readers.text import first_bytes, read_lines, refuse_binary, take
from meshloom.storage.files import expand, open_bytes

MAX_SGML = 1 << 30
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


def read_parallel(sources: Sequence[str], targets: Sequence[str], config: ReaderConfig) -> Iterator[Row]:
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
    return (row for source, target in pairs for row in _paired(source, target, config))


def read_sources(path: Path, config: ReaderConfig) -> Iterator[Row]:
    """An empty line is a row too, so that line n of the predictions belongs to line n here."""
    return (Row(f"{path}:{line}", {"source": text}, ("source",)) for line, text, _ in _segments(path, config))


def is_sgml(path: Path, config: ReaderConfig) -> bool:
    first_lines = itertools.islice(read_lines(path, config.encoding), 10)
    return bool(_OPENS_SGML.match("".join(line[:500] for _, line in first_lines)))


def _paired(source: Path, target: Path, config: ReaderConfig) -> Iterator[Row]:
    sources = _Extent.of(_segments(source, config))
    targets = _Extent.of(_segments(target, config))
    # Empty lines at the end shift nothing, so either file may have more of them.
    count = max(sources.last_with_text, targets.last_with_text)
    require(
        count <= min(sources.count, targets.count),
        f"{source} has {sources}, and {target} has {targets}. "
        "They are paired in order, so find where one gains or loses some, and repair it.",
    )
    others = _segments(target, config)
    if sources.has_names and targets.has_names:
        others = _in_order_of(list(_segments(source, config)), list(others), count, files=(source, target))
    for one, other in zip(itertools.islice(_segments(source, config), count), others, strict=False):
        yield Row(f"{source}:{one.line}", {"source": one.text, "target": other.text}, ("source", "target"))


@dataclass(frozen=True)
class _Extent:
    count: int
    last_with_text: int
    has_names: bool

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> "_Extent":
        last_with_text = 0
        for count, segment in enumerate(segments, start=1):
            last_with_text = count if segment.text else last_with_text
        return cls(count, last_with_text, bool(segment.name))

    def __str__(self) -> str:
        return f"{self.count:,} {'segments' if self.has_names else 'lines'}"


def _in_order_of(
    sources: Sequence[Segment], targets: Sequence[Segment], count: int, *, files: tuple[Path, Path]
) -> Iterator[Segment]:
    if [each.name for each in sources] == [each.name for each in targets]:
        return iter(targets)
    by_name = {each.name: each for each in targets}
    unmatched = [each for each in sources if each.name not in by_name]
    if unmatched or len(by_name) < count:
        line, _, name = (unmatched or sources)[0]
        raise InputError(f"{files[0]}:{line}: {files[1]} has no single {name}. Give files of one test set.")
    return (by_name[each.name] for each in sources)


def _segments(path: Path, config: ReaderConfig) -> Iterator[Segment]:
    refuse_binary(path, first_bytes(path), config.encoding)
    with open_bytes(path) as file:
        has_line_feeds = b"\n" in file.read(1 << 20)
    # Crawled text has stray CRs inside its lines, and breaking at one would shift all the later pairs.
    numbered = read_lines(path, config.encoding, lone_cr=not has_line_feeds)
    lines = (line.replace("\r", " ").strip() for _, line in numbered)
    segments: Iterator[Segment] = itertools.starmap(Segment, enumerate(lines, start=1))
    if config.format != "text" and is_sgml(path, config):
        text = "\n".join(take(lines, MAX_SGML))
        require(
            len(text) < MAX_SGML - 1,
            f"{path}: over the limit of {MAX_SGML:,} characters for SGML. Use a part.",
        )
        segments = _from_sgml(path, text)
    has_text = False
    for segment in segments:
        has_text = has_text or bool(segment.text)
        yield segment
    require(has_text, f"{path}: the file has no text. Remove it, or write it again.")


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
