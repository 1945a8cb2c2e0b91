"""Predictions as a file, in the format that its name says. The file appears whole, or not at all."""

import csv
import io
import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np

from meshloom.errors import require
from meshloom.storage.files import open_atomically
from meshloom.storage.json_files import strict_json
from meshloom.storage.paths import is_remote, upload

Record = Mapping[str, Any]

_CELLS_AT_ONCE = 1 << 20
_EXCEL_ROWS = 1 << 20
_EXCEL_COLUMNS = 1 << 14
_EXCEL_CELL = (1 << 15) - 1
_EXCEL_DIGITS = 15
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")


def is_table(name: str) -> bool:
    return Path(name).suffix.lower() in _TABLES


def is_array(name: str) -> bool:
    return Path(name).suffix.lower() == ".npy"


def write_predictions(predictions: Iterable[Record], path: Path) -> None:
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            write_predictions(predictions, Path(folder, path.name))
            upload(Path(folder, path.name), path)
        return
    with open_atomically(path) as file:
        if is_array(path.name):
            _write_array(predictions, file)
            return
        if not is_table(path.name):
            file.writelines(f"{strict_json(each)}\n".encode() for each in predictions)
            return
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            _TABLES[path.suffix.lower()](_Rows(predictions, spool), file)


def _write_array(predictions: Iterable[Record], file: Any) -> None:
    """NumPy leaves room in a header for the number of rows to grow, so it is written again at the end."""

    def write_header(rows: int, width: int) -> None:
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)

    rows = 0
    width = 0
    for rows, each in enumerate(predictions, start=1):
        width = len(each["prediction"])
        if rows == 1:
            write_header(0, width)
        file.write(np.array(each["prediction"], "<f4").tobytes())
    write_header(rows, width)


class _Rows:
    """A table's columns and types are known only once all its rows are, so those wait in a file."""

    def __init__(self, predictions: Iterable[Record], spool: IO[bytes]) -> None:
        self.count = 0
        self._spool = spool
        positions: dict[str, int] = {}
        for prediction in predictions:
            cells = _flat(prediction)
            if list(cells) != list(positions):
                positions |= {
                    name: n for n, name in enumerate((x for x in cells if x not in positions), len(positions))
                }
            spool.write(
                msgpack.packb(list(map(cells.get, positions)), default=str, unicode_errors="backslashreplace")
            )
            self.count += 1
        self.columns = list(positions)

    def __iter__(self) -> Iterator[list[Any]]:
        self._spool.seek(0)
        for cells in msgpack.Unpacker(self._spool, max_buffer_size=0):
            yield cells + [None] * (len(self.columns) - len(cells))


def _flat(prediction: Record) -> dict[str, Any]:
    """Each class's probability gets a column, under the name that pandas' json_normalize gives it."""
    cells = dict(prediction)
    by_label = cells.pop("probabilities") if isinstance(cells.get("probabilities"), dict) else {}
    return cells | {f"probabilities.{label}": x for label, x in by_label.items()}


def ranked(prediction: Record) -> dict[str, Any]:
    """For a table of the best few, which would else get a column for each label that is ever among them."""
    by_label = prediction["probabilities"].items()
    return {**prediction, "probabilities": [{"label": label, "score": score} for label, score in by_label]}


def _scalar(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _delimited(separator: str) -> Callable[[_Rows, Any], None]:
    def as_cell(value: Any) -> Any:
        """A spreadsheet would run a text that starts like a formula, unless an apostrophe comes first."""
        is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if is_formula else _scalar(value)

    def write(rows: _Rows, file: Any) -> None:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(rows.columns)
        writer.writerows(map(as_cell, cells) for cells in rows)
        text.detach()

    return write


def _write_parquet(rows: _Rows, file: Any) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def groups() -> Iterator[list[Sequence[Any]]]:
        remaining = iter(rows)
        while group := list(itertools.islice(remaining, max(_CELLS_AT_ONCE // len(rows.columns), 256))):
            yield list(zip(*group, strict=True))

    def joined(kind: Any, values: Sequence[Any]) -> Any:
        """None for values that no one type holds, which are written as text."""
        try:
            schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (pa.ArrowException, OverflowError, TypeError):
            return None

    kinds = [pa.null() for _ in rows.columns]
    for columns in groups():
        kinds = [None if kind is None else joined(kind, x) for kind, x in zip(kinds, columns, strict=True)]
    schema = pa.schema(
        zip(rows.columns, (pa.string() if kind is None else kind for kind in kinds), strict=True)
    )
    with parquet.ParquetWriter(file, schema) as writer:
        for columns in groups():
            arrays = [
                [x if x is None else str(_scalar(x)) for x in values] if kind is None else values
                for kind, values in zip(kinds, columns, strict=True)
            ]
            writer.write_batch(pa.record_batch(list(map(pa.array, arrays, schema.types)), schema=schema))


def _write_workbook(rows: _Rows, file: Any) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    advice = "Choose an --out that ends in .csv or .parquet."
    require(len(rows.columns) <= _EXCEL_COLUMNS, f"A worksheet holds {_EXCEL_COLUMNS:,} columns. {advice}")
    require(rows.count < _EXCEL_ROWS, f"A worksheet holds {_EXCEL_ROWS - 1:,} rows. {advice}")
    longest = max(len(x) for cells in rows for x in map(_scalar, ["", *cells]) if isinstance(x, str))
    require(longest <= _EXCEL_CELL, f"A worksheet's cell holds {_EXCEL_CELL:,} characters. {advice}")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def as_cell(value: Any) -> Any:
        is_too_long = isinstance(value, int) and abs(value) >= 10**_EXCEL_DIGITS  # An id would be rounded.
        value = str(value) if is_too_long else _scalar(value)
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", value))
        cell.data_type = "s"  # And never a formula.
        return cell

    for cells in itertools.chain([rows.columns], rows):
        sheet.append(list(map(as_cell, cells)))
    book.save(file)


_TABLES: dict[str, Callable[[_Rows, Any], None]] = {
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
