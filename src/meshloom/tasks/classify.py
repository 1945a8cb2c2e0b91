"""A class or a number for each text, or for each pair of texts."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.corpus import DataConfig
from meshloom.data.encode import grouped
from meshloom.errors import require
from meshloom.models.heads import Head, Headed
from meshloom.nn.context import Context
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import Table
from meshloom.tasks import bert_features
from meshloom.tasks.labels import LabelConfig, Labels, choose_labels, is_whole, spelling
from meshloom.tasks.scores import class_scores, correlations
from meshloom.tasks.sequences import Example, Sequences, read
from meshloom.tasks.task import (
    Dataset,
    Prediction,
    Raw,
    Rows,
    Task,
    blank_row,
    class_metrics,
    counts,
    softmax,
    sums,
)
from meshloom.tokenization.template import Template
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Loss, Metrics

_LABELS = ("label", "labels", "gold_label", "class", "category", "target", "sentiment", "score", "rating")
_LABELS_OF_GLUE = ("Quality", "is_duplicate")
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
_EMPTY = "with an empty text"
_NUMBER = r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(LabelConfig):
    regression: bool | None = None
    pairs: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.labels or self.regression is None or self.regression == (len(self.labels) == 1),
            "task.labels must name two or more classes, or with task.regression, nothing.",
        )


class Classify(Task[ClassifyConfig]):
    Config = ClassifyConfig
    kind = "classify"

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterator[str]:
        return (text for texts in _texts(table.rows, data, None) for text in texts)

    def settled(self, raw: Raw, head: Head | None) -> Self:
        assert isinstance(raw, Table)
        config = self.config
        seen = [(self._label(row), row) for row in raw.rows if _is_real(row)]
        head = head if head and head.kind == "classify" and not config.fresh_head else None
        regression = config.regression
        if regression is None and config.labels:
            regression = len(config.labels) == 1
        elif regression is None:
            numbers = [label for label, _ in seen if re.fullmatch(_NUMBER, label)]
            measured = not all(map(is_whole, numbers)) or (head is not None and len(head.labels) == 1)
            regression = 2 * len(numbers) > len(seen) and measured
        if regression:
            labels = config.labels or (head.labels if head and len(head.labels) == 1 else ("score",))
        else:
            labels = choose_labels(config, seen, head)
        pairs = config.pairs
        if pairs is None and not bert_features.is_tokenised(raw.rows[0]):
            pairs = len(_text_columns(raw.rows[0], self.data, None)) == 2
        return self.with_config(replace(config.with_labels(labels, head), regression=regression, pairs=pairs))

    @property
    def head(self) -> Head:
        return Head("classify", self.config.labels or ())

    @property
    def score_names(self) -> Sequence[str]:
        return ("pearson", "spearman", "loss") if self._regresses else ("accuracy", "f1", "matthews", "loss")

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        rows = [row for row in raw.rows if _is_real(row)]
        require(rows, f"{raw.rows[0].place}: every record is only padding. Write the file again.")
        notes = Counter({"skipped as padding": len(raw.rows) - len(rows)})
        targets = self._targets(rows, notes) if labelled else [0] * len(rows)
        last = self.model.causal  # Only a decoder's last token has seen all the others.
        examples = Sequences(
            (
                Example(tokens, types, [len(tokens) - 1 if last else 0], [target])
                for (tokens, types), target in zip(self._encode(rows, notes), targets, strict=True)
            ),
            length=self.data.length,
            targets=np.float32 if self._regresses else np.int32,
        )
        if notes[_EMPTY] == len(rows) > 1:
            raise rows[0].error("every record has an empty text. Choose another column with data.text_field.")
        summary = f"{len(rows):,} examples"
        if not bert_features.is_tokenised(rows[0]):
            columns = [
                *_text_columns(rows[0], self.data, self.config.pairs),
                *[self._label_column] * labelled,
            ]
            summary += f" from the columns {', '.join(repr(rows[0].find(column)) for column in columns)}"
        references = targets if self._regresses else [self.head.labels[int(target)] for target in targets]
        return Dataset(examples, examples.fingerprint, summary, references=references, notes=notes)

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = read(model, rows, ctx)
        counted = rows["numbers"] > 0
        metrics = counts(rows)
        if self._regresses:
            metrics["loss"] = Loss(*sums(jnp.square(logits[..., 0] - rows["targets"]), counted))
        else:
            metrics |= class_metrics(logits, rows)
        return metrics, Outputs(rows["numbers"], logits)

    def blank_row(self) -> Arrays:
        return blank_row(self.data.length, places=1)

    def marks(self, row: Arrays) -> Mapping[int, str]:
        target = row["targets"][0].item()
        return {row["at"][0].item(): f"{target:g}" if self._regresses else self.head.labels[target]}

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        assert isinstance(dataset.examples, Sequences)
        logits = evaluation.outputs
        targets = dataset.examples.targets
        if self._regresses:
            return correlations(logits[:, 0], targets)
        return class_scores(logits.argmax(axis=-1), targets, classes=len(self.head.labels))

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        if self._regresses:
            return [{"prediction": value} for value in outputs[:, 0].tolist()]
        return [
            {"prediction": self.head.labels[chances.argmax()], "score": float(chances.max())}
            for chances in softmax(outputs)
        ]

    @property
    def _regresses(self) -> bool:
        return len(self.head.labels) == 1

    @property
    def _label_column(self) -> Column:
        return self.data.label_column("label", _LABELS + _LABELS_OF_GLUE)

    def _label(self, row: Row) -> str:
        tokenised = bert_features.is_tokenised(row)
        return spelling(
            bert_features.single(row, "label_ids") if tokenised else row.get(self._label_column), row
        )

    def _targets(self, rows: Sequence[Row], notes: Counter[str]) -> Sequence[float]:
        seen = [(self._label(row), row) for row in rows]
        if not self._regresses:
            labels = Labels(self.head.labels)
            for label, _ in seen:
                labels.note_numbers([label], notes)
            return [labels.number(label, row) for label, row in seen]
        for label, row in seen:
            if not re.fullmatch(_NUMBER, label) or not math.fabs(float(label.replace(",", "."))) < 1e18:
                raise row.error(
                    f"the label {label!r} is not a number below 1e18, as regression needs. Correct it, or "
                    "for classes, use --set task.regression=false."
                )
        commas = [(label, row) for label, row in seen if "," in label]
        if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label) for label, _ in commas):
            raise commas[0][1].error(
                f"the comma in {commas[0][0]!r} may mark thousands or decimals. Use a point, or none."
            )
        return [float(label.replace(",", ".")) for label, _ in seen]

    def _encode(self, rows: Sequence[Row], notes: Counter[str]) -> Iterator[tuple[list[int], list[int]]]:
        length = self.data.length
        truncated = f"truncated to {length} tokens"
        if bert_features.is_tokenised(rows[0]):
            for row in rows:
                tokens, types = bert_features.tokens_and_types(row, self.tokenizer)
                notes[truncated] += len(tokens) > length
                yield tokens[:-1][: length - 1] + tokens[-1:], types[:length]
            return
        templates = {count: Template(self.tokenizer, pair=count == 2) for count in (1, 2)}
        every = _texts(rows, self.data, self.config.pairs)
        for group in grouped(every, 1 << 20, size=lambda texts: sum(map(len, texts))):
            encoded = iter(self.tokenizer.encode([text for texts in group for text in texts]))
            for texts in group:
                whole = [next(encoded) for _ in texts]
                template = templates[len(texts)]
                kept = template.cut(whole, length)
                notes[truncated] += kept != whole
                notes[_EMPTY] += not all(whole)
                tokens, types, _ = template(*kept)
                yield (tokens, types) if tokens else ([self.tokenizer.special("eos")], [0])


def _is_real(row: Row) -> bool:
    """run_classifier.py fills the last batch for a TPU with examples that are not."""
    return not bert_features.is_tokenised(row) or bool(
        bert_features.single(row, "is_real_example", default=1)
    )


def _text_columns(row: Row, data: DataConfig, pairs: bool | None) -> tuple[Column, ...]:
    """One or two, as `pairs` says, or else as the row's file has."""
    named = data.text_column(), data.pair_column("second text", ())
    usual = [(data.text_column("first text", (a,)), data.pair_column("second text", (b,))) for a, b in _PAIRS]
    if pairs is not False:
        if data.pair_field is not None:
            return named
        if found := [pair for pair in usual if data.text_field is None and all(map(row.find, pair))]:
            return found[0]
    if pairs:
        return named
    is_alone = len(row.columns) == 1 and not row.has(data.label_column("label", _LABELS))
    return (replace(named[0], named="1") if is_alone else named[0],)


def _texts(rows: Sequence[Row], data: DataConfig, pairs: bool | None) -> Iterator[list[str]]:
    pairs = len(_text_columns(rows[0], data, pairs)) == 2
    firsts = {row.columns: row for row in reversed(rows)}
    found = {names: _text_columns(row, data, pairs) for names, row in firsts.items()}
    return ([row.text(column) for column in found[row.columns]] for row in rows)
