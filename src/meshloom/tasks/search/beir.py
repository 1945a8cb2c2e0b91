"""BEIR's layout: judgements in qrels/SPLIT.tsv, which name the queries and the corpus above them by id."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Column, Row
from meshloom.retrieve.passages import Passage, read_passages
from meshloom.storage.checksums import digest, fingerprint
from meshloom.storage.files import expand
from meshloom.storage.paths import children, locate
from meshloom.tasks.search.records import Document, Record, read_label

log = logging.getLogger(__name__)

_QUERY_ID = Column("query's id", "", ("query-id", "qid"))
_CORPUS_ID = Column("document's id", "", ("corpus-id", "doc-id", "pid"))
_RELEVANCE = Column("relevance", "", ("score", "relevance", "label", "rel"))
_WORDS = 1 << 30  # No document is cut into chunks.


class Judgement(NamedTuple):
    query: str
    document: str
    label: float
    location: str


def qrels_of(path: str, *, training: bool) -> str:
    """A collection's folder, or its qrels/, stands for one of its splits. Any other path stays as it is."""
    folder = locate(path) if locate(path).name == "qrels" else locate(path) / "qrels"
    files = {file.name.partition(".")[0]: file for file in children(folder)} if path else {}
    if not files:
        return path
    splits = ("train",) if training else ("test", "dev")
    file = next(filter(None, map(files.get, splits)), None)
    require(file, f"{folder} has no {splits[0]} split. Name the file of one: {', '.join(files)}.")
    log.info("Reading %s.", file)
    return str(file)


def is_qrels(row: Row) -> bool:
    """Without a header, only the name of the file or its folder can tell."""
    if all(map(str.isdecimal, row.columns)) or row.columns == ("text",):
        is_named = re.search(r"qrel[^/]*(/[^/]*)?$", row.location, re.IGNORECASE)
        return bool(is_named) and len(_cells(row)) in (3, 4)
    return len(row.columns) <= 4 and row.has(_QUERY_ID) and row.has(_CORPUS_ID) and not _has_texts(row)


def read_judgement(row: Row) -> Judgement:
    """TREC's own files have an unused second column. As in trec_eval, a relevance below 0 is none."""
    if row.has(_QUERY_ID):
        if not row.has(_RELEVANCE):
            raise row.error("judgements need a column called score, with 1 for what is relevant. Add it.")
        cells = [row.get(column) for column in (_QUERY_ID, _CORPUS_ID, _RELEVANCE)]
    elif len(cells := _cells(row)) not in (3, 4):
        raise row.error("a judgement is a query's id, a document's id and a relevance. Correct this one.")
    query, document = (_plain_id(row.as_id(cell, "id")) for cell in (cells[0], cells[-2]))
    return Judgement(query, document, max(read_label(cells[-1], row), 0), row.location)


class Qrels(Table):
    """Judgements, and any part of them, with the files that they refer to."""

    def __init__(self, judgements: Table, files: Sequence[Path], *, encoding: str | None) -> None:
        folders = {file.absolute().parent for file in files}
        require(len(folders) == 1, f"{files[-1]}: the judgements are of several collections. Name one.")
        super().__init__(judgements._entry)
        self._files = {name: _find(name, files[0]) for name in ("queries", "corpus")}
        self._reader = ReaderConfig(encoding=encoding)
        content = {name: list(map(digest, paths)) for name, paths in self._files.items()}
        self.key = judgements.key and fingerprint(judgements.key, content)
        self.source = fingerprint(judgements.source, content)

    def corpus(self) -> Iterator[Passage]:
        return self._read("corpus")

    def records(self) -> Iterator[Record]:
        """One for each query that is judged."""
        by_query = defaultdict[str, dict[str, Judgement]](dict)
        for judgement in map(read_judgement, self):
            by_query[judgement.query][judgement.document] = judgement
        wanted = {id_ for judgements in by_query.values() for id_ in judgements}
        queries = {each.id: each.text for each in self._read("queries") if each.id in by_query}
        texts = {each.id: each.full_text for each in self.corpus() if each.id in wanted}
        for query, judgements in by_query.items():
            documents = []
            for _, document, label, location in judgements.values():
                self._require(query, queries, "queries", location)
                self._require(document, texts, "corpus", location)
                documents.append(Document(texts[document], label, document))
            yield Record(location, queries[query], documents, id=query)

    def _read(self, name: str) -> Iterator[Passage]:
        seen = set()
        for location, passage in read_passages(self._files[name], self._reader, words=_WORDS):
            id_ = _plain_id(passage.id)
            require(id_ not in seen, f"{location}: the id {passage.id!r} comes twice. Remove one.")
            seen.add(id_)
            yield Passage(id_, passage.text, passage.title)

    def _require(self, id_: str, texts: dict[str, str], name: str, location: str) -> None:
        require(
            id_ in texts, f"{location}: {self._files[name][0]} has no id {id_!r}. Add it, or remove this row."
        )


def _cells(row: Row) -> list[Any]:
    cells = list(row.fields.values())
    return str(cells[0]).split() if len(cells) == 1 else cells


def _has_texts(row: Row) -> bool:
    return row.has(Column("query", "", ("query", "question")))


def _plain_id(id_: str) -> str:
    """pandas writes 3.0 for 3."""
    return id_.removesuffix(".0") if re.fullmatch(r"\d+\.0", id_) else id_


def _find(name: str, qrels: Path) -> list[Path]:
    for folder in qrels.absolute().parents[:2]:
        if found := [each for each in children(folder) if each.name.lower().partition(".")[0] == name]:
            require(len(found) == 1, f"{' and '.join(map(str, found))} could each be the {name}. Keep one.")
            return expand([str(found[0])])
    raise InputError(f"{qrels} has only ids. Put {name}.jsonl in its folder or the one above, as BEIR does.")
