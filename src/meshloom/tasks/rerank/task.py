"""The losses and the scores of `rerank`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Integer

from meshloom.models.config import Head, default_labels
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.tasks.features import Dataset
from meshloom.tasks.rerank.config import RerankConfig, settings_of
from meshloom.tasks.rerank.features import HeldOutPairs, RerankFeatures
from meshloom.tasks.search import ranking
from meshloom.tasks.search.lists import ListBatch, list_counts
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.class_scores import regression_scores
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.shared.metrics import sigmoid
from meshloom.tasks.task import Objective, Prediction, Scores, Task
from meshloom.training.coupled import CoupledLoss
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Loss, LossFunction, Metrics


class _Facts(NamedTuple):
    is_pair: Integer[Array, "examples places"]
    labels: Float[Array, "examples places"]
    counts: Metrics


class RerankObjective(Objective[RerankConfig]):
    @property
    def head(self) -> Head:
        return Head("classify", default_labels(1))

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)[..., 0]
        targets = jnp.clip(batch.labels / (self.config.max_label or 1), 0, 1)
        loss = Loss(*masked_sum(optax.sigmoid_binary_cross_entropy(logits, targets), batch.mask))
        return counts(batch.tokens) | {"loss": loss}, batch.outputs(logits)

    @property
    def task_loss(self) -> LossFunction:
        return super().task_loss if self.config.loss == "binary" else CoupledLoss(_gather, _listwise)


def _gather(model: Classifier, batch: ListBatch, ctx: Context) -> tuple[jax.Array, _Facts]:
    facts = _Facts(
        batch.listed(batch.mask.astype(jnp.int32)), batch.listed(batch.labels), counts(batch.tokens)
    )
    return batch.listed(model(batch.tokens, ctx, batch.indices)[..., 0]), facts


def _listwise(logits: jax.Array, facts: _Facts, ctx: Context) -> Metrics:
    """The cross-entropy of a softmax over each list, against each label's share (Bruch et al., 2019)."""
    is_list = facts.is_pair[:, 0] > 0
    shares = facts.labels / jnp.maximum(facts.labels.sum(axis=1, keepdims=True), 1e-30)
    log_probs = jax.nn.log_softmax(jnp.where(facts.is_pair > 0, logits, -1e9))
    loss = Loss(*masked_sum(-(shares * log_probs).sum(axis=1), is_list))
    return list_counts(facts.counts, is_list) | {"loss": loss}


class RerankScores(Scores[RerankConfig]):
    @property
    def names(self) -> Sequence[str]:
        return *ranking.NAMES, "spearman", "pearson", "loss"

    def usual_name(self, dataset: Dataset) -> str:
        """Where most queries have one document, any model ranks them alike."""
        assert isinstance(dataset, HeldOutPairs)
        return ranking.NAMES[0] if np.median(dataset.by_query.sizes) > 1 else "spearman"

    def loss(self, dataset: Dataset, evaluation: Evaluation) -> float:
        if self.config.loss == "binary":
            return super().loss(dataset, evaluation)
        losses = [
            np.logaddexp.reduce(logits) - labels @ logits / labels.sum()
            for logits, labels, _ in _by_query(dataset, evaluation.outputs)
            if labels.any()
        ]
        return float(np.mean(losses)) if losses else 0.0

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        """Of equal scores, the less relevant document comes first."""
        assert isinstance(dataset, HeldOutPairs)
        lists = list(_by_query(dataset, evaluation.outputs))
        scores: dict[str, Any] = {"queries": len(lists)}
        scores |= ranking.ranking_scores(
            (labels[ranking.ranked(logits, labels)], judged) for logits, labels, judged in lists
        )
        if dataset.missed:
            as_retrieved = ranking.ranking_scores((labels, judged) for _, labels, judged in lists)
            scores["retriever_ndcg_at_10"] = as_retrieved["ndcg_at_10"]
        labels = np.array(dataset.references)
        correlations = regression_scores(self._activated(evaluation.outputs), labels, ["score"])
        # The loss fits the sigmoid to the labels, whatever the activation is.
        errors = regression_scores(
            sigmoid(evaluation.outputs) * (self.config.max_label or 1), labels, ["score"]
        )
        return scores | correlations | {name: errors[name] for name in ("mae", "rmse")}

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        scores = iter(self._activated(outputs).tolist())
        return [
            {"prediction": next(scores) if size is None else [next(scores) for _ in range(size)]}
            for size in dataset.records
        ]

    def predicted(self, dataset: Dataset, outputs: np.ndarray) -> Sequence[Any]:
        return self._activated(outputs).tolist()

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits) if self.config.activation == "sigmoid" else logits.astype(float)


def _by_query(dataset: Dataset, logits: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The logits and the labels of its documents, and the labels of all that are judged."""
    assert isinstance(dataset, HeldOutPairs)
    labels = np.maximum(dataset.references, 0)
    for query in np.arange(len(dataset.by_query.sizes))[:, None]:
        _, own = dataset.by_query.all_of(query)
        missed = dataset.missed_labels[dataset.missed.all_of(query)[1]] if dataset.missed else np.zeros(0)
        yield logits[own].astype(float), labels[own], np.append(labels[own], missed)


RERANK = Task(
    name="rerank",
    head="classify",
    config=RerankConfig,
    features=RerankFeatures,
    objective=RerankObjective,
    scores=RerankScores,
    default_model=FAMILIES["bert"].sizes["base"],
    settings_of=settings_of,
)
