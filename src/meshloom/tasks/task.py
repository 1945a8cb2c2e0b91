"""What a job is made of, apart from the trainer: its examples, its loss, its scores and its predictions."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.batches import Arrays, Examples
from meshloom.data.corpus import Corpus, DataConfig, trained_tokenizer
from meshloom.data.order import Order, Share
from meshloom.data.packing import one_per_row
from meshloom.errors import InputError
from meshloom.mesh.layout import Layout
from meshloom.models import bert
from meshloom.models.heads import Head, Kind, ModelConfig
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy
from meshloom.readers.tables import Table
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Count, Loss, Mean, Metrics

C = TypeVar("C")
Rows = Mapping[str, jax.Array]
Raw = Corpus | Table | Mapping[str, Corpus | Table]
"""Data that has been found and checked, but not tokenised. A mixture has some for each of its tasks."""
Prediction = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    fingerprint: str
    summary: str
    records: Sequence[Any] = ()
    """What the task keeps of each row of a table, to score it or to word its prediction."""
    references: Sequence[Any] = ()
    """The right answer for each record."""
    prompts: Sequence[Sequence[int]] = ()
    """For a task whose predictions are written a token at a time."""
    part: str | None = None
    """Which task of a mixture the records belong to."""
    notes: Counter[str] = field(default_factory=Counter)
    """How many records were truncated, skipped and so on."""
    shares: tuple[Share, ...] = ()
    """For a mixture."""


@dataclass(frozen=True)
class Task(ABC, Generic[C]):
    config: C
    model: ModelConfig
    data: DataConfig
    tokenizer: Tokenizer
    cache: Path
    layout: Layout

    Config: ClassVar[type[Any]]
    kind: ClassVar[Kind]
    """Of the head that it trains."""
    usual_model: ClassVar[ModelConfig] = bert.SIZES["base"]
    sides: ClassVar[int] = 1
    """How many of an example's sizes count tokens: one, or its source's and its target's."""
    length: ClassVar[int | None] = None
    """For a model that does not say what it was trained with, if not as many tokens as it can take."""

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        return Table.read(paths, data)

    @classmethod
    def open_job(
        cls, config: C, data: DataConfig, held_out: Mapping[str, DataConfig], *, cache: Path
    ) -> tuple[Raw, dict[str, Raw]]:
        """The data to train on, and each held-out dataset."""
        return cls.open(data.paths, data, cache=cache), cls.open_held_out(config, data, held_out, cache=cache)

    @classmethod
    def open_held_out(
        cls, config: C, data: DataConfig, held_out: Mapping[str, DataConfig], *, cache: Path
    ) -> dict[str, Raw]:
        return {name: cls.open(each.paths, each, cache=cache) for name, each in held_out.items()}

    def open_to_score(self, paths: Sequence[str]) -> Raw:
        return self.open(paths, self.data, cache=self.cache)

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterable[str]:
        """To train a tokenizer on."""
        raise NotImplementedError

    @classmethod
    def new_tokenizer(cls, raw: Raw, data: DataConfig, config: C) -> Tokenizer:
        if isinstance(raw, Corpus):
            return raw.tokenizer()
        assert isinstance(raw, Table)
        if "input_ids" in raw.rows[0].fields:
            raise raw.rows[0].error(
                "this holds ids, and no text to train a tokenizer on. Name the one that made them with "
                "--tokenizer, or its model with --init."
            )
        return trained_tokenizer(cls.texts(raw, data), data)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer, config: C) -> Tokenizer:
        return tokenizer

    def settled(self, raw: Raw, head: Head | None) -> Self:
        """With the settings filled in that follow from the data, and from the head that the weights have."""
        return self

    def with_config(self, config: C) -> Self:
        return replace(self, config=config)

    def for_training(self) -> Self:
        """Without the settings that shape only the examples that are evaluated."""
        return self

    @property
    def head(self) -> Head:
        return Head(self.kind)

    @property
    @abstractmethod
    def score_names(self) -> Sequence[str]:
        """Those by which one checkpoint can be better than another, the usual one first."""

    @abstractmethod
    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset: ...

    @abstractmethod
    def forward(self, model: Any, rows: Rows, ctx: Context) -> tuple[Metrics, Outputs | None]: ...

    def blank_row(self) -> Arrays:
        """The arrays of a row of full length, for a look at the step without any data."""
        return blank_row(self.data.length, places=self.data.length)

    @abstractmethod
    def marks(self, row: Arrays) -> Mapping[int, str]:
        """In a row of one example: the positions that carry loss, with what is wanted there."""

    def tokens(self, row: Arrays) -> list[int]:
        """Of a row of one example, as `marks` numbers them."""
        return row["tokens"][row["segments"].astype(bool)].tolist()

    @property
    def end(self) -> int | None:
        """The token after which a written text stops."""
        return self.tokenizer.find("eos")

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        raise InputError("This model does not write text. Use `meshloom predict`, or a GPT-2 or a T5.")

    def prepare(
        self, texts: Sequence[str], places: Sequence[str]
    ) -> tuple[list[list[int]], list[dict[str, Any]]]:
        """The prompts of `generate`, and what it is to report beside each text."""
        return self.prompts(texts, places), [{} for _ in texts]

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        """Figures to add to a step's line of the log, given the line before it."""
        return {}

    def loss(self, model: Any, rows: Rows, ctx: Context) -> Metrics:
        return self.forward(model, rows, ctx)[0]

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        """Those that are not sums over the batches."""
        return {}

    def scores_writing(self, dataset: Dataset) -> bool:
        """Whether an evaluation writes after each prompt, for `written_scores`."""
        return False

    def written_scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return {}

    def predictions(self, dataset: Dataset, outputs: Any) -> list[Prediction]:
        """From the outputs of `forward`, or from the tokens written after each prompt."""
        raise InputError("This model has no head that predicts. Fine-tune it first, with `train --init`.")

    def input_of(self, dataset: Dataset, number: int) -> str:
        """A record's text, to show beside its prediction."""
        if dataset.prompts:
            return self.tokenizer.decode(dataset.prompts[number])
        return self.tokenizer.decode(self.tokens(row_of(dataset.examples, number)))

    def flops(self, counts: Mapping[str, int]) -> float:
        """A step's matrix products, forward and back, as usually counted: every layer on every token."""
        per_token = self.model.flops_per_token(length=counts["tokens"] / max(counts["examples"], 1))
        per_prediction = 2 * self.model.embed * (self.model.vocab or 0)
        return 3 * (counts["tokens"] * per_token + counts.get("predictions", 0) * per_prediction)


