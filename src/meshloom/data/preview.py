"""Counting the records in files and stores, and showing the first few."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshloom.data.store.reader import Store
from meshloom.errors import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import Passage, Source, TableText
from meshloom.readers.formats.tfrecord import Record, TfRecords
from meshloom.readers.rows import plain
from meshloom.readers.tables import TableFile
from meshloom.tokenization.loading import load_stored_tokenizer

_MAX_SHOWN = 2000  # Characters of a document.


def table_or_text(source: Source, config: ReaderConfig) -> Source | TableFile:
    """With no task to say how a file is meant, it is a table if it has more in it than running text."""
    table = TableFile(source.path, config)
    if isinstance(source, TableText) and source.config.format == "jsonl":
        fields = set(map(plain, next(TableFile(source.path, source.config).rows()).fields))
        is_text = fields & {"text", "inputids", "ids"} and "label" not in fields
        return source if is_text or config.text_field else table
    return table if isinstance(source, TableText) or table.format in ("CoNLL", "CSV or TSV") else source


def count(source: Source | TableFile | Path) -> dict[str, Any]:
    """Reads all of a file, and so also checks it. A record of text is a document."""
    if isinstance(source, TableFile):
        return {**_heading(source), "records": sum(1 for _ in source.rows())}
    if not isinstance(source, Source):
        store = Store(source)
        return {**_heading(source), "records": store.documents, "tokens": store.tokens}
    if isinstance(source, TfRecords):
        return {**_heading(source), "records": sum(1 for _ in source.records())}
    records = 0
    lines = 0
    for passage in source.passages():
        records += passage.opens_document
        lines += bool(passage.text)
    return {**_heading(source), "records": records, "lines": lines}


def preview(source: Source | TableFile | Path, *, limit: int) -> dict[str, Any]:
    return {**_heading(source), "records": list(itertools.islice(_records(source), limit))}


def _heading(source: Source | TableFile | Path) -> dict[str, Any]:
    if not isinstance(source, Source | TableFile):
        return {"path": str(source), "format": "prepared store"}
    return {"path": str(source.path), "format": str(source)}


def _records(source: Source | TableFile | Path) -> Iterator[dict[str, Any]]:
    if isinstance(source, TableFile):
        yield from (json.loads(json.dumps(row.fields, default=str)) for row in source.rows())
    elif not isinstance(source, Source):
        yield from _stored_documents(source)
    elif isinstance(source, TfRecords):
        yield from map(_show_record, source.records())
    else:
        yield from _documents(source.passages())


def _stored_documents(folder: Path) -> Iterator[dict[str, Any]]:
    store = Store(folder)
    tokenizer = load_stored_tokenizer(str(folder))
    for starts, stops in store.document_bounds():
        for start, stop in zip(starts, stops, strict=True):
            ids = store.read("tokens", start, min(stop, start + _MAX_SHOWN)).tolist() if start < stop else []
            yield {"text": tokenizer.backend.decode(ids, skip_special_tokens=False)[:_MAX_SHOWN]}


def _documents(passages: Iterator[Passage]) -> Iterator[dict[str, Any]]:
    line = 0
    text = ""
    for passage in passages:
        if passage.opens_document and line:
            yield {"line": line, "text": text}
        if passage.opens_document:
            line = passage.line
            text = (passage.text or " ".join(map(str, passage.ids)))[:_MAX_SHOWN]
        else:
            text = f"{text}\n{passage.text}"[:_MAX_SHOWN]
    yield {"line": line, "text": text}


def _show_record(record: Record) -> dict[str, Any]:
    def readable(value: Any) -> Any:
        return value[:_MAX_SHOWN].decode(errors="backslashreplace") if isinstance(value, bytes) else value

    try:
        features = record.features()
    except InputError:
        features = {}
    if not features:
        return {"bytes": len(record.payload), "payload": readable(record.payload)}
    return {"features": {name: [readable(value) for value in values] for name, values in features.items()}}
