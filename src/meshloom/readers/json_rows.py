"""Tables in JSON: an object on each line, a list of objects, columns, or SQuAD's nested articles."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, require
from meshloom.readers.rows import Row
from meshloom.storage.files import suffix

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,]")


def read_json(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    return _rows(_records(path, "\n".join(lines)))


def stream_json(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    """For a file that is too large to hold, in which no record may span lines."""
    numbered = enumerate((line.strip().removeprefix("[").removesuffix("]") for line in lines), start=1)
    return _rows(found for number, line in numbered for found in _values(path, line, 0, first_line=number))


def _rows(records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    columns: tuple[str, ...] | None = None
    for location, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{location}: {json.dumps(record)[:40]} is not a JSON object. Make each record one."
            )
        columns = tuple(record) if columns is None else columns
        yield Row(location, record, columns)


def _records(path: Path, text: str) -> Iterable[tuple[str, Any]]:
    start = len(text) - len(text.lstrip())
    end = len(text.rstrip())
    if text[start] == "[":
        if text[end - 1] != "]":
            last = text.count("\n", 0, end) + 1
            raise InputError(f"{path}:{last}: not valid JSON, as the list never ends. Write the file again.")
        return _values(path, text[: end - 1], start + 1)
    values = list(_values(path, text, start))
    is_wrapped = (
        len(values) == 1 and isinstance(values[0][1], dict) and suffix(path) not in ("jsonl", "ndjson")
    )
    return _unwrap(path, *values[0]) if is_wrapped else values


def _values(path: Path, text: str, start: int, *, first_line: int = 1) -> Iterator[tuple[str, Any]]:
    """One after another, each with the line on which it starts."""
    line = first_line
    previous_start = 0
    end = start
    while opening := _VALUE_START.search(text, end):
        start = opening.start()
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause: object = error
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}, at line {first_line + error.lineno - 1}, column {error.colno}"
            raise InputError(f"{path}:{line}: not valid JSON ({cause}). Repair this record.") from None
        yield f"{path}:{line}", value


def _unwrap(path: Path, location: str, wrapper: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """The records of a file that is one object."""
    lists = [
        value for value in wrapper.values() if isinstance(value, list) and value and type(value[0]) is dict
    ]
    if len(lists) == 1 and "paragraphs" in lists[0][0]:
        return _questions(path, lists[0])
    if len(lists) == 1 and not {"answers", "output", "wikipedia_id"} & set(wrapper):
        return ((f"{path}: record {number}", record) for number, record in enumerate(lists[0], start=1))
    if wrapper and all(isinstance(column, dict) for column in wrapper.values()):
        return _from_columns(path, wrapper)
    return [(location, wrapper)]


def _from_columns(path: Path, columns: dict[str, dict[str, Any]]) -> Iterable[tuple[str, Any]]:
    """As pandas writes by default."""
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    require(
        len(keys) * len(columns) <= 100 * sum(map(len, columns.values())),
        f"{path}: this object is not a table, as its parts share few keys. Write a record on each line.",
    )
    return (
        (f"{path}: record {key!r}", {name: column.get(key) for name, column in columns.items()})
        for key in keys
    )


def _questions(path: Path, articles: list[Any]) -> Iterator[tuple[str, Any]]:
    for number, article in enumerate(articles, start=1):
        try:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    location = f"{path}: article {number}, question {question.get('id')!r}"
                    yield location, {**question, "context": paragraph["context"]}
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}: article {number} is not as in SQuAD ({error!r}). It needs paragraphs, each with "
                "context and qas."
            ) from None
