"""Files of records with named fields: recognising them, and reading them as rows."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from meshloom.errors import InputError, from_extra, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.conll import looks_like_conll, read_conll
from meshloom.readers.delimited import read_delimited, stream_delimited
from meshloom.readers.json_rows import read_json, stream_json
from meshloom.readers.rows import Row
from meshloom.readers.text import first_bytes, read_lines, refuse_binary
from meshloom.readers.tfrecord import TfRecords, is_tfrecord
from meshloom.storage.files import expand, open_bytes, require_data, suffix

MAX_TABLE = 2 << 30  # Bytes of a file, or characters once it is decompressed. A table is held in memory.
LINE_COST = 64  # What Python takes for a line, besides its characters.
STREAM_ABOVE = 64 << 20

Format = Literal["CSV or TSV", "JSON", "Parquet", "CoNLL", "TFRecord", "text, one record a line"]
_BY_SETTING: dict[str, Format] = {
    "csv": "CSV or TSV",
    "tsv": "CSV or TSV",
    "json": "JSON",
    "jsonl": "JSON",
    "parquet": "Parquet",
    "conll": "CoNLL",
    "tfrecord": "TFRecord",
    "text": "text, one record a line",
}


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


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
        if is_parquet(head):
            return "Parquet"
        refuse_binary(self.path, head, self.config.encoding)
        lines = [line for line in self._head if line.strip()]
        extension = suffix(self.path)
        starts_with_object = re.match(r'\s*(\[\s*)?\{\s*"', "".join(lines[:3])[:200])
        if extension in ("json", "jsonl", "ndjson") or starts_with_object:
            return "JSON"
        if extension in ("conll", "conllu") or (extension != "csv" and looks_like_conll(lines)):
            return "CoNLL"
        tabbed = len(lines) > 1 and sum("\t" in line.strip() for line in lines) > 0.9 * len(lines)
        is_table = tabbed or extension in ("csv", "tsv", "tab") or self.config.separator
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

    def first_row(self) -> Row | None:
        """Of a file that may be too large for a table."""
        start = list(filter(str.strip, self._head))[:2]
        if self.format == "JSON" and all(line.rstrip().endswith("}") for line in start):
            return next(read_json(self.path, start), None) if start else None
        return next(self.rows(), None) if self.format in ("JSON", "Parquet", "CSV or TSV") else None

    def rows(self) -> Iterator[Row]:
        if self.format == "TFRecord":
            return self._records()
        if self.format == "Parquet":
            return self._parquet()
        too_large = f"{self.path}: over the limit of {MAX_TABLE >> 30} GiB for a table. Use a part of it."
        require(self.path.stat().st_size <= MAX_TABLE, too_large)
        lines = []
        size = 0
        for line in self.lines():
            lines.append(line)
            size += len(line) + LINE_COST
            require(size <= MAX_TABLE, too_large)
        require(any(map(str.strip, lines)), f"{self.path}: the file is empty. Remove it, or write it again.")
        if self.format == "JSON":
            return read_json(self.path, lines)
        if self.format == "CoNLL":
            return read_conll(self.path, lines)
        if self.format == "CSV or TSV":
            return read_delimited(self.path, lines, self.config)
        numbered = enumerate(lines, start=1)
        return (Row(f"{self.path}:{n}", {"text": line}, ("text",)) for n, line in numbered if line.strip())

    def stream(self) -> Iterator[Row]:
        """As `rows`, but of any size. In a large file, a record must keep to one line."""
        is_large = any(size > STREAM_ABOVE for size in itertools.accumulate(map(len, self._text_lines())))
        if is_large and self.format == "JSON":
            return stream_json(self.path, self.lines())
        if is_large and self.format == "CSV or TSV":
            return stream_delimited(self.path, self.lines(), self.config)
        return self.rows()

    def lines(self) -> Iterator[str]:
        return (line for _, line in read_lines(self.path, self.config.encoding))

    def _text_lines(self) -> Iterator[str]:
        return iter(()) if self.format in ("TFRecord", "Parquet") else self.lines()

    @functools.cached_property
    def _head(self) -> list[str]:
        head = []
        size = 0
        for line in itertools.islice(self.lines(), 200):
            head.append(line)
            size += len(line)
            if size > STREAM_ABOVE:
                break
        return head

    def _records(self) -> Iterator[Row]:
        for record in TfRecords(self.path).records():
            fields = record.fields(self.config.encoding)
            yield Row(record.location, fields, tuple(fields), features=record.features)

    def _parquet(self) -> Iterator[Row]:
        pyarrow = from_extra("pyarrow", extra="parquet", needed_for=f"{self.path}: Parquet")
        parquet = from_extra("pyarrow.parquet", extra="parquet", needed_for=f"{self.path}: Parquet")
        try:
            with open_bytes(self.path) as file:
                table = parquet.ParquetFile(file)
                columns = tuple(table.schema_arrow.names)
                records = (record for batch in table.iter_batches(1024) for record in batch.to_pylist())
                for number, record in enumerate(records, start=1):
                    yield Row(f"{self.path}: row {number}", record, columns)
        except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
            raise InputError(f"{self.path}: not a whole Parquet file ({error}). Copy it again.") from None


@dataclass(frozen=True)
class Table:
    """The rows of some files, one file after another."""

    rows: Sequence[Row]

    @classmethod
    def read(cls, patterns: Sequence[str], config: ReaderConfig) -> Self:
        require_data(patterns)
        return cls([row for path in expand(patterns) for row in cls.of(TableFile(path, config)).rows])

    @classmethod
    def of(cls, file: TableFile) -> Self:
        rows = list(file.rows())
        require(rows, f"{file.path}: has no records, or only a header. Remove it, or write it again.")
        return cls(rows)

    def only(self, numbers: Sequence[int]) -> Self:
        return replace(self, rows=[self.rows[number] for number in numbers])
