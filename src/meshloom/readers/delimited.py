"""CSV and TSV as spreadsheets, scripts and the makers of GLUE write them."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.headers import SAMPLE, Cells, ends_in_totals, find_header, name_columns
from meshloom.readers.rows import Row
from meshloom.readers.text import MAX_LINE

log = logging.getLogger(__name__)

MAX_COLUMNS = 10_000
_SEPARATORS = "\t,;|"
_NONE = "\0"  # The separator of a single column, as no text has one.
_QUOTED = '"(?:[^"]++|"")*+"'


def read_delimited(path: Path, lines: Sequence[str], config: ReaderConfig) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    hint = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)  # As Excel writes and reads it.
    separator = config.separator_character
    if hint:
        lines = ["", *lines[1:]]
        separator = separator or hint[1]
    separator = separator or _guess_separator(lines)
    records = _split(path, lines, separator, config.quotes)
    require(records, f"{path}: the file is empty. Remove it from the data, or write it again.")
    line, widest = max(records[:SAMPLE], key=lambda record: len(record.cells))
    require(
        len(widest) <= MAX_COLUMNS,
        f"{path}:{line}: this row has over {MAX_COLUMNS:,} cells. Check the separator, and the line breaks.",
    )
    start, header = find_header(path, records, config)
    columns = name_columns(header, records)
    min_cells = max(number for number, cell in enumerate(header or records[0].cells, start=1) if cell.strip())
    if ends_in_totals(records[start:]):
        totals = records.pop()
        log.warning("%s:%s: this row holds totals, and is skipped.", path, totals.line)
    for line, cells in records[start:]:
        if len(cells) < min_cells or any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells, where the file has {len(columns)} columns. "
                f"Add what is missing, and put quotes around text with {separator!r} or a line break in it."
            )
        if cells != header:  # Files that were joined repeat it.
            yield Row(f"{path}:{line}", dict(itertools.zip_longest(columns, cells[: len(columns)])), columns)


def stream_delimited(path: Path, lines: Iterator[str], config: ReaderConfig) -> Iterator[Row]:
    """For a file that is too large to hold, in which no cell may span lines."""
    head = list(itertools.islice(lines, SAMPLE))
    first = next(read_delimited(path, head, config), None)
    if first is None:
        raise InputError(f"{path}: has no record in its first {SAMPLE} lines. Remove the empty ones.")
    start = int(first.location.rpartition(":")[2])
    columns = first.columns
    separator = config.separator_character or _guess_separator(head)
    cell = f'(?:{_QUOTED}|[^"{re.escape(separator)}]*+)'
    well_quoted = re.compile(f"{cell}(?:{re.escape(separator)}{cell})*+")
    for number, line in enumerate(itertools.chain(head[start - 1 :], lines), start=start):
        is_quoted = config.quotes is not False and '"' in line and well_quoted.fullmatch(line)
        cells = next(csv.reader([line], delimiter=separator)) if is_quoted else line.split(separator)
        if any(map(str.strip, cells)) and tuple(cells) != columns:
            require(
                len(cells) == len(columns),
                f"{path}:{number}: this row has {len(cells)} cells, where the file has {len(columns)} "
                "columns. In a file this large, each record must be on one line.",
            )
            yield Row(f"{path}:{number}", dict(zip(columns, cells, strict=True)), columns)


def _guess_separator(lines: Sequence[str]) -> str:
    """The one that gives most lines as many cells as one of the first has."""
    sample = list(itertools.islice((line for line in lines if line.strip()), SAMPLE))

    def agreement(separator: str) -> float:
        def share(rows: Iterable[list[str]]) -> float:
            widths = [len(cells) for cells in rows]
            width, count = Counter(widths).most_common(1)[0]
            return count / len(widths) if width > 1 and width in widths[:10] else 0

        quoted = csv.reader((line[:100_000] + "\n" for line in sample), delimiter=separator)
        return max(share(quoted), share(line.split(separator, MAX_COLUMNS) for line in sample))

    if not sample:
        return _NONE
    # A lone short name above lines of text: their commas are part of the text.
    if re.fullmatch(r'"?\w+"?', sample[0].strip()) and not any(map(_looks_like_header, sample[1:5])):
        return _NONE
    best = max(_SEPARATORS, key=lambda separator: (agreement(separator), separator in sample[0]))
    return best if agreement(best) or best in sample[0] else _NONE


def _looks_like_header(line: str) -> bool:
    return bool(re.fullmatch(rf'("?+\w*+"?+[{_SEPARATORS}])+"?\w+"?', line.strip()))


def _split(path: Path, lines: Sequence[str], separator: str, quotes: bool | None) -> list[Cells]:
    """With commas, quotes are always CSV's. With tabs they are often just text, and the file has to tell."""
    unquoted = _non_empty(Cells(number, line.split(separator)) for number, line in enumerate(lines, start=1))
    if quotes is False:
        return unquoted
    header_is_quoted = unquoted and all(re.fullmatch(_QUOTED, cell) for cell in unquoted[0].cells if cell)
    if quotes or separator not in ("\t", _NONE) or header_is_quoted:
        return _non_empty(_parse(path, lines, separator))
    # A writer that quotes leaves no quote bare.
    cell = f'(?:{_QUOTED}|[^"\n{separator}]*+)'
    if not re.fullmatch(f"{cell}(?:[\n{separator}]{cell})*+", "\n".join(lines)):
        return unquoted
    quoted = _non_empty(_parse(path, lines, separator))
    multiline = next((record for record in quoted if any("\n" in cell for cell in record.cells)), None)
    if multiline and separator != _NONE:
        widths = {len(cells) for line, cells in [*unquoted, quoted[-1]] if line >= multiline.line}
        has_doubled_quotes = any('"' in cell for _, cells in quoted for cell in cells)
        if len(widths) == 1 and not has_doubled_quotes:
            log.warning(
                "%s:%s: this quote is read as text, since each line is a whole row. If it opens a cell of "
                "several lines, use --set data.quotes=true.",
                path,
                multiline.line,
            )
            return unquoted
    # And it does so only where it has to.
    needs_quotes = any(re.search('[",\t\n]', cell) for _, cells in quoted for cell in cells)
    return quoted if needs_quotes else unquoted


def _parse(path: Path, lines: Sequence[str], separator: str) -> Iterator[Cells]:
    first = next((line for line in lines if separator in line), "")
    spaced = first.count(separator) == first.count(f"{separator} ") > 0
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    line = 1
    try:
        for cells in reader:
            yield Cells(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: a quote that opens here is not closed properly ({error}). Double each quote "
            "inside a quoted cell. If its quotes are all just text, use --set data.quotes=false."
        ) from None


def _non_empty(records: Iterable[Cells]) -> list[Cells]:
    return [record for record in records if any(cell.strip() for cell in record.cells)]
