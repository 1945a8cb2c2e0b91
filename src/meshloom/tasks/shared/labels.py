"""Labels as people write them, and the numbers that a head gives them."""

import ast
import contextlib
import functools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from meshloom.errors import InputError, require
from meshloom.models.config import Head
from meshloom.readers.rows import Column, Row
from meshloom.settings import NOT_EXPORTED, words
from meshloom.tasks.shared.faults import Unlabelled

_MISSING = r"|nan|null|#?n/a|<na>|[-+]?inf(inity)?|#(div/0!|value!|ref!|num!|name\?)"
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+(?:[eE][-+]?\d++)?+"""
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_ITEM})[,\s]*+)*+\]\s*")


@dataclass(frozen=True, kw_only=True)
class LabelConfig:
    labels: Annotated[tuple[str, ...] | None, NOT_EXPORTED] = words(None)
    fresh_head: Annotated[bool, NOT_EXPORTED] = False
    class_weights: Annotated[tuple[str, ...], NOT_EXPORTED] = words(())
    """balanced, a number for each label, or LABEL=WEIGHT for some. A run stores the numbers."""

    def __post_init__(self) -> None:
        names = self.label_names
        require(len(set(names)) == len(names), "task.labels names a label twice. Give each once.")

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.labels or ()

    @property
    def weights(self) -> list[float] | None:
        return list(map(float, self.class_weights)) or None

    def with_labels(self, labels: tuple[str, ...], head: Head | None) -> Self:
        """A head without names takes those that were set, but nothing says that it is for the data's own."""
        replaced = head is not None and not head.is_named and not self.labels and labels != head.labels
        return replace(self, labels=labels, fresh_head=self.fresh_head or replaced)

    def with_weights(self, balanced: Sequence[float]) -> Self:
        """`balanced` is what that word stands for in this data."""
        given = self.class_weights
        if not given:
            return self
        if [each.lower() for each in given] == ["balanced"]:
            weights = list(balanced)
        elif all("=" in each for each in given):
            known = Labels(self.label_names)
            weights = [1.0 for _ in self.label_names]
            for name, _, weight in (each.rpartition("=") for each in given):
                number = known.find(name.strip())
                if number is None:
                    raise InputError(f"task.class_weights has {name!r}, but the labels are {known}.")
                weights[number] = _weight(weight)
        else:
            weights = list(map(_weight, given))
        require(
            len(weights) == len(self.label_names) and any(weights),
            f"task.class_weights needs a number for each of {listing(self.label_names)}, and not all 0.",
        )
        return replace(self, class_weights=tuple(f"{weight:.7g}" for weight in weights))


def _weight(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"task.class_weights has {text!r}. Give balanced, numbers from 0, or LABEL=WEIGHT.")


def balanced_weights(counts: Sequence[int]) -> list[float]:
    """As scikit-learn's: each class that occurs has the same weight in all."""
    share = sum(counts) / sum(map(bool, counts))
    return [share / count if count else 1.0 for count in counts]


def normalize_label(value: Any, row: Row) -> str:
    """The same for 1, 1.0 and " 1 ", which is what spreadsheets and pandas make of one another."""
    if isinstance(value, list | dict):
        raise row.error(f"the label is {str(value)[:40]}. Give one label, as a word or a number.")
    text, is_missing = _normalized("" if value is None else str(value))
    if is_missing:
        raise Unlabelled(f"{row.location}: the label is missing{f' ({text})' if text else ''}.")
    return text.lower() if isinstance(value, bool) else text


@functools.lru_cache(maxsize=4096)  # A table repeats a few labels in every row.
def _normalized(label: str) -> tuple[str, bool]:
    """Its usual spelling, and whether that stands for no label."""
    text = unicodedata.normalize("NFKC", label).strip()
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]?0*\d", text) and float(text).is_integer():  # As NumPy saves them.
        return str(int(float(text))), False
    is_missing = bool(re.fullmatch(_MISSING, text.casefold()))
    return re.sub(rf"^({_WHOLE.pattern})[.,]0{{1,2}}$", r"\1", text), is_missing


def is_whole(label: str) -> bool:
    return bool(_WHOLE.fullmatch(label))


def list_in(cell: str) -> list[Any] | None:
    """The items of a list as JSON, pandas or NumPy writes one in a cell."""
    if not _LIST.fullmatch(cell):
        return None
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    with contextlib.suppress(SyntaxError, ValueError):
        return [ast.literal_eval(item) for item in re.findall(_ITEM, cell)]
    return None


def label_cell(row: Row, column: Column) -> Any:
    """A record of JSON may leave out a label that it does not have."""
    try:
        return row.get(column)
    except InputError:
        if len(row.matching(column)) != 1:
            raise
        return None


def target_text(row: Row, column: Column) -> str:
    value = label_cell(row, column)
    if value is None or value != value:
        raise Unlabelled(f"{row.location}: the {column.role} is missing.")
    return row.as_text(value, column.role)


class Labels:
    """Found by name, in any letter case. If no name is a number, a number is a name's index."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        numbered = {} if any(map(is_whole, names)) else {str(number): number for number in range(len(names))}
        self._alike = numbered | {label_key(name): number for number, name in enumerate(names)}
        self._by_number = f"labelled by number, read as {self}"
        self._exact = {name: number for number, name in enumerate(names)}
        self._fits: dict[int, tuple[Sequence[str], bool]] = {}

    def __str__(self) -> str:
        return listing(self.names)

    def find(self, label: str) -> int | None:
        return self._exact[label] if label in self._exact else self._alike.get(label_key(label))

    def note_numbers(self, labels: Iterable[str], notes: Counter[str]) -> None:
        """Only the user can tell whether a record's numbers stand for the same names as the model's do."""
        notes[self._by_number] += any(label not in self._exact and is_whole(label) for label in labels)

    def number(self, label: str, row: Row) -> int:
        number = self.find(label)
        if number is None:
            raise row.error(
                f"the label {label!r} is not one of the model's: {self}. Correct it. To train with other "
                "labels, list them in task.labels, or take the data's own with --set task.fresh_head=true."
            )
        return number

    def named(self, value: Any, schema_names: Sequence[str]) -> Any:
        """A number by its name in the schema, unless these labels share none of those. -1 is no label."""
        if not schema_names or type(value) is not int:
            return value
        if value < 0:
            return None
        if id(schema_names) not in self._fits:  # By identity, as a long list is slow to hash.
            fits = not self.names or any(name != "O" and self.find(name) is not None for name in schema_names)
            self._fits = {id(schema_names): (schema_names, fits)}
        return schema_names[value] if self._fits[id(schema_names)][1] and value < len(schema_names) else value


def listing(names: Sequence[str]) -> str:
    listed = ", ".join(f"{number}={name!r}" for number, name in enumerate(names[:24]))
    return listed if len(names) <= 24 else f"{listed}, ..."


def label_key(label: str) -> str:
    """The same for labels that differ in letter case, spacing or a last full stop."""
    if is_whole(label):
        return str(int(label))
    return " ".join(re.sub(r"(?<=\w\w)\.$", "", label).casefold().split())
