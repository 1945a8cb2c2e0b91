"""Tables in JSON: an object on each line, a list of objects, columns, or SQuAD's nested articles."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.errors import InputError, require
from meshloom.readers.rows import Row
from meshloom.readers.text import take
from meshloom.storage.files import suffix

MAX_VALUE = 1 << 31
_TOO_LARGE = f"this value is over the limit of {MAX_VALUE:,} characters. Write a record on each line."
_LF = "\n"
_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,]")


def read_json(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """`lines` have their line breaks."""
    records = _values(path, lines)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and head[0].is_whole_file and suffix(path) not in ("jsonl", "ndjson"):
        found = _unwrap(path, head[0].location, head[0].value)
    else:
        found = ((each.location, each.value) for each in itertools.chain(head, records))
    columns: tuple[str, ...] | None = None
    for location, record in found:
        if not isinstance(record, dict):
            raise InputError(
                f"{location}: {json.dumps(record)[:40]} is not a JSON object. Make each record one."
            )
        columns = tuple(record) if columns is None else columns
        yield Row(location, record, columns)


class _Value(NamedTuple):
    location: str
    value: Any
    is_whole_file: bool
    """Whether it may be: it is an object, and not in a list."""


def _values(path: Path, lines: Iterator[str]) -> Iterator[_Value]:
    """One after another, or the items of a list. Only the one that is being read is held."""
    text = ""
    start = 0
    line = 1  # Of `start`.
    last_line = 1
    state = "new"
    while True:
        opening = _VALUE_START.search(text, start)
        end = opening.start() if opening else len(text)
        line += text.count("\n", start, end)
        start = end
        if not opening:
            text = next(lines, "")
            start = 0
            if not text:
                break
            continue
        last_line = line
        if (state, opening[0]) in (("new", "["), ("in a list", "]")):
            state = "in a list" if state == "new" else "values"
            start += 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if _is_cut_off(error) and (more := take(lines, len(text) - start)):
                text = "".join([text[start:], *more])
                start = 0
                require(len(text) <= MAX_VALUE, f"{path}:{line}: {_TOO_LARGE}")
                continue
            cause: object = error
            if isinstance(error, json.JSONDecodeError):
                cause = (
                    f"{error.msg}, at line {line + text.count(_LF, start, error.pos)}, column {error.colno}"
                )
            raise InputError(f"{path}:{line}: not valid JSON ({cause}). Repair this record.") from None
        yield _Value(f"{path}:{line}", value, state == "new" and isinstance(value, dict))
        state = "values" if state == "new" else state
        line += text.count("\n", start, end)
        start = end
    require(state != "new", f"{path}: the file is empty. Remove it, or write it again.")
    require(
        state != "in a list", f"{path}:{last_line}: not valid JSON, as the list never ends. Write it again."
    )


def _is_cut_off(error: Exception) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos == len(error.doc) or error.msg.startswith("Unterminated")


def _unwrap(path: Path, location: str, wrapper: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """The records of a file that is one object."""
    lists = [
        value for value in wrapper.values() if isinstance(value, list) and value and type(value[0]) is dict
    ]
    if len(lists) == 1 and "paragraphs" in lists[0][0]:
        return _questions(path, lists[0])
    if len(lists) == 1 and not {"answers", "output", "wikipedia_id"} & set(wrapper):
        return ((f"{path}: record {number}", record) for number, record in enumerate(lists[0], start=1))
    if wrapper.keys() - {"index"} == {"columns", "data"}:
        return _from_split(path, wrapper["columns"], wrapper["data"])
    if wrapper and all(isinstance(column, dict) for column in wrapper.values()):
        if all(map(str.isdecimal, wrapper)) and not any(map(str.isdecimal, next(iter(wrapper.values())))):
            return (
                (f"{path}: record {key!r}", record) for key, record in wrapper.items()
            )  # pandas' "index".
        return _from_columns(path, wrapper)
    return [(location, wrapper)]


def _from_split(path: Path, columns: Any, rows: Any) -> Iterator[tuple[str, Any]]:
    """As pandas writes with orient="split"."""
    try:
        for number, row in enumerate(rows, start=1):
            yield f"{path}: record {number}", dict(zip(map(str, columns), row, strict=True))
    except (TypeError, ValueError):
        raise InputError(
            f"{path}: each row in `data` needs a value for each of the `columns`. Repair it."
        ) from None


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
