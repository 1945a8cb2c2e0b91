"""What a job is made of, apart from the trainer: its examples, its loss, its scores and its predictions."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.batches import Arrays, Examples
from meshloom.data.corpus import Corpus, DataConfig, trained_tokenizer
from meshloom.data.tables import Table
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import InputError
from meshloom.models.heads import Head, ModelConfig
from meshloom.nn.context import Context
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Count, Loss, Mean, Metrics

C = TypeVar("C")
Rows = Mapping[str, jax.Array]
Raw = Corpus | Table
"""Data that has been found and checked, but not tokenised."""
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
    notes: Counter[str] = field(default_factory=Counter)
    """How many records were truncated, skipped and so on."""


@dataclass(frozen=True)
class Task(ABC, Generic[C]):
    config: C
    model: ModelConfig
    data: DataConfig
    tokenizer: Tokenizer
    cache: Path

    Config: ClassVar[type[Any]]
    length: ClassVar[int | None] = None
    """For a model that does not say what it was trained with, if not as many tokens as it can take."""

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        return Table.read(paths, data)

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterable[str]:
        """To train a tokenizer on."""
        raise NotImplementedError

    @classmethod
    def new_tokenizer(cls, raw: Raw, data: DataConfig) -> Tokenizer:
        if isinstance(raw, Corpus):
            return raw.tokenizer()
        if "input_ids" in raw.rows[0].fields:
            raise raw.rows[0].error(
                "this holds ids, and no text to train a tokenizer on. Name the one that made them with "
                "--tokenizer, or its model with --init."
            )
        return trained_tokenizer(cls.texts(raw, data), data)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def settled(self, raw: Raw, head: Head | None) -> Self:
        """With the settings filled in that follow from the data, and from the head that the weights have."""
        return self

    def with_config(self, config: C) -> Self:
        return type(self)(config, self.model, self.data, self.tokenizer, self.cache)

    def for_training(self) -> Self:
        """Without the settings that shape only the examples that are evaluated."""
        return self

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @property
    @abstractmethod
    def score_names(self) -> Sequence[str]:
        """Those by which one checkpoint can be better than another, the usual one first."""

    @abstractmethod
    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset: ...

    @abstractmethod
    def forward(self, model: Any, rows: Rows, ctx: Context) -> tuple[Metrics, Outputs | None]: ...

    @abstractmethod
    def marks(self, row: Arrays) -> Mapping[int, str]:
        """In a row of one example: the positions that carry loss, with what is wanted there."""

    def loss(self, model: Any, rows: Rows, ctx: Context) -> Metrics:
        return self.forward(model, rows, ctx)[0]

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        """Those that are not sums over the batches."""
        return {}

    def predictions(self, dataset: Dataset, outputs: Any) -> list[Prediction]:
        """From the outputs of `forward`, or from the tokens written after each prompt."""
        raise InputError("This model has no head that predicts. Fine-tune it first, with `train --init`.")

    def flops(self, counts: Mapping[str, int]) -> float:
        """A step's matrix products, forward and back, as usually counted: every layer on every token."""
        per_token = self.model.flops_per_token(length=counts["tokens"] / max(counts["examples"], 1))
        per_prediction = 2 * self.model.embed * (self.model.vocab or 0)
        return 3 * (counts["tokens"] * per_token + counts.get("predictions", 0) * per_prediction)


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


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
