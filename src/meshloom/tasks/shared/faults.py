"""Records that cannot be trained on. All of them are counted, and then refused or left out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, TypeVar

from meshloom.data.config import DataConfig
from meshloom.errors import InputError
from meshloom.readers.rows import Row

T = TypeVar("T")
_PLACES_SHOWN = 5


class Fault(InputError):
    kind: ClassVar[str]
    advice: ClassVar[str] = ""

    def is_skipped(self, data: DataConfig) -> bool:
        return True


class Unlabelled(Fault):
    kind = "with no label"
    advice = "Add what is missing, or leave them out with --set data.unlabelled=skip."

    def is_skipped(self, data: DataConfig) -> bool:
        return data.unlabelled == "skip"


class WrongOffset(Fault):
    kind = "with a wrong offset"
    advice = (
        "Offsets count characters from 0. Correct them, move them to the nearest match with "
        "--set data.wrong_offsets=nearest, or leave the records out with --set data.wrong_offsets=skip."
    )

    def is_skipped(self, data: DataConfig) -> bool:
        return data.wrong_offsets == "skip"


class NoMatch(Fault):
    kind = "with an answer or a span that is not in its text"
    advice = "Correct them, or leave them out with --set data.wrong_offsets=skip."

    def is_skipped(self, data: DataConfig) -> bool:
        return data.wrong_offsets != "error"


class SkippedLabel(Fault):
    kind = "with a label in data.skip_labels"


class Rejected(Fault):
    kind = "that the annotator did not accept"


def usable(
    rows: Iterable[Row], read: Callable[[Row], T], data: DataConfig, notes: Counter[str]
) -> Iterator[tuple[Row, T]]:
    """Each row with what `read` makes of it. After a fault that is not skipped, the rest are only counted."""
    first: dict[str, Fault] = {}
    counts = Counter[str]()
    places = defaultdict[str, list[str]](list)
    for row in rows:
        try:
            value = read(row)
        except Fault as fault:
            if fault.is_skipped(data):
                notes[f"left out {fault.kind}"] += 1
                continue
            first.setdefault(fault.kind, fault)
            counts[fault.kind] += 1
            if 1 < counts[fault.kind] <= _PLACES_SHOWN:
                places[fault.kind].append(row.location)
        else:
            if not first:
                yield row, value
    if first:
        raise InputError(" ".join(_described(first[kind], counts[kind], places[kind]) for kind in first))


def _described(fault: Fault, count: int, others: list[str]) -> str:
    also = f" (also {', '.join(others)}{', ...' * (count > _PLACES_SHOWN)})" if others else ""
    return f"{fault} Records {fault.kind}: {count:,}{also}. {fault.advice}"


def nearest_match(text: str, part: str, start: int) -> int | None:
    """Where `part` is in the text, of all its places the one that is closest to `start`."""
    found = [
        index for index in (text.rfind(part, 0, start + len(part)), text.find(part, start)) if index >= 0
    ]
    return min(found, key=lambda index: abs(index - start), default=None)
