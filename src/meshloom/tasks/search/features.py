"""Reading queries with their documents, from tables or from BEIR's files."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from meshloom.data.corpus import DataConfig
from meshloom.data.table import Table
from meshloom.models.config import Head
from meshloom.readers.rows import Column, Row
from meshloom.retrieve.index import Index
from meshloom.retrieve.retriever import Retriever, probes_for
from meshloom.storage.files import expand
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.search.beir import Qrels, is_qrels, qrels_of, query_id
from meshloom.tasks.search.config import SearchConfig
from meshloom.tasks.search.mining import with_mined
from meshloom.tasks.search.records import Columns, Record, find_columns, read_record, usual_columns
from meshloom.tasks.shared.faults import usable
from meshloom.tasks.task import Features, Mode, Records
from meshloom.tokenization.tokenizer import Tokenizer

C = TypeVar("C", bound=SearchConfig)


class SearchFeatures(Features[C]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return usual_columns(data)

    def columns(self, row: Row) -> Sequence[Column] | None:
        return None if is_qrels(row) else self.find_columns(row).all

    def find_columns(self, row: Row) -> Columns:
        return find_columns(row, self.data, self.config.negative_fields)

    def read(self, data: DataConfig, mode: Mode) -> Table:
        paths = tuple(qrels_of(path, training=mode == "train") for path in data.paths)
        table = self.table(replace(data, paths=paths), mode)
        return Qrels.beside(table, expand(paths), encoding=data.encoding) if is_qrels(table[0]) else table

    def groups(self, table: Table) -> np.ndarray:
        """A query that was trained on says little of a model."""
        if isinstance(table, Qrels):
            queries = (query_id(row) for row in table)
        else:
            queries = (row.text(columns.query) for row, columns in self.with_columns(table))
        return np.fromiter(map(text_hash, queries), np.uint64, len(table))

    def texts(self, table: Table) -> Iterator[str]:
        for record in self.records(table, Counter()):
            yield from (record.query, *(each.text for each in record.documents))

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        config = self.config
        is_folder = config.encoder and locate(config.encoder).exists()
        encoder = absolute(config.encoder or "") if is_folder else config.encoder
        return self.with_config(
            replace(config, index=config.index and absolute(config.index), encoder=encoder)
        )

    def with_columns(self, table: Table) -> Iterator[tuple[Row, Columns]]:
        """The first row of each kind decides."""
        by_names: dict[tuple[str, ...], Columns] = {}
        for row in table:
            names = tuple(row.fields)
            if names not in by_names:
                by_names[names] = self.find_columns(row)
            yield row, by_names[names]

    def records(self, table: Table, notes: Counter[str]) -> Iterator[Record]:
        if isinstance(table, Qrels):
            return table.records()
        columns = (each for _, each in self.with_columns(table))
        found = usable(table, lambda row: read_record(row, next(columns)), self.data, notes)
        return (record for _, record in found)

    def training_records(self, table: Table, notes: Counter[str]) -> Iterator[Record]:
        if self.retriever is None:
            yield from self.records(table, notes)
            return
        yield from with_mined(list(self.records(table, notes)), self.retriever, self.config, notes)
        self.retriever.release()

    def described(self, table: Table) -> str:
        """Where the texts come from, for a summary."""
        if isinstance(table, Qrels):
            return ""
        first = table[0]
        names = [first.by_itself.find(column) for column in self.find_columns(first).all]
        return f" from the columns {', '.join(repr(name) for name in names[:6] if name)}"

    @functools.cached_property
    def retriever(self) -> Retriever | None:
        config = self.config
        if config.index is None:
            return None
        return Retriever(
            Index.open(config.index),
            encoder=config.encoder,
            probes=probes_for(config.index, config.search, config.probes),
            layout=self.layout,
            cache=self.cache,
        )


def text_hash(text: str | bytes) -> int:
    content = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
