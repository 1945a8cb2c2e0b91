"""Questions with any number of answers, and their right passages where those are known."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meshloom.readers.cells import from_cell
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Column, Row, plain
from meshloom.retrieve.passages import Passage

_QUESTIONS = ("question", "input", "query", "prompt")
_ANSWERS = ("answers", "answer", "output", "long_answer", "completion", "response", "target")
_GOLD = ("passage_ids", "passage_id", "doc-id-list", "doc_ids", "doc_id", "gold_ids", "gold")
_IDS = ("id", "question_id", "q_id")


@dataclass(frozen=True)
class Question:
    location: str
    text: str
    id: str | None = None
    answers: Sequence[str] = ()
    gold_ids: frozenset[str] = frozenset()
    """The ids of passages, or of KILT's pages."""
    gold_titles: frozenset[str] = frozenset()
    """Of those pages, for collections such as DPR's, which have no ids of pages."""

    def is_answered_by(self, passage: Passage) -> bool:
        by_page = passage.page in self.gold_ids if passage.page else passage.title in self.gold_titles
        return by_page or (passage.id in self.gold_ids and not self.gold_titles)


def rag_columns(reader_config: ReaderConfig) -> tuple[Column, Column, Column]:
    return (
        reader_config.text_column("question", _QUESTIONS),
        reader_config.label_column("answers", _ANSWERS),
        reader_config.pair_column("ids of the right passages", _GOLD),
    )


def read_question(row: Row, reader_config: ReaderConfig, *, labelled: bool) -> Question:
    question_column, answers_column, gold_column = rag_columns(reader_config)
    text = row.text(question_column).strip()
    if not text and labelled:
        raise row.error("this question is empty. Write it, or remove the record.")
    ids = [value for usual in _IDS for name, value in row.fields.items() if plain(name) == plain(usual)]
    ids = [reader_config.id_of(row)] if reader_config.id_field else [*ids, reader_config.id_of(row)]
    id_ = next((row.as_id(value, "question's id") for value in ids if value is not None), None)
    if not labelled:
        return Question(row.location, text, id_)
    outputs = _items(row, answers_column)
    pages = [page for each in outputs if isinstance(each, dict) for page in _listed(each.get("provenance"))]
    named = _items(row, gold_column, split=True)
    return Question(
        row.location,
        text,
        id_,
        answers=list(_texts(row, outputs, "answer", "text")),
        gold_ids=frozenset([*_texts(row, named, "id", "doc_id"), *_texts(row, pages, "wikipedia_id")]),
        gold_titles=frozenset(_texts(row, pages, "title")),
    )


def _items(row: Row, column: Column, *, split: bool = False) -> list[Any]:
    """What a record lists in a column, which any record may lack. A cell may hold a list as text."""
    own = row.by_itself
    value = own.get(column) if own.has(column) or (column.named and not row.has(column)) else None
    if isinstance(value, str) and re.match(r"""\s*\[\s*['"\]]""" if not split else r"\s*\[", value):
        value = from_cell(value)
    return value.split(",") if split and isinstance(value, str) else _listed(value)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _texts(row: Row, items: Sequence[Any], *keys: str) -> Iterator[str]:
    """Each item is a text, or holds some under one of the keys. Empty ones do not count."""
    for item in items:
        inside = next((item[key] for key in keys if key in item), None) if isinstance(item, dict) else item
        yield from filter(None, (row.as_id(each, keys[0]) for each in _listed(inside)))
