"""Questions with any number of answers, and their right passages where those are known."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meshloom.data.reading import Reading
from meshloom.data.rows import Column, Row
from meshloom.retrieve.passages import Passage

_QUESTIONS = ("question", "input", "query", "prompt")
_ANSWERS = ("answers", "answer", "output", "long_answer", "completion", "response", "target")
_RIGHT = ("passage_ids", "passage_id", "doc-id-list", "doc_ids", "doc_id", "gold_ids", "gold")
_ID = Column("question's id", "", ("id", "question_id", "q_id"))


@dataclass(frozen=True)
class Question:
    place: str
    text: str
    id: str | None = None
    answers: Sequence[str] = ()
    right: frozenset[str] = frozenset()
    """The ids of passages, or of KILT's pages."""
    right_titles: frozenset[str] = frozenset()
    """Of those pages, for collections such as DPR's, which have no ids of pages."""

    def is_answered_by(self, passage: Passage) -> bool:
        by_page = passage.page in self.right if passage.page else passage.title in self.right_titles
        return by_page or (passage.id in self.right and not self.right_titles)


def read_question(row: Row, reading: Reading, *, labelled: bool) -> Question:
    text = row.text(reading.text_column("question", _QUESTIONS)).strip()
    if not text:
        raise row.error("this question is empty. Write it, or remove the record.")
    id_ = next((row.fields[name] for name in _ID.usual if row.fields.get(name) is not None), None)
    id_ = None if id_ is None else row.as_text(id_, _ID.role)
    if not labelled:
        return Question(row.place, text, id_)
    outputs = _items(row, reading.label_column("answers", _ANSWERS))
    pages = [page for each in outputs if isinstance(each, dict) for page in _listed(each.get("provenance"))]
    named = _items(row, reading.pair_column("ids of the right passages", _RIGHT), split=True)
    return Question(
        row.place,
        text,
        id_,
        answers=list(_texts(row, outputs, "answer", "text")),
        right=frozenset([*_texts(row, named, "id", "doc_id"), *_texts(row, pages, "wikipedia_id")]),
        right_titles=frozenset(_texts(row, pages, "title")),
    )


def _items(row: Row, column: Column, *, split: bool = False) -> list[Any]:
    """What a record lists in a column, which any record may lack. A cell may hold a list as JSON."""
    own = Row(row.place, row.fields, tuple(row.fields))
    value = own.get(column) if own.has(column) or (column.named and not row.has(column)) else None
    if isinstance(value, str) and value.lstrip().startswith('["'):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value.split(",") if split and isinstance(value, str) else _listed(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _texts(row: Row, items: Sequence[Any], *keys: str) -> Iterator[str]:
    """Each item is a text, or holds some under one of the keys. Empty ones do not count."""
    for item in items:
        inside = next((item[key] for key in keys if key in item), None) if isinstance(item, dict) else item
        yield from filter(None, (row.as_text(each, keys[0]).strip() for each in _listed(inside)))
