"""A record of a table, whatever file it came from, and finding its columns by their usual names."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshloom.errors import InputError


class Column(NamedTuple):
    """Something that a task looks for in a table."""

    role: str
    setting: str
    usual: tuple[str, ...]
    """Names to look for. The first wins; among the others, a table must have only one."""
    named: str | None = None
    """The user's choice: a name, or a number from 1."""


class Row(NamedTuple):
    location: str
    """As in reviews.csv:41."""
    fields: Mapping[str, Any]
    columns: tuple[str, ...]
    """Of its file: the header, or the fields of the first record."""
    class_names: Mapping[str, Sequence[str]] = {}
    """For the columns of numbers whose schema says what those stand for."""
    number: int = 0
    """Among the records of a table, from 0."""
    word_lines: Sequence[int] = ()
    payload: bytes = b""
    """Of a TFRecord."""

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.location}: {problem}")

    def at_word(self, number: int) -> "Row":
        """In CoNLL's layout, a sentence's later words are on later lines."""
        if not self.word_lines:
            return self
        path, _, _ = self.location.rpartition(":")
        return self._replace(location=f"{path}:{self.word_lines[number]}")

    @property
    def by_itself(self) -> "Row":
        """For columns that the first record of a JSON file may lack."""
        return self._replace(columns=tuple(self.fields))

    def matching(self, column: Column) -> Sequence[str]:
        return _matching(self.columns, column)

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
        if name is not None:
            if name in self.fields:
                return self.fields[name]
            for key, value in self.fields.items():
                if plain(key) == plain(name):
                    return value
        wanted = name or column.named
        missing = f"no column {wanted!r}" if wanted else "no column"
        present = ", ".join(map(repr, list(self.fields)[:20])) or "none"
        raise self.error(
            f"{missing} for the {column.role}; there is {present}. "
            f"Add it, or choose one with --set {column.setting}=NAME."
        )

    def text(self, column: Column) -> str:
        """Null and NaN are what pandas makes of an empty cell."""
        value = self.get(column)
        return "" if value is None or value != value else self.as_text(value, column.role)

    def as_id(self, value: Any, role: str) -> str:
        """A column with gaps makes 3.0 of 3."""
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return self.as_text(value, role).strip()

    def as_text(self, value: Any, role: str) -> str:
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)  # A spreadsheet makes a number of a text such as 1984.
        if isinstance(value, bytes):
            raise self.error(
                f"the {role} is bytes that are not read as text: {value[:30]!r}. "
                "If they are text in a TFRecord, name its encoding with --set data.encoding=NAME."
            )
        if not isinstance(value, str):
            raise self.error(f"the {role} is {json.dumps(value, default=str)[:40]}. Make it text.")
        if value.isascii():
            return value
        if surrogate := re.search("[\ud800-\udfff]", value):
            raise self.error(f"{surrogate[0]!a} is half of a surrogate pair. Repair or remove it.")
        return value


def plain(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


@functools.lru_cache(256)
def _matching(names: tuple[str, ...], column: Column) -> Sequence[str]:
    def among(wanted: Sequence[str]) -> list[str]:
        return [name for name in names if plain(name) in map(plain, wanted)]

    if column.named is None:
        return among(column.usual[:1]) or among(column.usual)
    if column.named in names:
        return [name for name in names if name == column.named]
    if similar := among([column.named]):
        return similar
    if re.fullmatch(r"[1-9]\d{0,5}", column.named):
        number = int(column.named)
        return names[number - 1 : number]
    return []
