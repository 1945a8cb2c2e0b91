"""A task is three small parts, and a fourth if its model generates text.

| part       | runs on | turns                                 |
| ---------- | ------- | ------------------------------------- |
| Features   | host    | files into records, and into examples |
| Objective  | devices | a batch into a loss and outputs       |
| Scores     | host    | outputs into predictions and metrics  |
| Generation | host    | texts into prompts                    |
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from meshloom.data.batches import Examples
from meshloom.data.corpus import Corpus, DataConfig, trained_tokenizer
from meshloom.data.order import MixtureSource
from meshloom.errors import InputError
from meshloom.mesh.layout import Layout
from meshloom.models.config import Head, HeadKind, Model, ModelConfig
from meshloom.nn.context import Context
from meshloom.readers.tables import Table
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Metrics

C = TypeVar("C")
"""The dataclass of a task's own settings, whose keys start with `task.`."""
F = TypeVar("F", bound="Features[Any]")

Mode = Literal["train", "eval", "predict"]
"""What some data is for. Data to predict on needs no labels."""
Records = Corpus | Table | Mapping[str, Corpus | Table]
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
    """For a task whose predictions are generated."""
    notes: Counter[str] = field(default_factory=Counter)
    """How many records were truncated, skipped and so on."""
    part: str | None = None
    """Which task of a mixture the records belong to."""
    mixture: tuple[MixtureSource, ...] = ()


@dataclass(frozen=True)
class Features(ABC, Generic[C]):
    config: C
    data: DataConfig
    model: ModelConfig
    cache: Path
    layout: Layout

    def read(self, data: DataConfig, mode: Mode) -> Records:
        return Table.read(data.paths, data)

    def read_held_out(self, datasets: Mapping[str, DataConfig]) -> dict[str, Records]:
        return {name: self.read(data, "eval") for name, data in datasets.items()}

    def texts(self, table: Table) -> Iterable[str]:
        """To train a tokenizer on. A task that reads only running text needs none."""
        return ()

    def train_tokenizer(self, records: Records) -> Tokenizer:
        if isinstance(records, Corpus):
            return records.tokenizer()
        assert isinstance(records, Table)
        if "input_ids" in records.rows[0].fields:
            raise records.rows[0].error(
                "this holds ids, and no text to train a tokenizer on. Name the one that made them with "
                "--tokenizer, or its model with --init."
            )
        return trained_tokenizer(self.texts(records), self.data)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        """With the settings filled in that follow from the data, and from the pretrained model's head."""
        return self

    def with_config(self, config: C) -> Self:
        return replace(self, config=config)

    @abstractmethod
    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset: ...

    @abstractmethod
    def blank_row(self) -> Any:
        """A row of a batch at full length, for a look at the step without any data."""

    @abstractmethod
    def shown_labels(self, row: Any, tokenizer: Tokenizer) -> Mapping[int, str]:
        """For the preview of a row: the tokens that carry loss, each with its label, or "" for itself."""


@dataclass(frozen=True)
class Objective(ABC, Generic[C]):
    config: C
    model: ModelConfig

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def __call__(self, model: Model, batch: Any, ctx: Context) -> tuple[Metrics, Outputs | None]: ...

    def loss(self, model: Model, batch: Any, ctx: Context) -> Metrics:
        return self(model, batch, ctx)[0]

    def flops(self, counts: Mapping[str, int]) -> float:
        """A step's matrix products, forward and back, as usually counted: every layer on every token."""
        examples = max(counts["examples"], 1)
        per_example = self.model.flops_per_text(length=counts["tokens"] / examples)
        per_prediction = 2 * self.model.word_size * (self.model.vocab or 0)
        return 3 * (examples * per_example + counts.get("predictions", 0) * per_prediction)


@dataclass(frozen=True)
class Scores(ABC, Generic[C]):
    config: C
    tokenizer: Tokenizer

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """Of the scores by which one checkpoint can be better than another, the usual one first."""

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        """The scores that are not sums over the batches."""
        return {}

    def predictions(self, dataset: Dataset, outputs: Any) -> list[Prediction]:
        """From the objective's outputs, or from the tokens generated after each prompt."""
        raise InputError("This model has no head that predicts. Fine-tune it first, with `train --init`.")

    def input_text(self, dataset: Dataset, number: int) -> str:
        """A record's text, to show beside its prediction."""
        if dataset.prompts:
            return self.tokenizer.decode(dataset.prompts[number])
        return self.tokenizer.decode(only_row(dataset.examples, number).token_ids())

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        """Figures to add to a step's line of the log, given the line before it."""
        return {}


class Prompt(NamedTuple):
    ids: list[int]
    details: Mapping[str, Any] = {}
    """What `generate` reports beside the text."""


@dataclass(frozen=True)
class Generation(ABC, Generic[F]):
    features: F
    tokenizer: Tokenizer

    @abstractmethod
    def prompts(self, texts: Sequence[str], locations: Sequence[str]) -> list[Prompt]:
        """`locations` name the texts in an error."""

    @property
    @abstractmethod
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens after which a text ends."""

    def text(self, prompt: Prompt, ids: Sequence[int]) -> str:
        """Of the tokens generated after a prompt. Sentinels show if the prompt has some."""
        has_sentinels = not set(self.tokenizer.sentinels).isdisjoint(prompt.ids)
        return self.tokenizer.decode(ids, sentinels=has_sentinels)

    def is_scored(self, dataset: Dataset) -> bool:
        """Whether an evaluation generates after each prompt, for `scores`."""
        return False

    def scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    """That of its recipe."""
    head: HeadKind
    config: type[Any]
    features: type[Features[Any]]
    objective: type[Objective[Any]]
    scores: type[Scores[Any]]
    generation: type[Generation[Any]] | None = None
    default_model: ModelConfig
    default_length: int | None = None
    """For a model that does not say what it was trained with, if not as many tokens as it can take."""
