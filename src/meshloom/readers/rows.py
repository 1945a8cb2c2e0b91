"""A record of a table, whatever file it came from, and finding its columns by their usual names."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshloom.errors import InputError


@dataclass(frozen=True)
class Column:
    """Something that a task looks for in a table."""

    role: str
    setting: str
    usual: tuple[str, ...]
    """Names to look for. The first wins; among the others, a table must have only one."""
    named: str | None = None
    """The user's choice: a name, or a number from 1."""


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """As in reviews.csv:41."""
    fields: Mapping[str, Any]
    columns: tuple[str, ...]
    """Of its file: the header, or the fields of the first record."""
    word_lines: tuple[int, ...] = ()

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def at_word(self, number: int) -> "Row":
        """In CoNLL's layout, a sentence's later words are on later lines."""
        return (
            replace(self, place=f"{self.place.rpartition(':')[0]}:{self.word_lines[number]}")
            if self.word_lines
            else self
        )

    @property
    def by_itself(self) -> "Row":
        """For columns that the first record of a JSON file may lack."""
        return replace(self, columns=tuple(self.fields))

    def has(self, column: Column) -> bool:
        return bool(_matching(self.columns, column))

    def find(self, column: Column) -> str | None:
        """What this row's file calls the column, if it has it."""
        found = _matching(self.columns, column)
        if len(found) > 1:
            raise self.error(
                f"{' and '.join(map(repr, found))} could each be the {column.role}. "
                f"Choose with --set {column.setting}=NAME, or give the column's number."
            )
        return found[0] if found else None

    def get(self, column: Column) -> Any:
        name = self.find(column)
        if name is not None and name in self.fields:
            return self.fields[name]
        if alike := [key for key in self.fields if name is not None and plain(key) == plain(name)]:
            return self.fields[alike[0]]
        sought = name or column.named
        raise self.error(
            f"no column {f'{sought!r} ' * bool(sought)}for the {column.role}; there is "
            f"{', '.join(map(repr, list(self.fields)[:20])) or 'none'}. "
            f"Add it, or choose one with --set {column.setting}=NAME."
        )

    def text(self, column: Column) -> str:
        return self.as_text(self.get(column), column.role)

    def as_id(self, value: Any, role: str) -> str:
        """A column with gaps makes 3.0 of 3."""
        return self.as_text(
            int(value) if isinstance(value, float) and value.is_integer() else value, role
        ).strip()

    def as_text(self, value: Any, role: str) -> str:
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)  # A spreadsheet makes a number of a text such as 1984.
        if not isinstance(value, str):
            raise self.error(f"the {role} is {json.dumps(value, default=str)[:40]}. Make it text.")
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise self.error(f"{half[0]!a} is half of a surrogate pair. Repair or remove it.")
        return value


def plain(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


@functools.lru_cache(256)
def _matching(names: tuple[str, ...], column: Column) -> Sequence[str]:
    def among(wanted: Sequence[str]) -> list[str]:
        return [name for name in names if plain(name) in map(plain, wanted)]

    if (named := column.named) is None:
        return among(column.usual[:1]) or among(column.usual)
    if named in names:
        return [name for name in names if name == named]
    return among([named]) or (
        names[int(named) - 1 : int(named)] if re.fullmatch(r"[1-9]\d{0,5}", named) else []
    )
