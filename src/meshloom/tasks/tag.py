"""A tag for each word, which the model gives at the word's first piece."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.corpus import DataConfig
from meshloom.errors import require
from meshloom.models.heads import Head, Headed
from meshloom.nn.context import Context
from meshloom.readers.rows import Row
from meshloom.readers.tables import Table, TableFile
from meshloom.storage.files import expand
from meshloom.tasks.labels import LabelConfig, Labels, choose_labels, spelling
from meshloom.tasks.scores import entities, entity_scores, is_entity_tag
from meshloom.tasks.sequences import Example, Sequences, read
from meshloom.tasks.task import Dataset, Prediction, Raw, Rows, Task, class_metrics, counts, softmax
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
        require(len(self.labels or ()) != 1, "task.labels has one tag. Name two or more.")


class Tag(Task[TagConfig]):
    Config = TagConfig
    kind = "tag"

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        """Tags that are not entities, such as parts of speech, do not give CoNLL's layout away."""

        def rows(path: Path) -> Sequence[Row]:
            file = TableFile(path, data)
            in_columns = data.format == "auto" and file.has_a_word_on_each_line(tagged=labelled)
            return Table.of(TableFile(path, replace(data, format="conll")) if in_columns else file).rows

        return (
            Table([row for path in expand(paths) for row in rows(path)]) if paths else Table.read(paths, data)
        )

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterator[str]:
        return (" ".join(_words(row, data, labelled=True)) for row in table.rows)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer, config: TagConfig) -> Tokenizer:
        return tokenizer.for_words()

    def settled(self, raw: Raw, head: Head | None) -> Self:
        assert isinstance(raw, Table)
        written = [self._tags(row) for row in raw.rows]
        if any(tag.startswith("B-") for tags in written for tag in tags):
            written = list(map(_opened_by_b, written))
        seen = [(tag, row) for tags, row in zip(written, raw.rows, strict=True) for tag in tags]
        head = head if head and head.kind == "tag" else None
        labels = choose_labels(self.config, seen, head, shared=["O"])
        strays = [name for name in labels if name != "O" and not is_entity_tag(name)]
        if 0 < len(strays) < len(labels) / 2:
            log.warning("Entities are not scored, because the tag %r is neither O nor like B-PER.", strays[0])
        return self.with_config(self.config.with_labels(labels, head))

    @property
    def head(self) -> Head:
        return Head("tag", self.config.labels or ())

    @property
    def score_names(self) -> Sequence[str]:
        return (*("f1", "precision", "recall") * self._finds_entities, "accuracy", "loss")

    def input_of(self, dataset: Dataset, number: int) -> str:
        return " | ".join(dataset.records[number])

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        sentences = [_words(row, self.data, labelled=labelled) for row in raw.rows]
        notes = Counter[str]()
        targets = [[0] * len(words) for words in sentences]
        if labelled:
            labels = Labels(self.head.labels)
            targets = [self._targets(*each, labels, notes) for each in zip(raw.rows, sentences, strict=True)]
        if not any(sentences):
            raise raw.rows[0].error("this data has no words. Check it with `meshloom data preview`.")
        examples = Sequences(self._windows(sentences, targets, notes), length=self.data.length)
        summary = f"{len(sentences):,} sentences of {sum(map(len, sentences)):,} words"
        references = [[self.head.labels[number] for number in numbers] for numbers in targets]
        return Dataset(examples, examples.fingerprint, summary, sentences, references, notes=notes)

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = read(model, rows, ctx)
        return counts(rows) | class_metrics(logits, rows), Outputs(rows["numbers"], logits)

    def marks(self, row: Arrays) -> Mapping[int, str]:
        places = zip(row["at"].tolist(), row["targets"].tolist(), row["numbers"], strict=True)
        return {at: self.head.labels[target] for at, target, number in places if number}

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        scores: dict[str, Any] = {"examples": len(dataset.records)}
        if self._finds_entities:
            said = [each["prediction"] for each in self.predictions(dataset, evaluation.outputs)]
            scores |= entity_scores(said, dataset.references)
        return scores

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        def predict(words: list[str], chances: np.ndarray) -> Prediction:
            tags = [self.head.labels[n] for n in chances.argmax(axis=-1)]
            sure = chances.max(axis=-1)
            found = [
                {"type": kind, "text": " ".join(words[a:b]), "start": a, "end": b, "score": sure[a:b].mean()}
                for kind, a, b in entities(tags)
            ]
            return {
                "prediction": tags,
                "words": words,
                **({"entities": found} if self._finds_entities else {}),
            }

        ends = np.cumsum([len(words) for words in dataset.records])
        return list(map(predict, dataset.records, np.split(softmax(outputs), ends[:-1])))

    @property
    def _finds_entities(self) -> bool:
        return all(name == "O" or is_entity_tag(name) for name in self.head.labels)

    def _tags(self, row: Row) -> list[str]:
        tags = row.get(self.data.label_column("tags", _TAGS))
        tags = _items(tags) if isinstance(tags, str) else tags
        if not isinstance(tags, list):
            raise row.error(f"the tags are {str(tags)[:40]}. Give a list, with one for each word.")
        spelt = [spelling(tag, row) for tag in tags]
        return [tag[0].upper() + tag[1:] if re.match(r"(o$|[bi]-.)", tag) else tag for tag in spelt]

    def _targets(self, row: Row, words: list[str], labels: Labels, notes: Counter[str]) -> list[int]:
        tags = self._tags(row)
        if len(tags) != len(words):
            raise row.error(f"there are {len(words)} words and {len(tags)} tags. Give each word one tag.")
        labels.note_numbers(tags, notes)
        opened = [
            new if labels.find(new) is not None else old
            for old, new in zip(tags, _opened_by_b(tags), strict=True)
        ]
        notes["with an entity that starts with I-, which is read as B-"] += opened != tags
        return [labels.number(tag, row.at_word(number)) for number, tag in enumerate(opened)]

    def _windows(
        self, sentences: Sequence[list[str]], targets: Sequence[list[int]], notes: Counter[str]
    ) -> Iterator[Example]:
        """A long sentence is cut between words, so that each word is tagged once."""
        template = Template(self.tokenizer, pair=False)
        room = self.data.length - template.overhead
        distinct = list({word for words in sentences for word in words})
        pieces = dict(zip(distinct, self.tokenizer.encode(distinct), strict=True))
        nothing = [self.tokenizer.special("unk" if "unk" in self.tokenizer.specials else "eos")]
        for words, wanted in zip(sentences, targets, strict=True):
            notes["with a word that has no pieces, read as unknown"] += not all(map(pieces.get, words))
            notes[f"with a word truncated to {room} pieces"] += any(len(pieces[w]) > room for w in words)
            windows = _fitted([pieces[word][:room] or nothing for word in words], room)
            notes["cut into several windows"] += len(windows) > 1
            left = iter(wanted)
            for window in windows:
                tokens, types, (start,) = template([piece for word in window for piece in word])
                at = start + np.cumsum([0, *map(len, window[:-1])])
                yield Example(tokens, types, at.tolist(), [next(left) for _ in window])


