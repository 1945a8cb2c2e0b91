"""Counting the records in files and stores, and showing the first few."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshloom.data.store import Store
from meshloom.errors import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import JsonLines, Source, TableText
from meshloom.readers.encoding import read_lines
from meshloom.readers.rows import plain
from meshloom.readers.tables import TableFile
from meshloom.readers.tfrecord import Record, TfRecords
from meshloom.tokenization.loading import load_tokenizer

_SHOWN = 2000  # Characters of a document.


def as_people_see_it(source: Source, reading: ReaderConfig) -> Source | TableFile:
    """With no task to say how a file is meant, it is a table if it has more in it than running text."""
    table = TableFile(source.path, reading)
    if isinstance(source, JsonLines) and reading.text_field is None:
        _, line = next((n, line) for n, line in read_lines(source.path, source.encoding) if line.strip())
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            fields = set(map(plain, json.loads(line).keys()))
            return table if "label" in fields or not fields & {"text", "inputids", "ids"} else source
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
    records = lines = 0
    for passage in source.passages():
        records = records + passage.opens_document
        lines = lines + bool(passage.text)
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
        store = Store(source)
        tokenizer = load_tokenizer(str(source))
        for starts, stops in store.document_bounds():
            for start, stop in zip(starts, stops, strict=True):
                ids = store.read("tokens", start, min(stop, start + _SHOWN)).tolist() if start < stop else []
                yield {"text": tokenizer.backend.decode(ids, skip_special_tokens=False)[:_SHOWN]}
    elif isinstance(source, TfRecords):
        yield from map(_show_record, source.records())
    else:
        line = 0
        text = ""
        for passage in source.passages():
            if passage.opens_document and line:
                yield {"line": line, "text": text}
            if passage.opens_document:
                line = passage.line
                text = (passage.text or " ".join(map(str, passage.ids)))[:_SHOWN]
            else:
                text = f"{text}\n{passage.text}"[:_SHOWN]
        yield {"line": line, "text": text}


def _show_record(record: Record) -> dict[str, Any]:
    def readable(value: Any) -> Any:
        return value[:_SHOWN].decode(errors="backslashreplace") if isinstance(value, bytes) else value

    try:
        features = record.features()
    except InputError:
        features = {}
    shown = {name: [readable(value) for value in values] for name, values in features.items()}
    return (
        {"features": shown} if shown else {"bytes": len(record.payload), "payload": readable(record.payload)}
    )
