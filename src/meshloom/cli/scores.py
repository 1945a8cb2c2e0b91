"""An evaluation's scores as plain tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meshloom.errors import printable

_MAX_ROWS = 50
_MAX_MATRIX = 12
_TABLES = ("per_class", "per_output", "confusion", "f1_class")


def score_lines(scores: Mapping[str, Any]) -> Iterator[str]:
    for name, value in scores.items():
        if name not in _TABLES:
            of_class = (
                f"  (of the class {scores['f1_class']!r})" if name == "f1" and scores.get("f1_class") else ""
            )
            yield printable(f"{name:<23} {_format(value)}{of_class}")
    yield from class_lines(scores)


def class_lines(scores: Mapping[str, Any]) -> Iterator[str]:
    by_name = scores.get("per_class") or scores.get("per_output")
    if not by_name:
        return
    rows = [[name, *map(_format, figures.values())] for name, figures in list(by_name.items())[:_MAX_ROWS]]
    yield from _table([["", *next(iter(by_name.values()))], *rows])
    if len(by_name) > _MAX_ROWS:
        yield f"and {len(by_name) - _MAX_ROWS:,} more, which --json gives"
    matrix = scores.get("confusion")
    if matrix and "micro_f1" not in scores and len(matrix) <= _MAX_MATRIX:
        rows = [[name, *map(_format, counts)] for name, counts in zip(by_name, matrix, strict=True)]
        yield from _table([["true \\ predicted", *by_name], *rows])


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [[printable(cell)[:40] for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    yield ""
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def _format(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return "none"
    return f"{value:.4f}" if isinstance(value, float) else f"{value:,}"
