"""Entities as spans of characters, as doccano, Prodigy and Label Studio write them."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.readers.cells import from_cell
from meshloom.readers.rows import Column, Row
from meshloom.tasks.shared.faults import (
    NoMatch,
    Rejected,
    SkippedLabel,
    Unlabelled,
    WrongOffset,
    nearest_match,
)
from meshloom.tasks.shared.labels import normalize_label
from meshloom.tasks.tag.words import Sentence, word_columns

_SPANS = ("spans", "entities", "label", "labels", "annotations", "ner")


class Span(NamedTuple):
    start: int
    end: int
    label: str


def span_columns(data: DataConfig) -> tuple[Column, Column]:
    return data.text_column("text", ("text", "sentence", "content")), data.label_column("spans", _SPANS)


def flattened(row: Row) -> Row:
    """Label Studio has a task's text under `data`, and its spans in the last of its annotations."""
    inner = row.fields.get("data")
    is_task = "annotations" in row.fields or row.fields.keys().isdisjoint(["text", "tokens", "words"])
    if not (isinstance(inner, dict) and is_task):
        return row
    done = [each for each in row.fields.get("annotations") or [] if isinstance(each, dict)]
    done = [each for each in done if not each.get("was_cancelled")]
    spans = None
    with contextlib.suppress(LookupError, TypeError):
        spans = [each["value"] for each in done[-1]["result"] if "start" in each.get("value", ())]
    fields = {"id": row.fields.get("id"), **inner, "spans": spans}
    return row._replace(fields=fields, columns=tuple(fields))


def has_spans(row: Row, data: DataConfig) -> bool:
    """Whether it is raw text with a list of spans, which Prodigy leaves out if there are none."""
    text_column, column = span_columns(data)
    own = row.by_itself
    if data.is_legacy or not any(isinstance(row.fields[name], str) for name in own.matching(text_column)):
        return False
    if any(_are_tags(_parsed(row.fields[name])) for name in own.matching(word_columns(data)[1])):
        return False
    values = [_parsed(row.fields[name]) for name in own.matching(column)]
    if not values or values == [None]:
        return "spans" in row.columns or row.fields.get("answer") in ("accept", "reject", "ignore")
    return any(isinstance(each, list) and not _are_tags(each) for each in values)


def _are_tags(value: Any) -> bool:
    return bool(value) and (
        isinstance(value, str) or (isinstance(value, list) and isinstance(value[0], str | int))
    )


def read_spans(row: Row, data: DataConfig, notes: Counter[str]) -> list[Span]:
    text_column, column = span_columns(data)
    own = row.by_itself
    text = own.text(text_column)
    if row.fields.get("answer") in ("reject", "ignore"):
        raise Rejected
    items = _parsed(own.get(column)) if own.has(column) else []
    if items is None:
        raise Unlabelled(f"{row.location}: the spans are missing.")
    spans = [_located(item, text, row, data, notes) for item in items]
    if not set(data.skip_labels).isdisjoint(span.label for span in spans):
        raise SkippedLabel
    return spans


def to_tags(spans: Iterable[Span], sentence: Sentence, notes: Counter[str]) -> list[str]:
    """In IOB2. A span takes each word that it touches, and of two that overlap, the longer wins."""
    starts, ends = np.reshape(sentence.offsets, (-1, 2)).T
    tags = ["O" for _ in sentence.words]
    is_widened = False
    is_dropped = False
    for span in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        words = np.flatnonzero((ends > span.start) & (starts < span.end)).tolist()
        if not words or any(tags[number] != "O" for number in words):
            is_dropped = True
            continue
        is_widened |= bool(starts[words[0]] < span.start or ends[words[-1]] > span.end)
        for number in words:
            tags[number] = f"{'B' if number == words[0] else 'I'}-{span.label}"
    notes["with a span that is widened to whole words"] += is_widened
    notes["with a span that is left out, as it overlaps a longer one or has no word"] += is_dropped
    return tags


def _parsed(value: Any) -> Any:
    """A CSV has a list as JSON, or as Python writes it."""
    if not (isinstance(value, str) and re.match(r"\s*\[\s*[\[{(\]]", value)):
        return value
    items = from_cell(value)
    if not isinstance(items, list):
        return value
    return [list(item) if isinstance(item, tuple) else item for item in items]


def _located(item: Any, text: str, row: Row, data: DataConfig, notes: Counter[str]) -> Span:
    quoted = item.get("text") if isinstance(item, dict) else None
    start, end, label = _parts(item, row)
    if isinstance(quoted, str) and quoted and text[start:end] != quoted:
        moved = nearest_match(text, quoted, max(start, 0))
        if moved is None:
            raise NoMatch(f"{row.location}: the span {quoted[:60]!r} is not in its text.")
        if data.wrong_offsets != "nearest":
            raise WrongOffset(
                f"{row.location}: at {start} the text has {text[start:end][:60]!r}, not {quoted[:60]!r}."
            )
        notes["offsets moved to the nearest match"] += 1
        start = moved
        end = moved + len(quoted)
    if not 0 <= start < end <= len(text):
        raise NoMatch(
            f"{row.location}: the span from {start} to {end} is not in a text of {len(text)} characters."
        )
    return Span(start, end, normalize_label(label, row))


def _parts(item: Any, row: Row) -> tuple[int, int, Any]:
    def first(*keys: str) -> Any:
        return next((item[key] for key in keys if item.get(key) is not None), None)

    parts: Sequence[Any] = item if isinstance(item, list) else ()
    if isinstance(item, dict):
        parts = first("start", "start_offset"), first("end", "end_offset"), first("label", "labels", "type")
    if len(parts) != 3 or not all(type(offset) is int for offset in parts[:2]):
        raise row.error(f"the span {str(item)[:60]} needs a start, an end and a label. Repair it.")
    start, end, label = parts
    return start, end, label[0] if isinstance(label, list) and len(label) == 1 else label
