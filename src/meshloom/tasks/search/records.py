"""A table's row as a query with its documents: a pair, a triplet, or lists, with labels or without."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Column, Row, plain
from meshloom.tasks.shared.faults import Unlabelled
from meshloom.tasks.shared.labels import label_cell, list_in, normalize_label

log = logging.getLogger(__name__)

_QUERIES = ("query", "anchor", "question", "sentence1", "question1", "text1", "text_a", "sent0", "#1 String")
_DOCUMENTS = (
    *("positive", "positives", "pos", "positive_passages", "positive_ctxs"),
    *("document", "documents", "doc", "docs", "passage", "passages", "context", "answer", "text", "sentence"),
    *("sentence2", "question2", "text2", "text_b", "sent1", "#2 String"),
)
_LABELS = (
    *("label", "labels", "score", "scores", "relevance", "relevant", "is_relevant", "rating"),
    *("similarity", "similarity_score", "is_duplicate", "Quality"),
)
TITLE = Column("title", "", ("title",))
_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?(passages|ctxs|docs|documents)?\d*")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MAX_LABEL = 1e9
_NO_LABEL = re.compile(r"(?i)(id|idx|index)$|^unnamed")


class Incomplete(Unlabelled):
    kind = "without a query or a document"


class Document(NamedTuple):
    text: str
    label: float
    """Above 0 if it is relevant."""
    id: str = ""


class Record(NamedTuple):
    location: str
    query: str
    documents: Sequence[Document]
    is_judgement: bool = False
    """Whether it labels one document, so that other rows may have the rest of the query's."""
    id: str = ""
    """Of the query."""


class Columns(NamedTuple):
    query: Column
    document: Column
    label: Column | None
    negatives: tuple[Column, ...]
    title: Column | None
    """Of the document."""

    @property
    def all(self) -> list[Column]:
        return [self.query, self.document, *filter(None, [self.title, self.label]), *self.negatives]


def usual_columns(data: ReaderConfig) -> tuple[Column, Column, Column]:
    return (
        data.text_column("query", _QUERIES),
        data.pair_column("document", _DOCUMENTS),
        data.label_column("label, if any", _LABELS),
    )


def find_columns(row: Row, data: ReaderConfig, negative_fields: Sequence[str]) -> Columns:
    """Without a header, a query and a document are followed by a label, or by negatives."""
    query, document, label = usual_columns(data)
    label = label._replace(role="label")
    names = negative_fields or [name for name in row.by_itself.columns if _NEGATIVES.fullmatch(plain(name))]
    if all(map(str.isdecimal, row.columns)) and not (query.named or document.named):
        query = query._replace(named="1")
        document = document._replace(named="2")
        if not (label.named or negative_fields):
            has_label = len(row.columns) == 3 and _number(str(row.fields["3"])) is not None
            label = label._replace(named="3" if has_label else None)
            names = () if has_label else row.columns[2:]
    negatives = tuple(Column("negatives", "task.negative_fields", (), name) for name in names)
    is_labelled = not negatives and (label.named or row.has(label))
    has_title = row.has(TITLE) and not (
        negatives or {*row.matching(TITLE)} & {*row.matching(query), *row.matching(document)}
    )
    return Columns(query, document, label if is_labelled else None, negatives, TITLE if has_title else None)


def check_columns(sample: Sequence[Row], columns: Columns) -> None:
    """Ids in place of texts, and labels that are not read, would give scores that look right."""

    def holds_numbers(name: str) -> bool:
        return all(_number(str(row.fields.get(name))) is not None for row in sample)

    first = sample[0]
    for column in (columns.query, columns.document):
        name = first.find(column)
        if (
            name
            and len(sample) > 1
            and all(re.fullmatch(r"[\d.]+", str(row.fields.get(name))) for row in sample)
        ):
            raise first.error(
                f"the column {name!r} has numbers, where each {column.role} is a text. Choose another with "
                f"--set {column.setting}=NAME. Judgements by id need the header query-id, corpus-id, score."
            )
    if columns.label is None:
        names = [x for x in first.columns if holds_numbers(x) and not _NO_LABEL.search(x)]
        if names:
            log.warning(
                "%s: %s is not read, so every document but the negatives counts as relevant. If it has "
                "the labels, add --set data.label_field=NAME.",
                first.location,
                ", ".join(map(repr, names[:5])),
            )


def read_record(row: Row, columns: Columns, *, labelled: bool = True) -> Record:
    """Without `labelled`, an empty text is a text like any other."""
    query = row.text(columns.query)
    cell = row.get(columns.document)
    texts = _texts(row, cell, columns.document.role)
    if columns.title and not is_list(cell) and texts[0].strip():
        texts = [f"{row.text(columns.title)} {texts[0]}".strip()]
    negatives = [
        Document(text, 0)
        for column in columns.negatives
        for text in _texts(row, label_cell(row, column), "negative")
        if text.strip() or not labelled
    ]
    if not labelled:
        return Record(row.location, query, [*(Document(text, 0) for text in texts), *negatives])
    if not (query.strip() and texts and all(map(str.strip, texts))):
        raise Incomplete(f"{row.location}: {'a document' if query.strip() else 'the query'} is empty.")
    if columns.label is None:
        return Record(row.location, query, [*(Document(text, 1) for text in texts), *negatives])
    labels = _labels(row, columns.label)
    if len(labels) != len(texts):
        raise row.error(f"this has {len(texts)} documents and {len(labels)} labels. Give one for each.")
    return Record(row.location, query, list(map(Document, texts, labels)), is_judgement=not is_list(cell))


def is_list(cell: Any) -> bool:
    return _items(cell) is not None


def _items(cell: Any) -> list[Any] | None:
    """A cell of a CSV may hold a list of texts as JSON or pandas writes it."""
    if isinstance(cell, str) and (items := list_in(cell.strip())) is not None:
        return items if all(isinstance(item, str | dict) for item in items) else None
    return cell if isinstance(cell, list) else None


def _texts(row: Row, cell: Any, role: str) -> list[str]:
    def text(item: Any) -> str:
        if isinstance(item, dict) and "text" in item:  # As DPR and Tevatron have them.
            return f"{text(item.get('title'))} {text(item['text'])}".strip()
        return "" if item is None or item != item else row.as_text(item, role)

    items = _items(cell)
    return list(map(text, [cell] if items is None else items))


def _labels(row: Row, column: Column) -> list[float]:
    if len(names := row.class_names.get(row.find(column) or "", ())) > 2:
        raise row.error(f"the labels are classes ({', '.join(names[:5])}), and not amounts. Use `classify`.")
    cell = label_cell(row, column)
    items = list_in(cell.strip()) if isinstance(cell, str) else cell
    return [read_label(item, row) for item in (items if isinstance(items, list) else [cell])]


def read_label(value: Any, row: Row) -> float:
    label = normalize_label(value, row)
    number = _number(label)
    if number is None:
        raise row.error(
            f"the label {label[:40]!r} is not a number. Give 1 or 0 for whether the document is relevant, "
            f"or a score below {_MAX_LABEL:,.0f}."
        )
    return number


def _number(text: str) -> float | None:
    try:
        number = _FLAGS.get(text.strip().lower(), math.nan)
        number = float(text.replace(",", ".")) if math.isnan(number) else number
    except ValueError:
        return None
    return number if abs(number) < _MAX_LABEL else None
