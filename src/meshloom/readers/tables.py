"""Files of records with named fields: recognising them, and streaming their rows."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshloom.errors import require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.formats.conll import looks_like_conll, read_conll
from meshloom.readers.formats.delimited import SEPARATORS, read_cells
from meshloom.readers.formats.headers import SAMPLE, records_of
from meshloom.readers.formats.json_rows import read_json
from meshloom.readers.formats.tfrecord import TfRecords, is_tfrecord
from meshloom.readers.formats.workbooks import read_sheet
from meshloom.readers.rows import Row
from meshloom.readers.text import MAX_LINE, first_bytes, read_lines, refuse_binary, take
from meshloom.storage.files import suffix

log = logging.getLogger(__name__)

IN_MEMORY = re.compile(r"in-memory-[0-9a-f]{24}\.\w+")
"""The name of a file that holds data which was given in Python."""

Format = Literal[
    "CSV or TSV", "JSON", "Parquet", "Arrow", "Excel", "CoNLL", "TFRecord", "text, one record a line"
]
_BY_SETTING: dict[str, Format] = {
    "csv": "CSV or TSV",
    "tsv": "CSV or TSV",
    "json": "JSON",
    "jsonl": "JSON",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "xlsx": "Excel",
    "conll": "CoNLL",
    "tfrecord": "TFRecord",
    "text": "text, one record a line",
}


def binary_format(path: Path, head: bytes) -> Format | None:
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "Arrow"
    if head.startswith(b"PK\x03\x04") and (suffix(path) in ("xlsx", "xlsm") or b"xl/" in head):
        return "Excel"
    return None


@dataclass(frozen=True)
class TableFile:
    path: Path
    config: ReaderConfig

    def __str__(self) -> str:
        return self.format

    @functools.cached_property
    def format(self) -> Format:
        """By the content before the name."""
        head = first_bytes(self.path)
        if self.config.format != "auto":
            return _BY_SETTING[self.config.format]
        if is_tfrecord(self.path, head):
            return "TFRecord"
        if binary := binary_format(self.path, head):
            return binary
        refuse_binary(self.path, head, self.config.encoding)
        lines = [line for line in self._head if line.strip()]
        extension = suffix(self.path)
        starts_with_object = re.match(r'\s*(\[\s*)?\{\s*"', "".join(lines[:3])[:200])
        if extension in ("json", "jsonl", "ndjson") or starts_with_object:
            return "JSON"
        if extension in ("conll", "conllu") or (extension != "csv" and looks_like_conll(lines)):
            return "CoNLL"
        is_tabbed = len(lines) > 1 and sum("\t" in line.strip() for line in lines) > 0.9 * len(lines)
        # Only where there is no extension to go by, as on standard input.
        names = re.split(f"[{SEPARATORS}]", lines[0][:1000]) if lines and "." not in self.path.name else []
        has_header = any(map(self.config.names_a_column, names)) and all(
            re.fullmatch(r'"?\w*"?', x) for x in names
        )
        is_table = (
            is_tabbed
            or (has_header and not self.config.is_legacy)
            or extension in ("csv", "tsv", "tab")
            or self.config.separator
        )
        return "CSV or TSV" if is_table else "text, one record a line"

    def has_a_word_on_each_line(self, *, tagged: bool) -> bool:
        if self.format not in ("CSV or TSV", "text, one record a line"):
            return False
        lines = "\n".join(self._head).strip().split("\n")
        widths = [len(line.split()) for line in lines if not line.startswith("# ")]
        if len(set(widths) - {0}) > 1:
            return False
        if tagged:
            return max(widths, default=0) > 1
        # A few plain sentences may happen to be equally long.
        return suffix(self.path) != "csv" and 0 in widths and (max(widths) == 1 or len(widths) > 20)

    def rows(self) -> Iterator[Row]:
        """Of any size, and read only as far as they are asked for. There is at least one."""
        rows = self._rows()
        first = list(itertools.islice(rows, 1))
        require(first, f"{self.path}: has no records, or only a header. Remove it, or write it again.")
        rows = itertools.chain(first, rows)
        if IN_MEMORY.fullmatch(self.path.name):
            return (row._replace(location=f"data[{number}]") for number, row in enumerate(rows))
        return rows

    def lines(self, end: str = "") -> Iterator[str]:
        return (line for _, line in read_lines(self.path, self.config.encoding, end=end))

    def _rows(self) -> Iterator[Row]:
        path = self.path
        config = self.config
        match self.format:
            case "CSV or TSV":
                return records_of(path, lambda: read_cells(path, config), config)
            case "Excel":
                return records_of(path, lambda: read_sheet(path, config.sheet), config)
            case "JSON":
                return read_json(path, self.lines("\n"))
            case "CoNLL":
                return read_conll(path, self.lines(), is_legacy=config.is_legacy)
            case "Parquet" | "Arrow":
                from meshloom.readers.formats.arrow_files import (
                    read_arrow,  # Running text need not wait for Arrow.
                )

                return read_arrow(path, is_parquet=self.format == "Parquet")
            case "TFRecord":
                return self._records()
        return self._texts()

    @functools.cached_property
    def _head(self) -> list[str]:
        return take(itertools.islice(self.lines(), SAMPLE), MAX_LINE)

    def _records(self) -> Iterator[Row]:
        for record in TfRecords(self.path).records():
            fields = record.fields(self.config.encoding)
            yield Row(record.location, fields, tuple(fields), payload=record.payload)

    def _texts(self) -> Iterator[Row]:
        blank = 0
        for number, line in enumerate(self.lines(), start=1):
            if line.strip():
                yield Row(f"{self.path}:{number}", {"text": line}, ("text",))
            else:
                blank += 1
        if blank:
            log.warning("%s: empty lines are skipped: %s.", self.path, f"{blank:,}")
