"""What a CSV has around its records: titles, a header, and totals."""

import logging
import math
import re
import statistics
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
    repeats: dict[str, int] = {}  # Each name, with how often it has come again.
    for number, cell in enumerate(header or [""] * len(records[0].cells), start=1):
        original = cell.strip() or str(number)
        name = original
        while name in repeats:
            repeats[original] += 1
            name = f"{original}*" if repeats[original] == 1 else f"{original}*{repeats[original]}"
        repeats[name] = 0
    return tuple(repeats)


def find_header(path: Path, records: Sequence[Cells], config: ReaderConfig) -> tuple[int, list[str] | None]:
    """Where the rows start, and the header."""
    sample = records[:SAMPLE]
    has_header = config.header
    if has_header is None and all(len(cells) == 1 for _, cells in sample):
        line, [first] = records[0]
        has_header = config.names_a_text(first)
        require(
            has_header or not re.fullmatch(r"\w+", first.strip()),
            f"{path}:{line}: {first!r} may be a header or a record. Set data.header to true or false.",
        )
    if has_header is False:
        return 0, None
    titles = _count_titles(sample)
    line, header = records[titles]
    if has_header is None and _is_data(header, [cells for _, cells in sample[titles + 1 :]]):
        return 0, None
    if titles:
        log.warning("%s: the header is on line %s, so the lines above it are skipped.", path, line)
    return titles + 1, header


def _count_titles(sample: Sequence[Cells]) -> int:
    """Titles above the header have too few cells to be one."""

    def non_empty(cells: Sequence[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    # Reversed, so that later rows win a tie.
    usual_width = statistics.mode(len(cells) for _, cells in reversed(sample))
    usual_non_empty = statistics.mode(non_empty(cells) for _, cells in reversed(sample))
    for index, (_, cells) in enumerate(sample[:10]):
        if len(cells) >= min(usual_width, usual_non_empty) and non_empty(cells) >= min(usual_non_empty, 2):
            return index
    return 0


def _is_data(first: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """A header has names: no numbers, no sentences, and nothing that comes again below it."""
    others = [cells for cells in others if cells != first]
    for column, cell in enumerate(map(str.strip, first)):
        if not cell:
            continue
        is_number = re.fullmatch(r"[-+]?[\d.,]*\d", cell)
        is_sentence = len(cell.split()) > 12
        repeats = sum(column < len(cells) and cells[column] == cell for cells in others)
        if is_number or is_sentence or repeats > len(others) // 20:
            return True
    return False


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
