"""From the cells of a CSV or a worksheet to records: the titles, the header and the totals around them."""

import itertools
import logging
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Row

log = logging.getLogger(__name__)

SAMPLE = 200
MAX_COLUMNS = 10_000
_COLA = ("source", "label", "mark", "sentence")


class Cells(NamedTuple):
    line: int
    cells: list[str]
    is_quoted: bool = False
    follows_gap: bool = False

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))


def records_of(path: Path, read: Callable[[], Iterator[Cells]], config: ReaderConfig) -> Iterator[Row]:
    """`read` starts at the top each time that it is called."""
    pairs = itertools.pairwise(itertools.chain([Cells(0, [])], read()))
    filled = (each._replace(follows_gap=not above.is_filled) for above, each in pairs if each.is_filled)
    sample = list(itertools.islice(filled, SAMPLE))
    require(sample, f"{path}: the file is empty. Remove it from the data, or write it again.")
    widest = max(sample, key=lambda each: len(each.cells))
    require(
        len(widest.cells) <= MAX_COLUMNS,
        f"{path}:{widest.line}: this row has over {MAX_COLUMNS:,} cells. Check the separator and the lines.",
    )
    header = _find_header(path, sample, config)
    first = header or sample[0]
    columns = _COLA if not header and _is_cola(sample) else _names(first.cells, are_names=bool(header))
    min_cells = max(number for number, cell in enumerate(first.cells, start=1) if cell.strip())
    skipped = Counter[str]()

    def body(skipped: Counter[str]) -> Iterator[Cells]:
        for each in read():
            if header and each.line <= header.line:
                continue
            if not (each.is_quoted or each.is_filled):
                skipped["with no cell filled"] += 1
            elif header and each.cells == header.cells:  # As in files that were joined.
                skipped["that repeat the header"] += 1
            else:
                yield each

    for each, following in itertools.pairwise(itertools.chain(body(skipped), [None])):
        assert each is not None
        if following is None and _is_totals(each, lambda: body(Counter())):
            log.warning("%s:%s: this row holds totals, and is skipped.", path, each.line)
            break
        line, cells, *_ = each
        if len(cells) < min_cells or any(map(str.strip, cells[len(columns) :])):
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells, where the file has {len(columns)} columns. "
                "Add what is missing, and put quotes around text with a separator or a line break in it."
            )
        yield Row(f"{path}:{line}", dict(itertools.zip_longest(columns, cells[: len(columns)])), columns)
    for kind, count in skipped.items():
        log.warning("%s: rows %s are skipped: %s.", path, kind, f"{count:,}")


def _find_header(path: Path, sample: Sequence[Cells], config: ReaderConfig) -> Cells | None:
    """The first row with known names, or else the first full row, unless that looks like a record."""
    if config.header is False:
        return None
    if all(len(each.cells) == 1 for each in sample):
        line, [first], *_ = sample[0]
        has_header = config.header or config.names_a_text(first)
        require(
            has_header or not re.fullmatch(r"\w+", first.strip()),
            f"{path}:{line}: {first!r} may be a header or a record. Set data.header to true or false.",
        )
        return sample[0] if has_header else None
    start = _first_full_row(sample)
    if not (config.is_legacy or _known(sample[start], config)):
        # One known name might be a label, so it takes two, or an empty line above.
        later = range(start + 1, min(len(sample), 10))
        start = next((n for n in later if _known(sample[n], config) + sample[n].follows_gap >= 2), start)
    header = sample[start]
    is_known = _known(header, config) > 0
    is_record = config.header is None and _is_record(
        header, sample[start + 1 :], is_known=is_known, config=config
    )
    if config.header is None and (is_record or (not is_known and (config.text_field or "").isdecimal())):
        kind, setting = ("record", "true") if is_record else ("header", "false")
        log.warning(
            "%s:%s is read as a %s. If it is none, use --set data.header=%s.",
            path,
            header.line,
            kind,
            setting,
        )
    if start and not is_record:
        log.warning("%s: the header is on line %s, so the lines above it are skipped.", path, header.line)
    return None if is_record else header


def _known(row: Cells, config: ReaderConfig) -> int:
    return sum(config.names_a_column(cell) for cell in set(row.cells[:100]) if len(cell) < 100)


def _first_full_row(sample: Sequence[Cells]) -> int:
    """Most titles have too few cells to be a header."""
    filled = [sum(bool(cell.strip()) for cell in each.cells) for each in sample]
    # Reversed, so that later rows win a tie.
    usual_width = statistics.mode(len(each.cells) for each in reversed(sample))
    usual_filled = statistics.mode(reversed(filled))
    for index, each in enumerate(sample[:10]):
        if len(each.cells) >= min(usual_width, usual_filled) and filled[index] >= min(usual_filled, 2):
            return index
    return 0


def _is_record(first: Cells, below: Sequence[Cells], *, is_known: bool, config: ReaderConfig) -> bool:
    """Without a known name, a header has no number, no sentence, and nothing that comes again below it."""
    others = [each.cells for each in below if each.cells != first.cells]
    max_repeats = len(others) // 20 if is_known or config.is_legacy else 0
    for column, cell in enumerate(map(str.strip, first.cells)):
        is_value = re.fullmatch(r"[-+]?[\d.,]*\d", cell) or len(cell.split()) > 12
        repeats = sum(cells[column : column + 1] == [cell] for cells in others)
        if cell and (repeats > max_repeats or (is_value and (config.is_legacy or not is_known))):
            return True
    return False


def _names(cells: Sequence[str], *, are_names: bool) -> tuple[str, ...]:
    """A column without a name has its number, and a repeated name gets a star."""
    repeats: dict[str, int] = {}  # Each name, with how often it has come again.
    for number, cell in enumerate(cells, start=1):
        original = (cell.strip() if are_names else "") or str(number)
        name = original
        while name in repeats:
            repeats[original] += 1
            name = f"{original}*" if repeats[original] == 1 else f"{original}*{repeats[original]}"
        repeats[name] = 0
    return tuple(repeats)


def _is_totals(last: Cells, body: Callable[[], Iterable[Cells]]) -> bool:
    """Whether it is called a total, and has the sum of a column."""

    def is_sum(column: int) -> bool:
        try:
            values = [float(each.cells[column].replace(",", ".")) for each in body()]
        except (ValueError, IndexError):
            return False
        return len(values) > 2 and math.isclose(sum(values[:-1]), values[-1], rel_tol=1e-3)

    is_named = any(re.fullmatch(r"\W*(grand )?(totals?|sum)\W*", cell, re.IGNORECASE) for cell in last.cells)
    return is_named and any(map(is_sum, range(len(last.cells))))


def _is_cola(sample: Sequence[Cells]) -> bool:
    """The one GLUE file without a header: a source, the label, the author's own mark, and the sentence."""
    return all(
        len(cells) >= 4
        and re.fullmatch(r"[01](\.0*)?([eE]\+?0+)?", cells[1].strip())
        and set(cells[2].strip()) <= set("*?#%")
        for _, cells, *_ in sample[::2]
    )
