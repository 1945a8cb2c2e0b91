"""Recognising what a file of running text holds, by its content before its name."""

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from meshloom.data.encoding import detect_encoding, read_lines
from meshloom.data.files import expand
from meshloom.data.reading import Reading
from meshloom.data.sniffing import first_bytes, is_parquet, is_tfrecord, refuse_binary, suffix
from meshloom.data.tables import TableFile
from meshloom.data.text import JsonLines, PlainText, TableText, WholeText, has_blank_lines
from meshloom.data.tfrecord import TfRecords
from meshloom.errors import require

Source = PlainText | WholeText | JsonLines | TableText | TfRecords


def find_sources(patterns: Iterable[str], reading: Reading) -> list[Source]:
    return [recognise(path, reading) for path in expand(patterns)]


def recognise(path: Path, reading: Reading) -> Source:
    head, guessing = first_bytes(path), reading.format == "auto"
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


def _is_table(path: Path, first_lines: list[str], reading: Reading) -> bool:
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
