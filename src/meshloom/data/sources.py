"""Recognising what a file holds, by its content before its name."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshloom.data.encoding import check_encoding, detect_encoding, marked_encoding, read_lines
from meshloom.data.files import expand, open_bytes
from meshloom.data.text import JsonLines, PlainText, has_blank_lines
from meshloom.data.tfrecord import TfRecords, starts_with_record
from meshloom.errors import InputError, require

Source = PlainText | JsonLines | TfRecords

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive",
    rb"%PDF-": "a PDF",
    rb"PAR1\x15": "Parquet",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh\d1AY&SY": "bzip2",
    rb"\xfd7zXZ": "xz",
    rb"(?s).{257}ustar(\0| {2}\0)": "a tar archive",
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read. With "auto", each file is judged by itself."""

    format: Literal["auto", "text", "jsonl", "tfrecord"] = "auto"
    documents: Literal["auto", "blank-lines", "lines"] = "auto"
    encoding: str | None = None
    text_field: str = "text"

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_encoding(self.encoding)


def find_sources(patterns: Iterable[str], reading: Reading) -> list[Source]:
    return [recognise(path, reading) for path in expand(patterns)]


def recognise(path: Path, reading: Reading) -> Source:
    with open_bytes(path) as file:
        head = file.read(8192)
    empty = f"{path}: the file is empty. Remove it from the data, or write it again."
    require(head, empty)
    name = path.name.lower().removesuffix(".gz")
    if reading.format == "tfrecord" or (reading.format == "auto" and _is_tfrecord(name, head)):
        return TfRecords(path)
    _refuse_binary(path, head, reading)
    encoding = detect_encoding(path, reading.encoding)
    filled = (line.strip() for _, line in read_lines(path, encoding) if line.strip())
    first = list(itertools.islice(filled, 3))
    require(first, empty)
    if reading.format == "jsonl" or (reading.format == "auto" and _is_json_lines(name, first)):
        return JsonLines(path, encoding, reading.text_field)
    if reading.documents == "auto":
        return PlainText(path, encoding, blank_lines=has_blank_lines(path, encoding))
    return PlainText(path, encoding, blank_lines=reading.documents == "blank-lines")


def _is_tfrecord(name: str, head: bytes) -> bool:
    # The name counts too, so that a file with a damaged first header is reported as such.
    return starts_with_record(head) or bool(re.search(r"\.tf_?records?(-\d+-of-\d+)?$", name))


def _is_json_lines(name: str, first_lines: list[str]) -> bool:
    def is_object(line: str) -> bool:
        try:
            return isinstance(json.loads(line, strict=False), dict)
        except (ValueError, RecursionError):
            return False

    if name.endswith(".txt"):
        return all(map(is_object, first_lines))
    return name.endswith((".jsonl", ".ndjson", ".json")) or any(map(is_object, first_lines))


def _refuse_binary(path: Path, head: bytes, reading: Reading) -> None:
    fix = "Give plain text, JSON Lines or TFRecords, with or without gzip."
    for magic, kind in _OTHER_FORMATS.items():
        require(not re.match(magic, head), f"{path}: this binary file is {kind}, not text. {fix}")
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x19]", head))
    if not (reading.encoding or marked_encoding(head)) and (b"\0" in head or controls > 2 + len(head) // 50):
        raise InputError(
            f"{path}: this is a binary file, not text. {fix} "
            "If it is UTF-16 without a byte-order mark, use --set data.encoding=utf-16-le."
        )
