"""The loss and the scores of `classify`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.tasks.classify.config import ClassifyConfig
from meshloom.tasks.classify.features import ClassifyFeatures, as_prediction
from meshloom.tasks.features import Computed, Dataset
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.class_scores import class_scores, multi_label_scores, regression_scores
from meshloom.tasks.shared.losses import class_metrics, counts, masked_sum
from meshloom.tasks.shared.metrics import sigmoid, softmax
from meshloom.tasks.shared.sequences import Sequences
from meshloom.tasks.task import Objective, Prediction, Scores, Task
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Loss, Mean, Metrics

_MISTAKES = 20


class ClassifyObjective(Objective[ClassifyConfig]):
    @property
    def head(self) -> Head:
        return self.config.head

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)
        # An evaluation's loss is the plain one, so that those of different runs compare.
        weights = self.config.weights if ctx.is_training else None
        if self.config.is_regression:
            metrics = self._squared_error(logits, batch)
        elif self.config.is_multi_label:
            metrics = self._binary_cross_entropy(logits, batch, weights)
        else:
            metrics = class_metrics(logits, batch, weights)
        return counts(batch.tokens) | metrics, batch.outputs(logits)

    def _squared_error(self, outputs: jax.Array, batch: Batch) -> dict[str, Any]:
        targets = batch.labels.reshape(outputs.shape)
        if self.config.target_scale:
            targets = (targets - jnp.array([[self.config.target_mean]])) / jnp.array(
                [[self.config.target_scale]]
            )
        return {"loss": Loss(*masked_sum(jnp.square(outputs - targets).mean(axis=-1), batch.mask))}

    def _binary_cross_entropy(
        self, logits: jax.Array, batch: Batch, weights: Sequence[float] | None
    ) -> dict[str, Any]:
        is_true = jnp.unpackbits(batch.labels, axis=-1, count=logits.shape[-1]).astype(bool)
        of_positives = jax.nn.softplus(-logits) * (jnp.array([[weights]]) if weights else 1)
        losses = jnp.where(is_true, of_positives, jax.nn.softplus(logits))
        is_right = ((jax.nn.sigmoid(logits) > self.config.threshold) == is_true).all(axis=-1)
        return {
            "loss": Loss(*masked_sum(losses.mean(axis=-1), batch.mask)),
            "accuracy": Mean(*masked_sum(is_right, batch.mask)),
        }


class ClassifyScores(Scores[ClassifyConfig]):
    @property
    def names(self) -> Sequence[str]:
        if self.config.is_regression:
            return ("pearson", "spearman", "mae", "rmse", "loss")
        if self.config.is_multi_label:
            return ("macro_f1", "micro_f1", "f1", "accuracy", "loss")
        return ("accuracy", "f1", "macro_f1", "matthews", "loss")

    def condensed(self, dataset: Dataset, logits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Each `prediction` in the form of a label, with its `error`: 0 if right, and more if confident."""
        labels = _labels(dataset)[numbers]
        if self.config.is_regression:
            predicted = self._in_units(logits).reshape(labels.shape)
            errors = np.abs(predicted - labels).reshape(logits.shape).max(axis=-1)
        elif self.config.is_multi_label:
            probabilities = sigmoid(logits)
            is_said = probabilities > self.config.threshold
            is_true = np.unpackbits(labels, axis=-1, count=logits.shape[-1])
            predicted = np.packbits(is_said, axis=-1)
            errors = np.where(is_said == is_true, 0, np.abs(probabilities - is_true)).max(axis=-1)
        else:
            predicted = logits.argmax(axis=-1)
            errors = np.where(predicted == labels, 0, softmax(logits).max(axis=-1))
        kept = np.empty(len(logits), [("prediction", predicted.dtype, predicted.shape[1:]), ("error", float)])
        kept["prediction"] = predicted
        kept["error"] = errors
        return kept

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        predicted = evaluation.outputs["prediction"]
        if self.config.is_regression:
            return regression_scores(predicted, np.array(list(dataset.references)), self.config.label_names)
        scores = multi_label_scores if self.config.is_multi_label else class_scores
        return scores(predicted, _labels(dataset), self.config.label_names)

    def predicted(self, dataset: Dataset, outputs: np.ndarray) -> Sequence[Any]:
        return Computed(
            len(outputs), lambda number: as_prediction(outputs["prediction"][number], self.config)
        )

    def mistakes(self, dataset: Dataset, outputs: np.ndarray) -> list[dict[str, Any]]:
        assert dataset.row_numbers is not None
        predicted = self.predicted(dataset, outputs)
        worst = np.argsort(-outputs["error"], kind="stable")[:_MISTAKES].tolist()
        return [
            {
                "row": int(dataset.row_numbers[number]),
                "input": self.input_text(dataset, number),
                "prediction": predicted[number],
                "target": dataset.references[number],
                "error" if self.config.is_regression else "score": float(outputs["error"][number]),
            }
            for number in worst
            if outputs["error"][number] > 0
        ]

    def input_text(self, dataset: Dataset, number: int) -> str:
        return dataset.records[number]

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        if self.config.is_regression:
            values = self._in_units(outputs).tolist()
            return [{"prediction": each if len(each) > 1 else each[0]} for each in values]
        return list(
            map(self._prediction, sigmoid(outputs) if self.config.is_multi_label else softmax(outputs))
        )

    def outputs_per_record(self) -> int:
        return len(self.config.label_names)

    def _prediction(self, probabilities: np.ndarray) -> Prediction:
        names = self.config.label_names
        if self.config.is_multi_label:
            is_said = probabilities > self.config.threshold
            prediction: Any = [names[number] for number in np.flatnonzero(is_said)]
            score = np.where(is_said, probabilities, 1 - probabilities).min()  # Of the least certain label.
        else:
            prediction = names[probabilities.argmax()]
            score = probabilities.max()
        return {
            "prediction": prediction,
            "score": float(score),
            "probabilities": self._by_label(probabilities),
        }

    def _by_label(self, probabilities: np.ndarray) -> Mapping[str, float]:
        names = self.config.label_names
        if self.config.top_k is None:
            return dict(zip(names, probabilities.tolist(), strict=True))
        best = np.argsort(-probabilities, kind="stable")[: self.config.top_k]
        return {names[number]: float(probabilities[number]) for number in best}

    def _in_units(self, outputs: np.ndarray) -> np.ndarray:
        config = self.config
        return outputs.astype(float) * (config.target_scale or 1) + (config.target_mean or 0)


def _settings_of_head(head: Head) -> dict[str, Any]:
    return {
        "task.labels": head.labels or None,
        "task.regression": head.is_regression,
        "task.multi_label": head.multi_label,
        "task.standardize": False,  # Unless the model records that it was trained so.
    }


CLASSIFY = Task(
    name="classify",
    head="classify",
    config=ClassifyConfig,
    features=ClassifyFeatures,
    objective=ClassifyObjective,
    scores=ClassifyScores,
    default_model=FAMILIES["bert"].sizes["base"],
    inference_defaults=_settings_of_head,
)


def _labels(dataset: Dataset) -> np.ndarray:
    assert isinstance(dataset.examples, Sequences)
    return dataset.examples.labels
