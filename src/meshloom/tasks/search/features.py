"""Reading queries with their documents, from tables or from BEIR's files."""

import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.table import Table, read_rows
from meshloom.models.config import Head
from meshloom.notices import held_notices
from meshloom.readers.rows import Column, Row
from meshloom.retrieve.index import Index
from meshloom.retrieve.retriever import Retriever, probes_for
from meshloom.storage.files import expand, require_data
from meshloom.storage.paths import absolute, absolute_if_there
from meshloom.tasks.features import Features, Mode, Records
from meshloom.tasks.search.beir import Qrels, is_qrels, qrels_of, read_judgement
from meshloom.tasks.search.config import SearchConfig
from meshloom.tasks.search.records import (
    Columns,
    Record,
    check_columns,
    find_columns,
    read_record,
    usual_columns,
)
from meshloom.tasks.shared.faults import usable
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

C = TypeVar("C", bound=SearchConfig)


class SearchFeatures(Features[C]):
    reading_settings = ("negative_fields", "index", "encoder", "search", "probes", "candidates")

    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return usual_columns(data)

    def columns(self, row: Row) -> Sequence[Column] | None:
        return None if is_qrels(row) else self.find_columns(row).all

    def find_columns(self, row: Row) -> Columns:
        return find_columns(row, self.data, self.config.negative_fields)

    def rows(self, data: DataConfig, mode: Mode) -> Iterator[Row]:
        """A first row of short sentences would pass for a header."""
        with held_notices():
            first = next(super().rows(data, mode))
        words = [len(name.split()) for name in first.columns]
        if data.header is None and min(words, default=0) > 1 and max(words) > 3 and not data.text_field:
            log.warning("%s has no header. If it has, use --set data.header=true.", data.paths[0])
            data = replace(data, header=False)
        return super().rows(data, mode)

    def read(self, data: DataConfig, mode: Mode) -> Table:
        paths = tuple(qrels_of(path, training=mode == "train") for path in data.paths)
        table = self.table(replace(data, paths=paths), mode)
        if is_qrels(table[0]):
            return Qrels(table, expand(paths), encoding=data.encoding)
        for sample in table.first_of_each_kind():
            check_columns(sample, self.find_columns(sample[0]))
        return table

    def groups(self, table: Table) -> np.ndarray:
        """A query that was trained on says little of a model."""
        if isinstance(table, Qrels):
            queries = (read_judgement(row).query for row in table)
        else:
            queries = (row.text(columns.query) for row, columns in self.with_columns(table))
        return np.fromiter(map(text_hash, queries), np.uint64, len(table))

    def texts(self, table: Table) -> Iterator[str]:
        for record in self.records(table, Counter()):
            yield from (record.query, *(each.text for each in record.documents))

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        index = self.config.index and absolute(self.config.index)
        encoder = self.config.encoder and absolute_if_there(self.config.encoder)
        return self.with_config(replace(self.config, index=index, encoder=encoder))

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

    def labels(self, table: Table) -> Iterator[float]:
        return (document.label for record in self.records(table, Counter()) for document in record.documents)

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


def has_queries(paths: Sequence[str], data: DataConfig) -> bool:
    """Whether the data is plainly of searches, and not of any other pairs of texts."""
    require_data(paths)
    with held_notices():
        row = next(read_rows([qrels_of(paths[0], training=False)], data))
    return is_qrels(row) or (row.has(Column("query", "", ("query",))) and row.has(usual_columns(data)[1]))


def text_hash(text: str | bytes) -> int:
    content = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
