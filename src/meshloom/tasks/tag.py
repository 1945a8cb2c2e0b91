"""Token classification: a tag for each word, which the model gives at the word's first piece."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from meshloom.data.corpus import DataConfig
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.readers.rows import Row
from meshloom.readers.tables import Table, TableFile
from meshloom.storage.files import expand, require_data
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.labels import LabelConfig, Labels, choose_labels, normalize_label
from meshloom.tasks.shared.losses import class_metrics, counts
from meshloom.tasks.shared.metrics import entities, entity_scores, is_entity_tag, softmax
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.tasks.task import Dataset, Features, Mode, Objective, Prediction, Records, Scores, Task
from meshloom.tokenization.template import Template
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Metrics

log = logging.getLogger(__name__)

_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
_LIST = rf"\s*\[\s*(?:(?:{_ITEM})[,\s]*+)*+\]\s*"
_WORDS = ("tokens", "words", "text", "sentence")
_TAGS = ("ner_tags", "tags", "labels", "label", "ner", "upos")


@dataclass(frozen=True, kw_only=True)
class TagConfig(LabelConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.label_names) != 1, "task.labels has one tag. Name two or more.")

    @property
    def has_entities(self) -> bool:
        return all(name == "O" or is_entity_tag(name) for name in self.label_names)


class TagFeatures(Features[TagConfig]):
    def read(self, data: DataConfig, mode: Mode) -> Records:
        """Tags that are not entities, such as parts of speech, do not give CoNLL's layout away."""

        def rows(path: Path) -> Sequence[Row]:
            file = TableFile(path, data)
            if data.format == "auto" and file.has_a_word_on_each_line(tagged=mode != "predict"):
                file = TableFile(path, replace(data, format="conll"))
            return Table.of(file).rows

        require_data(data.paths)
        return Table([row for path in expand(data.paths) for row in rows(path)])

    def texts(self, table: Table) -> Iterator[str]:
        return (" ".join(_words(row, self.data, labelled=True)) for row in table.rows)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.with_prefix_space()

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        sentences = [self._tags(row) for row in records.rows]
        if any(tag.startswith("B-") for tags in sentences for tag in tags):
            sentences = list(map(_to_iob2, sentences))
        seen = [(tag, row) for tags, row in zip(sentences, records.rows, strict=True) for tag in tags]
        head = head if head and head.kind == "tag" else None
        labels = choose_labels(self.config, seen, head, shared=["O"])
        non_entities = [name for name in labels if name != "O" and not is_entity_tag(name)]
        if 0 < len(non_entities) < len(labels) / 2:
            log.warning(
                "Entities are not scored, because the tag %r is neither O nor like B-PER.", non_entities[0]
            )
        return self.with_config(self.config.with_labels(labels, head))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        names = self.config.label_names
        notes = Counter[str]()
        sentences = [_words(row, self.data, labelled=mode != "predict") for row in records.rows]
        if mode == "predict":
            labels = [[0 for _ in words] for words in sentences]
        else:
            known = Labels(names)
            labels = [self._labels(*each, known, notes) for each in zip(records.rows, sentences, strict=True)]
        if not any(sentences):
            raise records.rows[0].error("this data has no words. Check it with `meshloom data preview`.")
        examples = Sequences(self._windows(sentences, labels, tokenizer, notes), length=self.data.length)
        summary = f"{len(sentences):,} sentences of {sum(map(len, sentences)):,} words"
        references = [[names[number] for number in numbers] for numbers in labels]
        return Dataset(examples, examples.fingerprint, summary, sentences, references, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return {index: self.config.label_names[label] for index, label in row.labels_by_index().items()}

    def _tags(self, row: Row) -> list[str]:
        tags = row.get(self.data.label_column("tags", _TAGS))
        tags = _items(tags) if isinstance(tags, str) else tags
        if not isinstance(tags, list):
            raise row.error(f"the tags are {str(tags)[:40]}. Give a list, with one for each word.")
        tags = [normalize_label(tag, row) for tag in tags]
        return [tag[0].upper() + tag[1:] if re.match(r"(o$|[bi]-.)", tag) else tag for tag in tags]

    def _labels(self, row: Row, words: list[str], known: Labels, notes: Counter[str]) -> list[int]:
        tags = self._tags(row)
        if len(tags) != len(words):
            raise row.error(f"there are {len(words)} words and {len(tags)} tags. Give each word one tag.")
        known.note_numbers(tags, notes)
        converted = zip(tags, _to_iob2(tags), strict=True)
        in_iob2 = [old if known.find(new) is None else new for old, new in converted]
        notes["with an entity that starts with I-, which is read as B-"] += in_iob2 != tags
        return [known.number(tag, row.at_word(number)) for number, tag in enumerate(in_iob2)]

    def _windows(
        self,
        sentences: Sequence[list[str]],
        labels: Sequence[list[int]],
        tokenizer: Tokenizer,
        notes: Counter[str],
    ) -> Iterator[Example]:
        """A long sentence is cut between words, so that each word is tagged once."""
        template = Template(tokenizer, pair=False)
        capacity = self.data.length - template.overhead
        distinct = list({word for words in sentences for word in words})
        pieces = dict(zip(distinct, tokenizer.encode(distinct, count=False), strict=True))
        tokenizer.control_count.add(map(" ".join, sentences))
        unknown = [tokenizer.special("unk" if "unk" in tokenizer.specials else "eos")]
        for words, word_labels in zip(sentences, labels, strict=True):
            notes["with a word that has no pieces, read as unknown"] += not all(map(pieces.get, words))
            is_truncated = any(len(pieces[word]) > capacity for word in words)
            notes[f"with a word truncated to {capacity} pieces"] += is_truncated
            windows = _split_words([pieces[word][:capacity] or unknown for word in words], capacity)
            notes["cut into several windows"] += len(windows) > 1
            remaining = iter(word_labels)
            for window in windows:
                ids, type_ids, (start,) = template([piece for word in window for piece in word])
                first_pieces = start + np.cumsum([0, *map(len, window[:-1])])
                yield Example(ids, type_ids, first_pieces.tolist(), [next(remaining) for _ in window])


class TagObjective(Objective[TagConfig]):
    @property
    def head(self) -> Head:
        return Head("tag", self.config.label_names)

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)
        return counts(batch.tokens) | class_metrics(logits, batch), batch.outputs(logits)


