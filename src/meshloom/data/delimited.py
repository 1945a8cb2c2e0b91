"""CSV and TSV as spreadsheets, scripts and the makers of GLUE write them."""

import csv
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshloom.data.encoding import MAX_LINE
from meshloom.data.reading import Reading
from meshloom.data.rows import Row
from meshloom.errors import InputError, require

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_NONE = "\0"  # The separator of a single column, as no text has one.
_QUOTED = '"(?:[^"]++|"")*+"'
_SAMPLE = 200
_COLA = ("source", "label", "mark", "sentence")


class _Cells(NamedTuple):
    line: int
    cells: list[str]


def read_delimited(path: Path, lines: Sequence[str], reading: Reading) -> Iterator[Row]:
    hint = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)  # As Excel writes and reads it.
    lines = ["", *lines[1:]] if hint else lines
    separator = reading.separator_character or (hint[1] if hint else _guess_separator(path, lines))
    records = _split(path, lines, separator, reading.quotes)
    require(records, f"{path}: the file is empty. Remove it from the data, or write it again.")
    start, header = _find_header(path, records, reading.header)
    first = [cell.strip() for cell in header or records[0].cells]
    columns = tuple((name if header else "") or str(number) for number, name in enumerate(first, start=1))
    if header is None and _is_cola(records):
        columns = _COLA
    needed = max(number for number, name in enumerate(first, start=1) if name)
    if _ends_in_totals(records[start:]):
        log.warning("%s:%s: this row holds totals, and is skipped.", path, records.pop().line)
    for line, cells in records[start:]:
        if len(cells) < needed or any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells, where the file has {len(columns)} columns. "
                f"Add what is missing, and put quotes around text with {separator!r} or a line break in it."
            )
        if cells != header:  # Files that were joined repeat it.
            yield Row(f"{path}:{line}", dict(itertools.zip_longest(columns, cells[: len(columns)])), columns)


def _guess_separator(path: Path, lines: Sequence[str]) -> str:
    """The one that gives most lines as many cells as one of the first has."""
    sample = list(itertools.islice((line for line in lines if line.strip()), _SAMPLE))

    def agreement(separator: str) -> float:
        def share(rows: Iterable[list[str]]) -> float:
            widths = [len(cells) for cells in rows]
            width, count = Counter(widths).most_common(1)[0]
            return count / len(widths) if width > 1 and width in widths[:10] else 0

        quoted = csv.reader((line[:100_000] + "\n" for line in sample), delimiter=separator)
        return max(share(quoted), share(line.split(separator) for line in sample))

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # A lone short name above lines of text: their commas are part of the text.
    if re.fullmatch(r'"?\w+"?', sample[0].strip()) and not any(map(_looks_like_header, sample[1:5])):
        return _NONE
    best = max(_SEPARATORS, key=lambda separator: (agreement(separator), separator in sample[0]))
    return best if agreement(best) or best in sample[0] else _NONE


def _looks_like_header(line: str) -> bool:
    return bool(re.fullmatch(rf'("?\w*"?[{_SEPARATORS}])+"?\w+"?', line.strip()))


def _split(path: Path, lines: Sequence[str], separator: str, quotes: bool | None) -> list[_Cells]:
    """With commas, quotes are always CSV's. With tabs they are often just text, and the file has to tell."""
    bare = _filled(_Cells(number, line.split(separator)) for number, line in enumerate(lines, start=1))
    header_is_quoted = bare and all(re.fullmatch(_QUOTED, cell) for cell in bare[0].cells if cell)
    if quotes is not None or separator not in ("\t", _NONE) or header_is_quoted:
        return bare if quotes is False else _filled(_parse(path, lines, separator))
    # A writer that quotes leaves no quote bare.
    cell = f'(?:{_QUOTED}|[^"\n{separator}]*+)'
    if not re.fullmatch(f"{cell}(?:[\n{separator}]{cell})*+", "\n".join(lines)):
        return bare
    quoted = _filled(_parse(path, lines, separator))
    joined = next((record for record in quoted if any("\n" in cell for cell in record.cells)), None)
    widths = {len(cells) for line, cells in [*bare, quoted[-1]] if joined and line >= joined.line}
    doubled = any('"' in cell for _, cells in quoted for cell in cells)
    if joined and separator != _NONE and len(widths) == 1 and not doubled:
        log.warning(
            "%s:%s: this quote is read as text, since each line is a whole row. If it opens a cell of "
            "several lines, use --set data.quotes=true.",
            path,
            joined.line,
        )
        return bare
    # And it does so only where it has to.
    return quoted if any(re.search('[",\t\n]', cell) for _, cells in quoted for cell in cells) else bare


def _parse(path: Path, lines: Sequence[str], separator: str) -> Iterator[_Cells]:
    first = next((line for line in lines if separator in line), "")
    spaced = first.count(separator) == first.count(f"{separator} ") > 0
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    line = 1
    try:
        for cells in reader:
            yield _Cells(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: a quote that opens here is not closed properly ({error}). Double each quote "
            "inside a quoted cell. If its quotes are all just text, use --set data.quotes=false."
        ) from None


def _filled(records: Iterable[_Cells]) -> list[_Cells]:
    return [record for record in records if any(cell.strip() for cell in record.cells)]


def _find_header(path: Path, records: Sequence[_Cells], stated: bool | None) -> tuple[int, list[str] | None]:
    """Where the rows start, and the header. Titles above it have too few cells to be one."""
    if stated is False:
        return 0, None

    def filled(record: _Cells) -> int:
        return sum(bool(cell.strip()) for cell in record.cells)

    sample = records[:_SAMPLE]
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
        or len(cell.split()) > (12 if len(first) > 1 else 3)
        or (
            len(first) > 1
            and sum(cells[number : number + 1] == [cell] for cells in others) > len(others) // 20
        )
        for number, cell in enumerate(map(str.strip, first))
        if cell
    )


def _ends_in_totals(records: Sequence[_Cells]) -> bool:
    def is_sum(column: int) -> bool:
        try:
            *values, total = (float(cells[column].replace(",", ".")) for _, cells in records)
        except (ValueError, IndexError):
            return False
        return math.isclose(sum(values), total, rel_tol=1e-3)

    last = records[-1].cells if len(records) > 2 else []
    is_named = any(re.fullmatch(r"\W*(grand )?(totals?|sum)\W*", cell, re.IGNORECASE) for cell in last)
    return is_named and any(map(is_sum, range(len(last))))


def _is_cola(records: Sequence[_Cells]) -> bool:
    """The one GLUE file without a header: a source, the label, the author's own mark, and the sentence."""
    return all(
        len(cells) >= 4
        and re.fullmatch(r"[01](\.0*)?([eE]\+?0+)?", cells[1].strip())
        and set(cells[2].strip()) <= set("*?#%")
        for _, cells in records[:_SAMPLE:2]
    )
