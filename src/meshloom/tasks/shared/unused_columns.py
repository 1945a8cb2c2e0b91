"""The notice for a column of text that a recipe does not read."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshloom.readers.rows import Column, Row

log = logging.getLogger(__name__)

_TEXT = re.compile(
    r"[^\W\d]\S*\s+\S*[^\W\d]|[^\x00-\x7f]{4}"
)  # Two words, or some of a script with no spaces.


def name_unused_columns(
    samples: Iterable[Sequence[Row]], columns: Callable[[Row], Sequence[Column] | None]
) -> None:
    """Each sample is of one file. `columns` gives those that are read, if that can be told."""
    named: set[str] = set()
    for rows in samples:
        used = columns(rows[0]) if rows else None
        if used is None:
            continue
        unused: dict[str, None] = {}
        for row in rows:
            read = {
                name for column in used for name in (*row.matching(column), *row.by_itself.matching(column))
            }
            unused |= {
                name: None for name, value in row.fields.items() if name not in read and _is_text(value)
            }
        if new := [name for name in unused if name not in named]:
            named.update(new)
            log.warning(
                "%s: the text in %s is not used. To choose columns, see `meshloom train RECIPE --help`.",
                rows[0].location,
                ", ".join(map(repr, new[:20])),
            )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_TEXT.search(value[:200]))
