"""From a table's texts and labels to examples."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.grouping import grouped
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.readers.rows import Column, Row
from meshloom.storage.cache import Entry
from meshloom.tasks.classify.config import ClassifyConfig
from meshloom.tasks.classify.problem import with_problem
from meshloom.tasks.classify.targets import Targets, check_real, label_column, label_columns
from meshloom.tasks.features import Computed, Dataset, Features, Mode, Records
from meshloom.tasks.shared import bert_features
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.faults import Fault, usable
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tokenization.template import ModelInput, Template
from meshloom.tokenization.tokenizer import Tokenizer

_PAIRS = (
    ("sentence1", "sentence2"),
    ("#1 String", "#2 String"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text", "text_pair"),
)
_SINCE_FORMAT_4 = (("query", "document"), ("query", "passage"))
_SHOWN = 1000  # Characters of a text beside its prediction.
_EMPTY = "with an empty text"


class ClassifyFeatures(Features[ClassifyConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return data.text_column(), label_column(data)

    def columns(self, row: Row) -> Sequence[Column]:
        return *_text_columns(row, self.data, self.config.pairs), *label_columns(self.config, self.data)

    def texts(self, table: Table) -> Iterator[str]:
        read = _TextReader(self.data, self._has_pairs(table[0]))
        return (text for row in table for text in read(row))

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        if head and (head.kind != "classify" or self.config.fresh_head):
            head = None

        def decide() -> ClassifyConfig:
            model = replace(self.model, vocab=tokenizer.size).abstract(Head("classify", ("",)))
            assert isinstance(model, Classifier)
            config = with_problem(
                self.config, records, self.data, head, has_bias=model.classes.bias is not None
            )
            is_tokenised = bert_features.is_tokenised(records[0])
            return config if is_tokenised else replace(config, pairs=self._has_pairs(records[0]))

        return self.with_decided(records, head, decide)

    def strata(self, table: Table) -> Iterator[int]:
        """With several labels, their combinations."""
        targets = Targets(self.config, self.data)
        for row in table:
            try:
                yield (
                    0
                    if self.config.is_regression
                    else zlib.crc32(repr(targets.values(row, Counter())).encode())
                )
            except Fault:
                yield 0

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        entry, notes = self.tokenised(records, tokenizer, mode, self._write)
        examples = Sequences(entry, length=self.data.length)
        first = records[0]
        require(
            len(examples) or mode == "predict",
            f"{first.location}: every record is left out. Check the labels.",
        )
        if notes[_EMPTY] == len(examples) > 1 and mode != "predict":
            raise first.error("every record has an empty text. Choose another column with data.text_field.")
        summary = f"{len(examples):,} examples"
        if not bert_features.is_tokenised(first):
            columns = (
                self.columns(first)
                if mode != "predict"
                else _text_columns(first, self.data, self.config.pairs)
            )
            summary += f" from the columns {', '.join(repr(first.find(column)) for column in columns)}"
        numbers = entry.array("numbers", np.int64)
        exact = entry.rows("targets", np.float64, tuple(entry.facts["label_shape"]))
        labels = exact if self.config.is_regression else examples.label_rows
        return Dataset(
            examples,
            examples.fingerprint,
            summary,
            records=Computed(
                len(examples), lambda n: self._shown(records.numbered(int(numbers[n])), tokenizer)
            ),
            references=Computed(len(examples), lambda n: as_prediction(labels[n], self.config)),
            row_numbers=numbers,
            notes=notes,
        )

    def blank_row(self) -> Batch:
        row = blank_row(self.data.length, labels=1)
        dtype, shape = self._label_type
        return replace(row, labels=np.zeros((1, *shape), dtype))

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        [(index, label)] = row.labels_by_index().items()
        shown = as_prediction(np.array(label, row.labels.dtype), self.config)
        items = shown if isinstance(shown, list) else [shown]
        return {index: ", ".join(f"{x:g}" if isinstance(x, float) else x for x in items) or "no label"}

    @property
    def _label_type(self) -> tuple[type, tuple[int, ...]]:
        """The dtype and the shape of one example's label."""
        count = len(self.config.label_names)
        if self.config.is_multi_label:
            return np.uint8, (-(-count // 8),)
        if self.config.is_regression:
            return np.float32, (count,) if count > 1 else ()
        return np.int32, ()

    def _has_pairs(self, row: Row) -> bool:
        return len(_text_columns(row, self.data, self.config.pairs)) == 2

    def _shown(self, row: Row, tokenizer: Tokenizer) -> str:
        if bert_features.is_tokenised(row):
            return tokenizer.decode(bert_features.tokens_and_types(row, tokenizer)[0])
        return " | ".join(text[:_SHOWN] for text in _TextReader(self.data, self._has_pairs(row))(row))

    def _write(
        self, entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]
    ) -> None:
        targets = Targets(self.config, self.data)
        dtype, shape = self._label_type
        unlabelled = [0] * (shape[0] if shape else 1)
        read_texts = _TextReader(self.data, self._has_pairs(table[0]))

        def read(row: Row) -> tuple[list[str], Sequence[float]]:
            check_real(row)
            values = unlabelled if mode == "predict" else targets.values(row, notes)
            return [] if bert_features.is_tokenised(row) else read_texts(row), values

        def examples() -> Iterator[Example]:
            found = usable(table, read, self.data, notes)
            for group in grouped(found, 1 << 20, size=lambda each: 100 + sum(map(len, each[1][0]))):
                rows = [row for row, _ in group]
                texts, values = zip(*(each for _, each in group), strict=True)
                entry.append("numbers", np.array([row.number for row in rows], np.int64))
                if self.config.is_regression:
                    entry.append("targets", np.array(values, np.float64))
                for inputs, label in zip(self._encode(rows, texts, tokenizer, notes), values, strict=True):
                    # Only a decoder's last token has seen all the others.
                    position = 0 if self.model.structure == "encoder" else len(inputs.ids) - 1
                    yield Example(inputs.ids, inputs.type_ids, [position], label)

        write_sequences(entry, examples(), label_dtype=dtype, label_shape=shape)

    def _encode(
        self, rows: Sequence[Row], all_texts: Iterable[list[str]], tokenizer: Tokenizer, notes: Counter[str]
    ) -> Iterator[ModelInput]:
        length = self.data.length
        truncated = f"truncated to {length} tokens"
        templates = {count: Template(tokenizer, pair=count == 2) for count in (1, 2)}
        encoded = iter(tokenizer.encode([text for texts in all_texts for text in texts]))
        for row, texts in zip(rows, all_texts, strict=True):
            if not texts:
                ids, type_ids = bert_features.tokens_and_types(row, tokenizer)
                notes[truncated] += len(ids) > length
                yield ModelInput(ids[:-1][: length - 1] + ids[-1:], type_ids[:length], [])
                continue
            whole = [next(encoded) for _ in texts]
            template = templates[len(texts)]
            kept = template.truncate(whole, length)
            notes[truncated] += kept != whole
            notes[_EMPTY] += not all(whole)
            inputs = template(*kept)
            yield inputs if inputs.ids else ModelInput([tokenizer.special("eos")], [0], [])


def as_prediction(label: np.ndarray, config: ClassifyConfig) -> Any:
    """One example's label as it is stored, in the words of a `prediction`."""
    names = config.label_names
    if config.is_multi_label:
        return [names[number] for number in np.flatnonzero(np.unpackbits(label))]
    return label.tolist() if config.is_regression else names[int(label)]


class _TextReader:
    """Each file has its own names for the columns."""

    def __init__(self, data: DataConfig, pairs: bool) -> None:
        self._data = data
        self._pairs = pairs
        self._columns: dict[tuple[str, ...], tuple[Column, ...]] = {}

    def __call__(self, row: Row) -> list[str]:
        if row.columns not in self._columns:
            self._columns[row.columns] = _text_columns(row, self._data, self._pairs)
        return [row.text(column) for column in self._columns[row.columns]]


def _text_columns(row: Row, data: DataConfig, pairs: bool | None) -> tuple[Column, ...]:
    """One or two, as `pairs` says, or else as the row's file has."""
    named = data.text_column(), data.pair_column("second text", ())
    names = _PAIRS if data.is_legacy else _PAIRS + _SINCE_FORMAT_4
    usual = [(data.text_column("first text", (a,)), data.pair_column("second text", (b,))) for a, b in names]
    if pairs is not False:
        if data.pair_field is not None:
            return named
        if found := [pair for pair in usual if data.text_field is None and all(map(row.find, pair))]:
            return found[0]
    if pairs:
        return named
    is_alone = len(row.columns) == 1 and not row.has(label_column(data))
    return (named[0]._replace(named="1") if is_alone else named[0],)
