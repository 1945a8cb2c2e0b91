"""From sentences to windows of words, each with its tag at its first piece."""

import functools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.grouping import grouped
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import TableFile
from meshloom.settings import FREE
from meshloom.storage.cache import Entry
from meshloom.storage.files import expand, require_data
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.faults import usable
from meshloom.tasks.shared.label_sets import Tally, choose_labels, counts_by_number
from meshloom.tasks.shared.labels import LabelConfig, Labels, balanced_weights
from meshloom.tasks.shared.metrics import is_entity_tag
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tasks.tag.spans import flattened, has_spans, read_spans, span_columns, to_tags
from meshloom.tasks.tag.words import (
    Sentence,
    read_tags,
    read_words,
    schema_names,
    to_iob2,
    tokenised_whole,
    word_columns,
)
from meshloom.tokenization.template import Template
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TagConfig(LabelConfig):
    raw_text: Annotated[bool | None, FREE] = None
    """Whether a text to predict on is tokenised as a whole, as one with spans is, or word by word."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.label_names) != 1, "task.labels has one tag. Name two or more.")

    @property
    def has_entities(self) -> bool:
        return all(name == "O" or is_entity_tag(name) for name in self.label_names)


class TagFeatures(Features[TagConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return word_columns(data)

    def columns(self, row: Row) -> Sequence[Column]:
        return span_columns(self.data) if has_spans(row, self.data) else word_columns(self.data)

    def rows(self, data: DataConfig, mode: Mode) -> Iterator[Row]:
        """Tags that are not entities, such as parts of speech, do not give CoNLL's layout away."""

        def rows_of(path: Path) -> Iterator[Row]:
            file = TableFile(path, data)
            if data.format == "auto" and file.has_a_word_on_each_line(tagged=mode != "predict"):
                file = TableFile(path, replace(data, format="conll"))
            return map(flattened, file.rows())

        require_data(data.paths)
        return (row for path in expand(data.paths) for row in rows_of(path))

    def texts(self, table: Table) -> Iterator[str]:
        for row in table:
            if has_spans(row, self.data):
                yield row.by_itself.text(span_columns(self.data)[0])
            else:
                yield " ".join(read_words(row, self.data, labelled=True).words)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.with_prefix_space()

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        head = head if head and head.kind == "tag" else None
        key = head, tokenizer.fingerprint
        return self.with_decided(records, key, lambda: self._decide(records, tokenizer, head))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        kept: list[tuple[Sentence, list[int]]] = []

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            entry.facts["counts"] = counts = Counter[str]()

            def examples() -> Iterator[Example]:
                labelled = self._labelled(table, tokenizer, mode, notes)
                for group in grouped(labelled, 1 << 16, size=lambda each: 1 + len(each[1])):
                    counts.update(sentences=len(group), words=sum(len(labels) for _, labels in group))
                    kept.extend(group if mode != "train" else ())
                    yield from self._windows(group, tokenizer, notes)

            write_sequences(entry, examples())

        entry, notes = self.tokenised(records, tokenizer, mode, write, cacheable=mode == "train")
        counts = Counter(entry.facts["counts"])
        if not counts["words"] and mode != "predict":
            raise records[0].error("this data has no words. Check it with `meshloom data preview`.")
        examples = Sequences(entry, length=self.data.length)
        summary = f"{counts['sentences']:,} sentences of {counts['words']:,} words"
        sentences = [replace(sentence, pieces=None) for sentence, _ in kept]
        references = [[self.config.label_names[number] for number in labels] for _, labels in kept]
        return Dataset(examples, examples.fingerprint, summary, sentences, references, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return {index: self.config.label_names[label] for index, label in row.labels_by_index().items()}

    def _decide(self, table: Table, tokenizer: Tokenizer, head: Head | None) -> TagConfig:
        config = self.config
        as_written = Tally[str]()
        in_iob2 = Tally[str]()
        is_raw = False
        known = Labels(config.label_names)
        for row, (sentence, tags) in usable(
            table, self._reader(tokenizer, known, Counter()), self.data, Counter()
        ):
            is_raw |= sentence.pieces is not None
            for tally, each in ((as_written, tags), (in_iob2, to_iob2(tags))):
                for tag, count in Counter(each).items():
                    tally.add(tag, row.location, count)
        tokenizer.text_counts.clear()  # They are counted when the examples are made.
        seen = in_iob2 if any(tag.startswith("B-") for tag in as_written.counts) else as_written
        require(
            seen.counts,
            f"{table[0].location}: this data has no words. Check it with `meshloom data preview`.",
        )
        if is_raw:  # Whether a span of this data happens to have two words should not decide the labels.
            for tag in ("O", *(f"I{tag[1:]}" for tag in seen.counts if tag.startswith("B-"))):
                seen.add(tag, table[0].location, 0)
        names = schema_names(table[0], self.data)
        labels = choose_labels(
            config, seen, head, shared=["O"], schema_names=names, is_legacy=self.data.is_legacy
        )
        non_entities = [name for name in labels if name != "O" and not is_entity_tag(name)]
        if 0 < len(non_entities) < len(labels) / 2:
            log.warning(
                "Entities are not scored, because the tag %r is neither O nor like B-PER.", non_entities[0]
            )
        config = config.with_labels(labels, head)
        if config.class_weights:
            config = config.with_weights(balanced_weights(counts_by_number(seen, labels)))
        return replace(config, raw_text=is_raw if config.raw_text is None else config.raw_text)

    def _reader(
        self, tokenizer: Tokenizer, known: Labels, notes: Counter[str]
    ) -> "functools.partial[tuple[Sentence, list[str]]]":
        return functools.partial(self._tagged, tokenizer=tokenizer, known=known, notes=notes)

    def _tagged(
        self, row: Row, *, tokenizer: Tokenizer, known: Labels, notes: Counter[str]
    ) -> tuple[Sentence, list[str]]:
        if has_spans(row, self.data):
            spans = read_spans(row, self.data, notes)
            sentence = tokenised_whole(row.by_itself.text(span_columns(self.data)[0]), tokenizer)
            return sentence, to_tags(spans, sentence, notes)
        tags = read_tags(row, self.data, known)
        sentence = read_words(row, self.data, labelled=True)
        if len(tags) != len(sentence.words):
            raise row.error(
                f"there are {len(sentence.words)} words and {len(tags)} tags. Give each word one tag."
            )
        return sentence, tags

    def _labelled(
        self, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]
    ) -> Iterator[tuple[Sentence, list[int]]]:
        if mode == "predict":
            for row in table:
                sentence = self._to_predict(row, tokenizer)
                yield sentence, [0 for _ in sentence.words]
            return
        known = Labels(self.config.label_names)
        for row, (sentence, tags) in usable(table, self._reader(tokenizer, known, notes), self.data, notes):
            known.note_numbers(tags, notes)
            converted = zip(tags, to_iob2(tags), strict=True)
            in_iob2 = [old if known.find(new) is None else new for old, new in converted]
            notes["with an entity that starts with I-, which is read as B-"] += in_iob2 != tags
            yield sentence, [known.number(tag, row.at_word(number)) for number, tag in enumerate(in_iob2)]

    def _to_predict(self, row: Row, tokenizer: Tokenizer) -> Sentence:
        text_column, _ = span_columns(self.data)
        is_text = row.has(text_column) and isinstance(row.get(text_column), str)
        words = [row.fields.get(name) for name in row.matching(word_columns(self.data)[0])]
        has_words = any(
            isinstance(each, list) and all(isinstance(word, str) for word in each) for each in words
        )
        if is_text and not has_words and (self.config.raw_text or has_spans(row, self.data)):
            return tokenised_whole(row.text(text_column), tokenizer)
        return read_words(row, self.data, labelled=False)

    def _windows(
        self, sentences: Sequence[tuple[Sentence, list[int]]], tokenizer: Tokenizer, notes: Counter[str]
    ) -> Iterator[Example]:
        """A long sentence is cut between words, so that each word is tagged once."""
        template = Template(tokenizer, pair=False)
        capacity = self.data.length - template.overhead
        lone_words = [word for sentence, _ in sentences if sentence.pieces is None for word in sentence.words]
        distinct = list(set(lone_words))
        pieces_of = dict(zip(distinct, tokenizer.encode(distinct, count=False), strict=True))
        tokenizer.text_counts.add(lone_words, map(pieces_of.__getitem__, lone_words))
        unknown = [tokenizer.special("unk" if "unk" in tokenizer.specials else "eos")]
        for sentence, labels in sentences:
            pieces = sentence.pieces or [pieces_of[word] for word in sentence.words]
            notes["with a word that has no pieces, read as unknown"] += not all(pieces)
            notes[f"with a word truncated to {capacity} pieces"] += any(
                len(each) > capacity for each in pieces
            )
            windows = _split_words([each[:capacity] or unknown for each in pieces], capacity)
            notes["cut into several windows"] += len(windows) > 1
            remaining = iter(labels)
            for window in windows:
                ids, type_ids, (start,) = template([piece for word in window for piece in word])
                first_pieces = start + np.cumsum([0, *map(len, window[:-1])])
                yield Example(ids, type_ids, first_pieces.tolist(), [next(remaining) for _ in window])


def _split_words(words: list[list[int]], capacity: int) -> list[list[list[int]]]:
    windows: list[list[list[int]]] = []
    used = capacity
    for word in words:
        if used + len(word) > capacity:
            windows.append([])
            used = 0
        windows[-1].append(word)
        used += len(word)
    return windows
