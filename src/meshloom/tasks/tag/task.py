"""The loss and the scores of `tag`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.tasks.features import Dataset
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.class_scores import class_scores
from meshloom.tasks.shared.losses import class_metrics, counts
from meshloom.tasks.shared.metrics import entities, entity_scores, softmax
from meshloom.tasks.shared.sequences import Sequences
from meshloom.tasks.tag.features import TagConfig, TagFeatures
from meshloom.tasks.tag.words import Sentence
from meshloom.tasks.task import Objective, Prediction, Scores, Task
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Metrics


class TagObjective(Objective[TagConfig]):
    @property
    def head(self) -> Head:
        return Head("tag", self.config.label_names)

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)
        weights = self.config.weights if ctx.is_training else None
        return counts(batch.tokens) | class_metrics(logits, batch, weights), batch.outputs(logits)


class TagScores(Scores[TagConfig]):
    @property
    def names(self) -> Sequence[str]:
        entity_names = ("f1", "precision", "recall") if self.config.has_entities else ()
        return (*entity_names, "accuracy", "macro_f1", "loss")

    def condensed(self, dataset: Dataset, logits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=-1)

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        scores = {"examples": len(dataset.records)}
        if self.config.has_entities:
            return scores | entity_scores(self.predicted(dataset, evaluation.outputs), dataset.references)
        assert isinstance(dataset.examples, Sequences)
        of_words = class_scores(evaluation.outputs, dataset.examples.labels, self.config.label_names)
        return scores | {key: x for key, x in of_words.items() if key not in ("f1", "f1_class", "matthews")}

    def predicted(self, dataset: Dataset, outputs: np.ndarray) -> list[list[str]]:
        return [self._tags(numbers) for numbers in _by_sentence(dataset, outputs)]

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        logits = outputs.reshape(-1, len(self.config.label_names))  # There may be no word at all.
        return list(map(self._predict, dataset.records, _by_sentence(dataset, softmax(logits))))

    def outputs_per_record(self) -> int:
        return 32 * len(self.config.label_names)

    def input_text(self, dataset: Dataset, number: int) -> str:
        return " | ".join(dataset.records[number].words)

    def _tags(self, numbers: np.ndarray) -> list[str]:
        return [self.config.label_names[number] for number in numbers]

    def _predict(self, sentence: Sentence, probabilities: np.ndarray) -> Prediction:
        tags = self._tags(probabilities.argmax(axis=-1))
        prediction: Prediction = {"prediction": tags, "words": sentence.words}
        if self.config.has_entities:
            prediction["entities"] = list(_entities(sentence, tags, probabilities.max(axis=-1)))
        return prediction


TAG = Task(
    name="tag",
    head="tag",
    config=TagConfig,
    features=TagFeatures,
    objective=TagObjective,
    scores=TagScores,
    default_model=FAMILIES["bert"].sizes["base"],
    inference_defaults=lambda head: {"task.labels": head.labels or None},
)


def _by_sentence(dataset: Dataset, values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(sentence.words) for sentence in dataset.records])[:-1])


def _entities(sentence: Sentence, tags: Sequence[str], scores: np.ndarray) -> Iterator[dict[str, Any]]:
    for kind, start, end in entities(tags):
        entity = {"type": kind, "text": " ".join(sentence.words[start:end]), "start": start, "end": end}
        if sentence.text is not None:
            first = sentence.offsets[start][0]
            last = sentence.offsets[end - 1][1]
            entity |= {"text": sentence.text[first:last], "start_char": first, "end_char": last}
        yield entity | {"score": float(scores[start:end].mean())}
