"""The cells of an Excel workbook, as the texts that its CSV would have."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, require, unknown
from meshloom.readers.formats.headers import Cells
from meshloom.storage.files import open_bytes

MAX_WORKBOOK = 2 << 30  # Bytes, once unpacked. Its distinct texts are held in memory.


def read_sheet(path: Path, name: str | None) -> Iterator[Cells]:
    import openpyxl  # Slow to import.

    with open_bytes(path) as file:
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require(size <= MAX_WORKBOOK, f"{path}: over the limit of 2 GiB for a workbook. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it drops.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _choose_sheet(path, book.worksheets, name)
            width = 0
            for number, values in enumerate(_rows(sheet), start=1):
                cells = list(map(_as_text, values))
                while cells and not cells[-1]:
                    cells.pop()
                width = max(width, len(cells))  # A row does not store its last cells if they are empty.
                yield Cells(number, cells + [""] * (width - len(cells)))
        except InputError:
            raise
        except Exception as error:  # The library passes on whatever its zip and XML parsers raise.
            raise InputError(f"{path}: not a whole .xlsx workbook ({error!r}). Save it again.") from None


def _choose_sheet(path: Path, sheets: list[Any], name: str | None) -> Any:
    if name is not None:
        named = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
        if not named:
            raise InputError(f"{path}: {unknown('data.sheet', name, [sheet.title for sheet in sheets])}")
        return named[0]
    filled = [sheet for sheet in sheets if sheet.sheet_state == "visible" and any(map(any, _rows(sheet)))]
    require(
        len(filled) <= 1,
        f"{path} has the sheets {', '.join(repr(sheet.title) for sheet in filled)}. "
        "Choose one with --set data.sheet=NAME.",
    )
    return (filled or sheets)[0]


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers state too small a size, and the rest would be lost.
    return sheet.iter_rows(values_only=True)


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else unescape(str(value))
