"""A task is three small parts, and a fourth if its model generates text.

| part       | runs on | turns                                 |
| ---------- | ------- | ------------------------------------- |
| Features   | host    | files into records, and into examples |
| Objective  | devices | a batch into a loss and outputs       |
| Scores     | host    | outputs into predictions and metrics  |
| Generation | host    | texts into prompts                    |
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from meshloom.decode.strategy import DECODER_NEW_TOKENS
from meshloom.errors import InputError
from meshloom.models.config import Head, HeadKind, Model, ModelConfig
from meshloom.models.family import Family
from meshloom.models.registry import FAMILIES
from meshloom.nn.attention.spec import Feature
from meshloom.nn.context import Context
from meshloom.pretrained.folder import PretrainedModel
from meshloom.tasks.features import C, Dataset, Features
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import LossFunction, Metrics
from meshloom.training.router_losses import with_router_losses

F = TypeVar("F", bound="Features[Any]")

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Objective(ABC, Generic[C]):
    config: C
    model: ModelConfig

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def __call__(self, model: Model, batch: Any, ctx: Context) -> tuple[Metrics, Outputs | None]: ...

    @property
    def loss(self) -> LossFunction:
        """What training minimises."""
        if not self.model.experts:
            return self.task_loss
        return with_router_losses(self.task_loss, balance=self.model.balance_loss, z=self.model.router_z_loss)

    @property
    def task_loss(self) -> LossFunction:
        """Without any terms that the model adds."""
        return lambda model, batch, ctx: self(model, batch, ctx)[0]

    def flops(self, counts: Mapping[str, int]) -> float:
        """A step's matrix products, forward and back, as usually counted: every layer on every token."""
        examples = max(counts.get("texts", counts["examples"]), 1)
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

    def usual_name(self, dataset: Dataset) -> str:
        """For a task whose held-out data decides which of those it has."""
        return self.names[0]

    def condensed(self, dataset: Dataset, outputs: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """What an evaluation keeps of a batch's outputs, which are for the labels of these numbers."""
        return outputs

    def loss(self, dataset: Dataset, evaluation: Evaluation) -> float:
        """One that couples examples is no sum over the batches."""
        return evaluation.figures["loss"]

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        """The scores that are not sums over the batches."""
        return {}

    def predictions(self, dataset: Dataset, outputs: Any) -> list[Prediction]:
        """From the objective's outputs, or from the tokens generated after each prompt."""
        raise InputError("This model has no head that predicts. Fine-tune it first, with `train --init`.")

    def predicted(self, dataset: Dataset, outputs: Any) -> Sequence[Any]:
        """Only each `prediction`, from what an evaluation kept."""
        return [each["prediction"] for each in self.predictions(dataset, outputs)]

    def mistakes(self, dataset: Dataset, outputs: Any) -> list[dict[str, Any]]:
        """The most confident ones of an evaluation."""
        return []

    def outputs_per_record(self) -> int:
        """About how many numbers, so that `predict` can bound what it holds."""
        return 1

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

    default_new_tokens: ClassVar[int] = DECODER_NEW_TOKENS
    """For a decoder, if neither the user nor the model says how many to generate."""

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
    settings_of: Callable[[PretrainedModel], Mapping[str, Any]] = lambda pretrained: {}
    """Those that follow from a model's files, besides its config."""
    inference_defaults: Callable[[Head], Mapping[str, Any]] = lambda head: {}
    """The settings with which a model is used, where it records none of its own."""
    predicts_as: str | None = None
    """The task that makes predictions with its models, if that is another."""
    attention_features: frozenset[Feature] = frozenset()
    """What its batches ask of a kernel, besides what the model does."""
    has_reference: bool = False
    """Whether its examples need the log-probabilities of a reference model."""

    def suits(self, family: Family) -> bool:
        """Without a head, an encoder-decoder has no one vector for a token."""
        is_pooled = self.head == "none"
        return self.head in family.classes and not (
            is_pooled and family.defaults.structure == "encoder-decoder"
        )

    @property
    def families(self) -> list[str]:
        return [name for name, family in FAMILIES.items() if self.suits(family)]
