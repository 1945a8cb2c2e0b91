"""CSV and TSV: from lines to cells."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from meshloom.errors import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.formats.headers import MAX_COLUMNS, SAMPLE, Cells
from meshloom.readers.text import MAX_LINE, lines_as_written, read_lines, take

log = logging.getLogger(__name__)

SEPARATORS = "\t,;|"
_NONE = "\0"  # The separator of a single column, as no text has one.
_QUOTED = '"(?:[^"]++|"")*+"'
_LOOKAHEAD = 1 << 22  # Characters.


def read_cells(path: Path, config: ReaderConfig) -> Iterator[Cells]:
    """With commas, quotes are CSV's. With tabs they are often just text, and the first one decides."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = lines_as_written(path, config.encoding)
    if config.is_legacy:
        lines = (line for _, line in read_lines(path, config.encoding, end="\n"))
    head = take(lines, 1 << 18)
    separator = config.separator_character
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\W*', head[0], re.IGNORECASE)):  # As Excel writes it.
        head[0] = "\n"
        separator = separator or hint[1]
    separator = separator or _guess_separator([line.rstrip("\r\n") for line in head if line.strip()][:SAMPLE])
    quotes = config.quotes
    first = next((line for line in head if line.strip()), "")
    if quotes is None and (separator not in ("\t", _NONE) or _is_all_quoted(first, separator)):
        quotes = True
    first = next((line for line in head if separator in line), "")
    is_spaced = first.count(separator) == first.count(f"{separator} ") > 0
    lines = itertools.chain(head, lines)
    number = 1
    while line := next(lines, ""):
        if quotes is None and '"' in line:
            ahead = take(lines, _LOOKAHEAD)
            lines = itertools.chain(ahead, lines)
            quotes = _has_csv_quotes([line, *ahead], separator, location=f"{path}:{number}")
        if not quotes or not (is_spaced or '"' in line):
            yield Cells(number, line.rstrip("\r\n").split(separator, MAX_COLUMNS))
            number += 1
            continue
        rest = itertools.chain([line], lines)
        reader = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=is_spaced)
        try:
            yield Cells(number, next(reader), is_quoted='"' in line and not config.is_legacy)
        except csv.Error as error:
            raise InputError(
                f"{path}:{number}: a quote that opens here is not closed properly ({error}). Double each "
                "quote inside a quoted cell. If its quotes are all just text, use --set data.quotes=false."
            ) from None
        number += reader.line_num


def _guess_separator(sample: Sequence[str]) -> str:
    """The one that gives most lines as many cells as one of the first has."""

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
    header = re.compile(rf'("?+\w*+"?+[{SEPARATORS}])+"?\w+"?')
    if re.fullmatch(r'"?\w+"?', sample[0].strip()) and not any(
        header.fullmatch(x.strip()) for x in sample[1:5]
    ):
        return _NONE
    best = max(SEPARATORS, key=lambda separator: (agreement(separator), separator in sample[0]))
    return best if agreement(best) or best in sample[0] else _NONE


def _is_all_quoted(line: str, separator: str) -> bool:
    return all(re.fullmatch(_QUOTED, cell) for cell in line.rstrip("\r\n").split(separator) if cell)


def _has_csv_quotes(lines: Sequence[str], separator: str, *, location: str) -> bool:
    """Whether a CSV writer wrote these lines, which leaves no quote bare, and quotes only where it must."""
    text = "".join(lines)
    if text.count('"') % 2 and len(text) + len(lines) >= _LOOKAHEAD:  # The lines end inside a cell.
        text += '"'
    cell = f'(?:{_QUOTED}|[^"\r\n{separator}]*+)'
    if not re.fullmatch(f"{cell}(?:[\r\n{separator}]{cell})*+", text):
        return False
    insides = [quoted[1:-1] for quoted in re.findall(_QUOTED, text)]
    spans_lines = any("\n" in inside for inside in insides)
    widths = {line.count(separator) for line in lines if line.strip()}
    if spans_lines and separator != _NONE and len(widths) == 1 and not any('"' in x for x in insides):
        log.warning(
            "%s: this quote is read as text, since each line is a whole row. If it opens a cell of several "
            "lines, use --set data.quotes=true.",
            location,
        )
        return False
    return any(not inside or re.search('[",\t\r\n]', inside) for inside in insides)
