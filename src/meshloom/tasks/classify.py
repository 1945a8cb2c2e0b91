"""A class or a number for each text, or for each pair of texts."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np

from meshloom.data.corpus import DataConfig
from meshloom.data.encode import grouped
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import Table
from meshloom.settings import FREE, NOT_EXPORTED
from meshloom.tasks.shared import bert_features
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.labels import LabelConfig, Labels, choose_labels, is_whole, normalize_label
from meshloom.tasks.shared.losses import class_metrics, counts, masked_sum
from meshloom.tasks.shared.metrics import class_scores, correlations, softmax
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.tasks.task import Dataset, Features, Mode, Objective, Prediction, Records, Scores, Task
from meshloom.tokenization.template import ModelInput, Template
from meshloom.tokenization.tokenizer import Tokenizer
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
    regression: Annotated[bool | None, NOT_EXPORTED] = None
    pairs: Annotated[bool | None, FREE] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.labels or self.regression is None or self.regression == self.is_regression,
            "task.labels must name two or more classes, or with task.regression, nothing.",
        )

    @property
    def is_regression(self) -> bool:
        return len(self.label_names) == 1


class ClassifyFeatures(Features[ClassifyConfig]):
    def texts(self, table: Table) -> Iterator[str]:
        return (text for texts in _texts(table.rows, self.data, None) for text in texts)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        config = self.config
        seen = [(self._label(row), row) for row in records.rows if _is_real(row)]
        if head and (head.kind != "classify" or config.fresh_head):
            head = None
        regression_head = head if head and len(head.labels) == 1 else None
        regression = config.regression
        if regression is None and config.labels:
            regression = config.is_regression
        elif regression is None:
            numbers = [label for label, _ in seen if re.fullmatch(_NUMBER, label)]
            are_measurements = regression_head is not None or not all(map(is_whole, numbers))
            regression = 2 * len(numbers) > len(seen) and are_measurements
        if regression:
            labels = config.labels or (regression_head.labels if regression_head else ("score",))
        else:
            labels = choose_labels(config, seen, head)
        pairs = config.pairs
        if pairs is None and not bert_features.is_tokenised(records.rows[0]):
            pairs = len(_text_columns(records.rows[0], self.data, None)) == 2
        config = replace(config.with_labels(labels, head), regression=regression, pairs=pairs)
        return self.with_config(config)

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        rows = [row for row in records.rows if _is_real(row)]
        require(rows, f"{records.rows[0].location}: every record is only padding. Write the file again.")
        notes = Counter({"skipped as padding": len(records.rows) - len(rows)})
        labels = [0] * len(rows) if mode == "predict" else self._labels(rows, notes)

        def example(inputs: ModelInput, label: float) -> Example:
            # Only a decoder's last token has seen all the others.
            position = 0 if self.model.structure == "encoder" else len(inputs.ids) - 1
            return Example(inputs.ids, inputs.type_ids, [position], [label])

        examples = Sequences(
            map(example, self._encode(rows, tokenizer, notes), labels),
            length=self.data.length,
            label_dtype=np.float32 if self.config.is_regression else np.int32,
        )
        if notes[_EMPTY] == len(rows) > 1:
            raise rows[0].error("every record has an empty text. Choose another column with data.text_field.")
        summary = f"{len(rows):,} examples"
        if not bert_features.is_tokenised(rows[0]):
            columns = list(_text_columns(rows[0], self.data, self.config.pairs))
            if mode != "predict":
                columns.append(self._label_column)
            summary += f" from the columns {', '.join(repr(rows[0].find(column)) for column in columns)}"
        names = self.config.label_names
        references = labels if self.config.is_regression else [names[int(label)] for label in labels]
        return Dataset(examples, examples.fingerprint, summary, references=references, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=1)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        [(index, label)] = row.labels_by_index().items()
        return {index: f"{label:g}" if self.config.is_regression else self.config.label_names[label]}

    @property
    def _label_column(self) -> Column:
        return self.data.label_column("label", _LABELS + _LABELS_OF_GLUE)

    def _label(self, row: Row) -> str:
        if bert_features.is_tokenised(row):
            return normalize_label(bert_features.single(row, "label_ids"), row)
        return normalize_label(row.get(self._label_column), row)

    def _labels(self, rows: Sequence[Row], notes: Counter[str]) -> Sequence[float]:
        seen = [(self._label(row), row) for row in rows]
        if self.config.is_regression:
            return _as_numbers(seen)
        labels = Labels(self.config.label_names)
        for label, _ in seen:
            labels.note_numbers([label], notes)
        return [labels.number(label, row) for label, row in seen]

    def _encode(self, rows: Sequence[Row], tokenizer: Tokenizer, notes: Counter[str]) -> Iterator[ModelInput]:
        length = self.data.length
        truncated = f"truncated to {length} tokens"
        if bert_features.is_tokenised(rows[0]):
            for row in rows:
                ids, type_ids = bert_features.tokens_and_types(row, tokenizer)
                notes[truncated] += len(ids) > length
                yield ModelInput(ids[:-1][: length - 1] + ids[-1:], type_ids[:length], [])
            return
        templates = {count: Template(tokenizer, pair=count == 2) for count in (1, 2)}
        all_texts = _texts(rows, self.data, self.config.pairs)
        for group in grouped(all_texts, 1 << 20, size=lambda texts: sum(map(len, texts))):
            encoded = iter(tokenizer.encode([text for texts in group for text in texts]))
            for texts in group:
                whole = [next(encoded) for _ in texts]
                template = templates[len(texts)]
                kept = template.truncate(whole, length)
                notes[truncated] += kept != whole
                notes[_EMPTY] += not all(whole)
                inputs = template(*kept)
                yield inputs if inputs.ids else ModelInput([tokenizer.special("eos")], [0], [])


class ClassifyObjective(Objective[ClassifyConfig]):
    @property
    def head(self) -> Head:
        return Head("classify", self.config.label_names)

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)
        metrics = counts(batch.tokens)
        if self.config.is_regression:
            metrics["loss"] = Loss(*masked_sum(jnp.square(logits[..., 0] - batch.labels), batch.mask))
        else:
            metrics |= class_metrics(logits, batch)
        return metrics, batch.outputs(logits)


class ClassifyScores(Scores[ClassifyConfig]):
    @property
    def names(self) -> Sequence[str]:
        if self.config.is_regression:
            return ("pearson", "spearman", "loss")
        return ("accuracy", "f1", "matthews", "loss")

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        assert isinstance(dataset.examples, Sequences)
        logits = evaluation.outputs
        labels = dataset.examples.labels
        if self.config.is_regression:
            return correlations(logits[:, 0], labels)
        return class_scores(logits.argmax(axis=-1), labels, classes=len(self.config.label_names))

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        if self.config.is_regression:
            return [{"prediction": value} for value in outputs[:, 0].tolist()]
        return [
            {
                "prediction": self.config.label_names[probabilities.argmax()],
                "score": float(probabilities.max()),
            }
            for probabilities in softmax(outputs)
        ]


CLASSIFY = Task(
    name="classify",
    head="classify",
    config=ClassifyConfig,
    features=ClassifyFeatures,
    objective=ClassifyObjective,
    scores=ClassifyScores,
    default_model=FAMILIES["bert"].sizes["base"],
)


def _as_numbers(seen: Sequence[tuple[str, Row]]) -> list[float]:
    for label, row in seen:
        if not re.fullmatch(_NUMBER, label) or not math.fabs(float(label.replace(",", "."))) < 1e18:
            raise row.error(
                f"the label {label!r} is not a number below 1e18, as regression needs. Correct it, or "
                "for classes, use --set task.regression=false."
            )
    with_commas = [(label, row) for label, row in seen if "," in label]
    if with_commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label) for label, _ in with_commas):
        label, row = with_commas[0]
        raise row.error(f"the comma in {label!r} may mark thousands or decimals. Use a point, or none.")
    return [float(label.replace(",", ".")) for label, _ in seen]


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
