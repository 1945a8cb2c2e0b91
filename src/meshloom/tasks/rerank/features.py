"""From queries and documents to pairs, each of which the model reads as one text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from meshloom.data.grouping import grouped
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.pretrained.sentence.cross_encoder import with_activation
from meshloom.retrieve.inputs import encode_pairs
from meshloom.retrieve.retriever import Retriever
from meshloom.storage.cache import Entry
from meshloom.storage.checksums import fingerprint
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.rerank.config import RerankConfig
from meshloom.tasks.search.beir import is_qrels
from meshloom.tasks.search.features import SearchFeatures, text_hash
from meshloom.tasks.search.lists import Groups, Lists, blank_list_row
from meshloom.tasks.search.mining import retrieved, with_mined
from meshloom.tasks.search.records import Record, is_list, read_record
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.preview import SpanLabel
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tokenization.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class HeldOutPairs(Dataset):
    by_query: Groups
    """The numbers of each query's pairs, with each document once."""
    missed: Groups | None
    """With an index, the numbers among `missed_labels` of the documents that it did not find."""
    missed_labels: np.ndarray


class RerankFeatures(SearchFeatures[RerankConfig]):
    def starting_from(self, files: KeptFiles) -> Self:
        return replace(self, kept_files=with_activation(files, self.config.activation))

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        resolved = super().resolve(records, tokenizer, head)
        if self.config.max_label:
            return resolved

        def decide() -> RerankConfig:
            return replace(resolved.config, max_label=max(max(self.labels(records), default=1), 1))

        return resolved.with_decided(records, None, decide)

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        if mode == "predict":
            return self._to_score(records, tokenizer)
        source = self.retriever and self.retriever.fingerprint
        entry, notes = self.tokenised(records, tokenizer, mode, self._write, key=source)
        pairs = Sequences(entry, length=self.data.length)
        location = records[0].location
        require(len(pairs), f"{location}: every record is left out. Check the columns.")
        labels = pairs.labels
        require(
            np.ptp(labels) > 0 or (mode == "eval" and self.retriever),
            f"{location}: all documents have the same label, so there is nothing to rank. Give negatives or "
            "labels, or an --index to take other documents from.",
        )
        keys = entry.rows("keys", np.uint64, (2,))[:]
        names, queries = np.unique(keys[:, 0], return_inverse=True)
        distinct = _distinct(keys, labels)
        hashed = fingerprint(pairs.fingerprint, entry.facts["keys"])
        summary = f"{len(pairs):,} pairs of {len(names):,} queries{self.described(records)}"
        if mode == "train" and self.config.loss == "binary":
            return Dataset(pairs, hashed, summary, notes=notes)
        if mode == "train":
            lists = self._lists(pairs, queries, distinct, notes)
            return Dataset(lists, hashed, f"{len(lists):,} lists, of {summary}", notes=notes)
        missed_labels = entry.array("missed_labels", float)
        of_missed = np.searchsorted(names, entry.array("missed_queries", np.uint64))
        answered = np.union1d(queries[labels > 0], of_missed[missed_labels > 0])
        notes["queries with nothing relevant, which score 0"] += len(names) - len(answered)
        return HeldOutPairs(
            pairs,
            hashed,
            summary,
            references=labels.tolist(),
            notes=notes,
            by_query=Groups(queries[distinct], distinct, count=len(names)),
            missed=Groups(of_missed, np.arange(len(of_missed)), count=len(names)) if self.retriever else None,
            missed_labels=missed_labels,
        )

    def blank_row(self) -> Batch:
        return blank_list_row(self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return dict.fromkeys(range(len(row.token_ids())), SpanLabel(f"{row.labels[0]:g}"))

    def _write(
        self, entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]
    ) -> None:
        def candidates(records: Iterator[Record], retriever: Retriever) -> Iterator[Record]:
            for record, missed in retrieved(records, retriever, count=self.config.candidates):
                entry.append("missed_labels", np.array(missed, float))
                entry.append("missed_queries", np.full(len(missed), _query_key(record), np.uint64))
                yield record

        def keyed(record: Record) -> Record:
            query = _query_key(record)
            keys = [(query, text_hash(each.id or each.text)) for each in record.documents]
            entry.append("keys", np.array(keys, np.uint64))
            return record

        records = self.records(table, notes)
        if mode == "train":
            records = map(self._with_usable_labels, records)
        if self.retriever and mode == "train":
            records = with_mined(records, self.retriever, self.config, notes)
        elif self.retriever:
            records = candidates(records, self.retriever)
        write_sequences(entry, self._examples(map(keyed, records), tokenizer, notes), label_dtype=np.float32)
        entry.facts["keys"] = entry.digest("keys")

    def _with_usable_labels(self, record: Record) -> Record:
        most = self.config.max_label or 1
        for document in record.documents:
            require(
                0 <= document.label <= most,
                f"{record.location}: the label {document.label:g} is not from 0 to {most:g}. "
                "Give 0 to a document that is not relevant, and up to task.max_label to one that is.",
            )
        return record

    def _examples(
        self, records: Iterable[Record], tokenizer: Tokenizer, notes: Counter[str]
    ) -> Iterator[Example]:
        listed = ((record.query, document) for record in records for document in record.documents)
        for group in grouped(listed, _CHARACTERS_AT_ONCE, size=lambda pair: 100 + len(pair[1].text)):
            pairs = [(query, document.text) for query, document in group]
            inputs = encode_pairs(pairs, tokenizer, self.model, length=self.data.length)
            for each, (_, document) in zip(inputs, group, strict=True):
                notes[f"pairs truncated to {self.data.length} tokens"] += each.is_truncated
                yield Example(each.ids, each.type_ids, [each.position], [document.label])

    def _lists(
        self, pairs: Sequences, queries: np.ndarray, distinct: np.ndarray, notes: Counter[str]
    ) -> Lists:
        """An example for each query whose documents differ in their labels."""
        labels = pairs.labels
        lowest = np.full(queries.max() + 1, np.inf)
        np.minimum.at(lowest, queries[distinct], labels[distinct])
        kept = np.unique(queries[distinct][labels[distinct] > lowest[queries[distinct]]])
        notes["queries left out, as all their documents have one label"] += len(lowest) - len(kept)
        notes["pairs that repeat another"] += len(pairs) - len(distinct)
        require(len(kept), "No query has documents with different labels. Use --set task.loss=binary.")
        used = distinct[np.isin(queries[distinct], kept)]
        positives, negatives = (
            Groups(np.searchsorted(kept, queries[part]), part, count=len(kept))
            for part in (used[labels[used] > 0], used[labels[used] <= 0])
        )
        most = self.config.negatives
        require(most, "A list needs negatives. Raise task.negatives, or use --set task.loss=binary.")
        notes[f"with more negatives, of which each epoch draws {most}"] += int((negatives.sizes > most).sum())
        return Lists(
            pairs, fixed=positives, negatives=negatives, pools=np.arange(len(kept)), most_negatives=most
        )

    def _to_score(self, table: Table, tokenizer: Tokenizer) -> Dataset:
        """A record is how many documents it has, or None if it is one pair."""
        if is_qrels(table[0]):
            raise table[0].error("these are judgements. Give `predict` the texts, or use `meshloom eval`.")
        notes = Counter[str]()
        records = []
        sizes = []
        for row, columns in self.with_columns(table):
            records.append(read_record(row, columns, labelled=False))
            is_pair = not (columns.negatives or is_list(row.get(columns.document)))
            sizes.append(None if is_pair else len(records[-1].documents))
        pairs = Sequences.of(self._examples(records, tokenizer, notes), length=self.data.length)
        return Dataset(pairs, "", f"{len(pairs):,} pairs{self.described(table)}", records=sizes, notes=notes)


def _query_key(record: Record) -> int:
    return text_hash(record.id or record.query)


def _distinct(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The numbers of the pairs, with only the best labelled of those that are the same."""
    best_first = np.argsort(-labels, kind="stable")
    _, first = np.unique(keys[best_first], axis=0, return_index=True)
    return np.sort(best_first[first])