def _words(row: Row, data: DataConfig, *, labelled: bool) -> list[str]:
    words = row.get(data.text_column("words", _WORDS))
    if isinstance(words, list):
        return [row.as_text(word, "word") for word in words]
    text = row.as_text(words, "text")
    return (
        _items(text)
        if labelled or re.fullmatch(_LIST, text)
        else re.findall(r"\w+(?:[-.]\w+)*|['\u2019]s\b|\S", text)
    )


def _items(cell: str) -> list[str]:
    """The words of a cell, or the items of a list as pandas writes one there."""
    if not re.fullmatch(_LIST, cell):
        return cell.split()
    try:
        return [str(ast.literal_eval(item)) for item in re.findall(_ITEM, cell)]
    except (SyntaxError, ValueError):
        return cell.split()


def _opened_by_b(tags: list[str]) -> list[str]:
    """IOB1, in which an entity may start with I-, as IOB2."""
    starts = {start for _, start, _ in entities(tags) if tags[start].startswith("I-")}
    return [f"B{tag[1:]}" if number in starts else tag for number, tag in enumerate(tags)]


def _fitted(words: list[list[int]], room: int) -> list[list[list[int]]]:
    windows: list[list[list[int]]] = []
    used = room
    for word in words:
        if used + len(word) > room:
            windows.append([])
            used = 0
        windows[-1].append(word)
        used += len(word)
    return windows
