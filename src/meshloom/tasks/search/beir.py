"""BEIR's layout: judgements in qrels/SPLIT.tsv, which name the queries and the corpus above them by id."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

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

QUERY_ID = Column("query's id", "", ("query-id", "qid"))
CORPUS_ID = Column("document's id", "", ("corpus-id", "doc-id", "pid"))
RELEVANCE = Column("relevance", "", ("score", "relevance", "label", "rel"))
_WORDS = 1 << 30  # No document is cut into chunks.


def qrels_of(path: str, *, training: bool) -> str:
    """A collection's folder stands for one of its splits. Any other path stays as it is."""
    folder = locate(path) / "qrels"
    files = {file.name.partition(".")[0]: file for file in children(folder)} if path else {}
    if not files:
        return path
    splits = ("train",) if training else ("test", "dev")
    file = next(filter(None, map(files.get, splits)), None)
    require(file, f"{folder} has no {splits[0]} split. Name the file of one: {', '.join(files)}.")
    log.info("Reading %s.", file)
    return str(file)


def is_qrels(row: Row) -> bool:
    return len(row.columns) <= 4 and all(map(row.has, (QUERY_ID, CORPUS_ID, RELEVANCE)))


class Qrels(Table):
    """Judgements, and any part of them, with the files that they refer to."""

    _files: dict[str, list[Path]]
    _reader: ReaderConfig

    @classmethod
    def beside(cls, table: Table, files: Sequence[Path], *, encoding: str | None) -> "Qrels":
        folders = {file.absolute().parent for file in files}
        require(len(folders) == 1, f"{files[-1]}: the judgements are of several collections. Name one.")
        qrels = cls.__new__(cls)
        vars(qrels).update(vars(table))
        qrels._files = {name: _find(name, files[0]) for name in ("queries", "corpus")}
        qrels._reader = ReaderConfig(encoding=encoding)
        content = {name: list(map(digest, paths)) for name, paths in qrels._files.items()}
        qrels.key = table.key and fingerprint(table.key, content)
        qrels.source = fingerprint(table.source, content)
        return qrels

    def corpus(self) -> Iterator[Passage]:
        return self._read("corpus")

    def records(self) -> Iterator[Record]:
        """One for each query that is judged. As in trec_eval, a relevance below 0 is none."""
        judged = defaultdict[str, dict[str, tuple[float, str]]](dict)
        for row in self:
            label = max(read_label(row.get(RELEVANCE), row), 0)
            judged[query_id(row)][row.as_id(row.get(CORPUS_ID), CORPUS_ID.role)] = label, row.location
        wanted = {id_ for documents in judged.values() for id_ in documents}
        queries = {each.id: each.text for each in self._read("queries") if each.id in judged}
        texts = {each.id: each.full_text for each in self.corpus() if each.id in wanted}
        for id_, documents in judged.items():
            location = next(iter(documents.values()))[1]
            self._require(id_, queries, "queries", location)
            for document, (_, where) in documents.items():
                self._require(document, texts, "corpus", where)
            listed = [Document(texts[each], label, each) for each, (label, _) in documents.items()]
            yield Record(location, queries[id_], listed, id=id_)

    def _read(self, name: str) -> Iterator[Passage]:
        seen = set()
        for location, passage in read_passages(self._files[name], self._reader, words=_WORDS):
            require(passage.id not in seen, f"{location}: the id {passage.id!r} comes twice. Remove one.")
            seen.add(passage.id)
            yield passage

    def _require(self, id_: str, texts: dict[str, str], name: str, location: str) -> None:
        require(
            id_ in texts, f"{location}: {self._files[name][0]} has no id {id_!r}. Add it, or remove this row."
        )


def query_id(row: Row) -> str:
    return row.as_id(row.get(QUERY_ID), QUERY_ID.role)


def _find(name: str, qrels: Path) -> list[Path]:
    for folder in qrels.absolute().parents[:2]:
        if found := [each for each in children(folder) if each.name.lower().partition(".")[0] == name]:
            require(len(found) == 1, f"{' and '.join(map(str, found))} could each be the {name}. Keep one.")
            return expand([str(found[0])])
    raise InputError(f"{qrels} has only ids. Put {name}.jsonl in its folder or the one above, as BEIR does.")