def blank_row(length: int, *, places: int | None = None) -> Arrays:
    row: Arrays = {name: np.zeros(length, np.int32) for name in ("tokens", "types", "segments", "positions")}
    row["example_bits"] = np.zeros(length, np.uint32)
    return row | {name: np.zeros(places, np.int32) for name in ("at", "targets", "numbers") if places}


def row_of(examples: Examples, number: int) -> Arrays:
    """A row that holds only this example."""
    picks = Order(len(examples), seed=0).unshuffled(np.array([number]))
    arrays = examples.lay_out(picks, one_per_row(examples.sizes(picks)), 1)
    return {name: values[0] for name, values in arrays.items()}


def counts(rows: Rows) -> dict[str, Loss | Mean | Count]:
    """The metrics that every task has."""
    is_token = rows["segments"] > 0
    return {
        "examples": Count((is_token & (rows["positions"] == 0)).sum()),
        "tokens": Count(is_token.sum()),
        "fill": Mean(is_token.sum(), jnp.asarray(is_token.size)),
    }


def sums(values: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(counted, values.astype(jnp.float32), 0).sum(), counted.sum(dtype=jnp.float32)


def class_metrics(logits: jax.Array, rows: Rows) -> dict[str, Loss | Mean | Count]:
    """For a class at each place that is read."""
    counted = rows["numbers"] > 0
    targets = rows["targets"]
    return {
        "loss": Loss(*sums(cross_entropy(logits, targets)[0], counted)),
        "accuracy": Mean(*sums(logits.argmax(axis=-1) == targets, counted)),
    }


def token_metrics(
    total: jax.Array, right: jax.Array, *, counted: jax.Array
) -> dict[str, Loss | Mean | Count]:
    """From the sums of `vocab_loss`."""
    weight = counted.sum(dtype=jnp.float32)
    return {"predictions": Count(counted.sum()), "loss": Loss(total, weight), "accuracy": Mean(right, weight)}


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
