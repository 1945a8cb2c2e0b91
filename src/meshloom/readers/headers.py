"""What a CSV has around its records: titles, a header, and totals."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import require
from meshloom.readers.config import ReaderConfig

log = logging.getLogger(__name__)

SAMPLE = 200
_COLA = ("source", "label", "mark", "sentence")


class Cells(NamedTuple):
    line: int
    cells: list[str]


def name_columns(header: Sequence[str] | None, records: Sequence[Cells]) -> tuple[str, ...]:
    """A column without a name has its number, and a repeated name gets a star."""
    if header is None and _is_cola(records):
        return _COLA
    names: dict[str, int] = {}  # With how often each has been repeated.
    for number, cell in enumerate(header or [""] * len(records[0].cells), start=1):
        name = first = cell.strip() or str(number)
        while name in names:
            names[first] += 1
            name = f"{first}*{names[first] if names[first] > 1 else ''}"
        names[name] = 0
    return tuple(names)


def find_header(path: Path, records: Sequence[Cells], reading: ReaderConfig) -> tuple[int, list[str] | None]:
    """Where the rows start, and the header. Titles above it have too few cells to be one."""
    line, (first, *_) = records[0]
    if (stated := reading.header) is None and all(len(cells) == 1 for _, cells in records[:SAMPLE]):
        stated = reading.names_a_text(first)
        require(
            stated or not re.fullmatch(r"\w+", first.strip()),
            f"{path}:{line}: {first!r} may be a header or a record. Set data.header to true or false.",
        )
    if stated is False:
        return 0, None

    def filled(record: Cells) -> int:
        return sum(bool(cell.strip()) for cell in record.cells)

    sample = records[:SAMPLE]
    width = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    usual = Counter(map(filled, reversed(sample))).most_common(1)[0][0]
    fits = (
        n
        for n, r in enumerate(sample[:10])
        if len(r.cells) >= min(width, usual) and filled(r) >= min(usual, 2)
    )
    at = next(fits, 0)
    if stated is None and _is_data(records[at].cells, [cells for _, cells in sample[at + 1 :]]):
        return 0, None
    if at:
        log.warning(
            "%s: the header is on line %s, so the lines above it are skipped.", path, records[at].line
        )
    return at + 1, records[at].cells


def _is_data(first: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """A header has names: no numbers, no sentences, and nothing that comes again below it."""
    others = [cells for cells in others if cells != first]
    return any(
        re.fullmatch(r"[-+]?[\d.,]*\d", cell)
        or len(cell.split()) > 12
        or sum(cells[number : number + 1] == [cell] for cells in others) > len(others) // 20
        for number, cell in enumerate(map(str.strip, first))
        if cell
    )


def ends_in_totals(records: Sequence[Cells]) -> bool:
    def is_sum(column: int) -> bool:
        try:
            *values, total = (float(cells[column].replace(",", ".")) for _, cells in records)
        except (ValueError, IndexError):
            return False
        return math.isclose(sum(values), total, rel_tol=1e-3)

    last = records[-1].cells if len(records) > 2 else []
    is_named = any(re.fullmatch(r"\W*(grand )?(totals?|sum)\W*", cell, re.IGNORECASE) for cell in last)
    return is_named and any(map(is_sum, range(len(last))))


def _is_cola(records: Sequence[Cells]) -> bool:
    """The one GLUE file without a header: a source, the label, the author's own mark, and the sentence."""
    return all(
        len(cells) >= 4
        and re.fullmatch(r"[01](\.0*)?([eE]\+?0+)?", cells[1].strip())
        and set(cells[2].strip()) <= set("*?#%")
        for _, cells in records[:SAMPLE:2]
    )
