"""A stream, a limited amount at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def grouped(items: Iterable[T], limit: int, *, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items, each ended by the one that brings its size to the limit."""
    group = []
    total = 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= limit:
            yield group
            group = []
            total = 0
    if group:
        yield group
