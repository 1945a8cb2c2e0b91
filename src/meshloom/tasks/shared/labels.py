"""Labels as people write them, and the numbers that a head gives them."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.readers.rows import Row
from meshloom.settings import NOT_EXPORTED, words

log = logging.getLogger(__name__)

MAX_LABELS = 100_000
_MISSING = r"|nan|null|#?n/a|[-+]?inf(inity)?|#(div/0!|value!|ref!|num!|name\?)"
_WHOLE = r"[-+]?\d{1,18}"


@dataclass(frozen=True, kw_only=True)
class LabelConfig:
    labels: Annotated[tuple[str, ...] | None, NOT_EXPORTED] = words(None)
    fresh_head: Annotated[bool, NOT_EXPORTED] = False

    def __post_init__(self) -> None:
        names = self.label_names
        require(len(set(names)) == len(names), "task.labels names a label twice. Give each once.")

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.labels or ()

    def with_labels(self, labels: tuple[str, ...], head: Head | None) -> Self:
        """A head without names takes those that were set, but nothing says that it is for the data's own."""
        replaced = head is not None and not head.is_named and not self.labels and labels != head.labels
        return replace(self, labels=labels, fresh_head=self.fresh_head or replaced)


def normalize_label(value: Any, row: Row) -> str:
    """The same for 1, 1.0 and " 1 ", which is what spreadsheets and pandas make of one another."""
    if isinstance(value, list | dict):
        raise row.error(f"the label is {str(value)[:40]}. Give one label, as a word or a number.")
    text, is_missing = _normalized("" if value is None else str(value))
    if is_missing:
        problem = f"the label is missing ({text})" if text else "the label is missing"
        raise row.error(f"{problem}. Add it, or remove this record.")
    return text.lower() if isinstance(value, bool) else text


@functools.lru_cache(maxsize=4096)  # A table repeats a few labels in every row.
def _normalized(label: str) -> tuple[str, bool]:
    """Its usual spelling, and whether that stands for no label."""
    text = unicodedata.normalize("NFKC", label).strip()
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]?0*\d", text) and float(text).is_integer():  # As NumPy saves them.
        return str(int(float(text))), False
    return re.sub(rf"^({_WHOLE})[.,]0{{1,2}}$", r"\1", text), bool(re.fullmatch(_MISSING, text.casefold()))


def is_whole(label: str) -> bool:
    return bool(re.fullmatch(_WHOLE, label))


class Labels:
    """Found by name, in any letter case. If no name is a number, a number is a name's index."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        numbered = {} if any(map(is_whole, names)) else {str(number): number for number in range(len(names))}
        self._alike = numbered | {_key(name): number for number, name in enumerate(names)}
        self._by_number = f"labelled by number, read as {listing(self.names)}"
        self._exact = {name: number for number, name in enumerate(names)}

    def find(self, label: str) -> int | None:
        return self._exact.get(label, self._alike.get(_key(label)))

    def note_numbers(self, labels: Iterable[str], notes: Counter[str]) -> None:
        """Only the user can tell whether a record's numbers stand for the same names as the model's do."""
        notes[self._by_number] += any(label not in self._exact and is_whole(label) for label in labels)

    def number(self, label: str, row: Row) -> int:
        number = self.find(label)
        if number is None:
            raise row.error(
                f"the label {label!r} is not one of the model's: {listing(self.names)}. Correct it. To "
                "train with other labels, list them in task.labels, or take the data's own with "
                "--set task.fresh_head=true."
            )
        return number


def choose_labels(
    config: LabelConfig, seen: Sequence[tuple[str, Row]], head: Head | None, *, shared: Iterable[str] = ()
) -> tuple[str, ...]:
    """Those that were set; else the head's, if the data uses them; else the data's own.

    `shared` labels are in every set, and so say nothing about whether the head is meant for this data.
    """
    if config.labels:
        return config.labels
    if head and len(head.labels) > 1 and not config.fresh_head:
        known = Labels(head.labels)
        used = {label for label, _ in seen}
        if any(known.find(label) is not None for label in used - set(shared) or used):
            return head.labels
    counted = Counter(label for label, _ in seen)
    others = [(label, row) for label, row in seen if not is_whole(label)]
    if 0 < len(others) <= len(seen) // 10 and len({label for label, _ in others}) <= 3:
        raise others[0][1].error(
            f"the label {others[0][0]!r} is among labels that are otherwise numbers. Correct it, or if it is "
            "meant, list all the labels in task.labels."
        )
    if odd := next((each for each in seen if each[0] in ("NA", "-100")), None):
        raise odd[1].error(
            f"the label {odd[0]!r} usually marks a missing one. Correct it, or if it is meant, list all the "
            "labels in task.labels."
        )
    names = {_key(label): label for label, _ in reversed(counted.most_common())}
    if len(names) < len(counted):
        merged = next(label for label in counted if names[_key(label)] != label)
        log.warning("Labels that differ only as %r and %r do are taken as one.", merged, names[_key(merged)])
    if not 1 < len(names) <= MAX_LABELS:
        raise seen[0][1].error(
            f"this data has {len(names):,} different labels, and there must be from 2 to {MAX_LABELS:,}. "
            "Check that data.label_field is the right column, or list the labels in task.labels."
        )
    lone = [(label, row) for label, row in seen if counted[label] == 1]
    if lone and len(seen) > 20 * len(names):
        label, row = lone[0]
        log.warning("%s: no other record has the label %r. Is it a slip?", row.location, label)
    in_order = sorted(names.values(), key=lambda x: (x not in shared, int(x) if not others else x.casefold()))
    return tuple(in_order)


def listing(names: Sequence[str]) -> str:
    listed = ", ".join(f"{number}={name!r}" for number, name in enumerate(names[:24]))
    return listed if len(names) <= 24 else f"{listed}, ..."


def _key(label: str) -> str:
    """The same for labels that differ in letter case, spacing or a last full stop."""
    if is_whole(label):
        return str(int(label))
    return " ".join(re.sub(r"(?<=\w\w)\.$", "", label).casefold().split())