class TagScores(Scores[TagConfig]):
    @property
    def names(self) -> Sequence[str]:
        entity_names = ("f1", "precision", "recall") if self.config.has_entities else ()
        return (*entity_names, "accuracy", "loss")

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        scores: dict[str, Any] = {"examples": len(dataset.records)}
        if self.config.has_entities:
            predicted = [each["prediction"] for each in self.predictions(dataset, evaluation.outputs)]
            scores |= entity_scores(predicted, dataset.references)
        return scores

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        ends = np.cumsum([len(words) for words in dataset.records])
        return list(map(self._predict, dataset.records, np.split(softmax(outputs), ends[:-1])))

    def input_text(self, dataset: Dataset, number: int) -> str:
        return " | ".join(dataset.records[number])

    def _predict(self, words: list[str], probabilities: np.ndarray) -> Prediction:
        tags = [self.config.label_names[number] for number in probabilities.argmax(axis=-1)]
        prediction: Prediction = {"prediction": tags, "words": words}
        if self.config.has_entities:
            scores = probabilities.max(axis=-1)
            prediction["entities"] = [
                {
                    "type": kind,
                    "text": " ".join(words[start:end]),
                    "start": start,
                    "end": end,
                    "score": scores[start:end].mean(),
                }
                for kind, start, end in entities(tags)
            ]
        return prediction


TAG = Task(
    name="tag",
    head="tag",
    config=TagConfig,
    features=TagFeatures,
    objective=TagObjective,
    scores=TagScores,
    default_model=FAMILIES["bert"].sizes["base"],
)


def _words(row: Row, data: DataConfig, *, labelled: bool) -> list[str]:
    words = row.get(data.text_column("words", _WORDS))
    if isinstance(words, list):
        return [row.as_text(word, "word") for word in words]
    text = row.as_text(words, "text")
    if labelled or re.fullmatch(_LIST, text):
        return _items(text)
    return re.findall(r"\w+(?:[-.]\w+)*|['\u2019]s\b|\S", text)


def _items(cell: str) -> list[str]:
    """The words of a cell, or the items of a list as pandas writes one there."""
    if not re.fullmatch(_LIST, cell):
        return cell.split()
    try:
        return [str(ast.literal_eval(item)) for item in re.findall(_ITEM, cell)]
    except (SyntaxError, ValueError):
        return cell.split()


def _to_iob2(tags: list[str]) -> list[str]:
    """IOB1, in which an entity may start with I-, as IOB2."""
    starts = {start for _, start, _ in entities(tags) if tags[start].startswith("I-")}
    return [f"B{tag[1:]}" if number in starts else tag for number, tag in enumerate(tags)]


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
