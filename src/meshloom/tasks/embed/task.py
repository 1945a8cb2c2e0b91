"""The scores of `embed`, from the vectors of all held-out texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshloom.models.registry import FAMILIES
from meshloom.tasks.embed.config import EmbedConfig, settings_of
from meshloom.tasks.embed.features import EmbedFeatures, HeldOutTexts
from meshloom.tasks.embed.objective import EmbedObjective
from meshloom.tasks.embed.texts import Judgements
from meshloom.tasks.features import Dataset
from meshloom.tasks.search import ranking
from meshloom.tasks.search.lists import Groups
from meshloom.tasks.shared.batches import only_row
from meshloom.tasks.shared.class_scores import regression_scores
from meshloom.tasks.task import Prediction, Scores, Task
from meshloom.training.evaluation import Evaluation

_SIMILARITIES_AT_ONCE = 1 << 24


class EmbedScores(Scores[EmbedConfig]):
    @property
    def names(self) -> Sequence[str]:
        return *ranking.NAMES, "spearman", "pearson", "loss"

    def usual_name(self, dataset: Dataset) -> str:
        return "spearman" if dataset.references else ranking.NAMES[0]

    def loss(self, dataset: Dataset, evaluation: Evaluation) -> float:
        """That of training, as if all the held-out data were one batch, and of whole vectors only."""
        assert isinstance(dataset, HeldOutTexts)
        judgements = dataset.judgements
        vectors = self._compared(evaluation.outputs, self.config.dimensions)
        scale = self.config.chosen_scale
        if dataset.references:
            return _cosent_loss(scale * _of_pairs(vectors, judgements), judgements.labels)
        losses = []
        for scores, labels, _ in _by_query(vectors, judgements):
            positives = scale * scores[labels > 0].astype(float)
            of_negatives = np.logaddexp.reduce(scale * scores[labels <= 0].astype(float), initial=-np.inf)
            losses.append(np.logaddexp(positives, of_negatives) - positives)
        return float(np.concatenate(losses).mean())

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        assert isinstance(dataset, HeldOutTexts)
        judgements = dataset.judgements
        examples = len(dataset.references) or len(np.unique(judgements.queries))
        scores = {"examples": examples, "texts": len(evaluation.outputs)}
        scores |= self._at_width(dataset, evaluation.outputs, self.config.dimensions)
        usual = self.usual_name(dataset)
        for width in self.config.shorter_widths(evaluation.outputs.shape[-1]):
            scores[f"{usual}_width_{width}"] = self._at_width(dataset, evaluation.outputs, width)[usual]
        return scores

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        return [{"prediction": vector} for vector in outputs[:, : self.config.dimensions].tolist()]

    def predicted(self, dataset: Dataset, outputs: np.ndarray) -> Sequence[Any]:
        assert isinstance(dataset, HeldOutTexts)
        return _of_pairs(self._compared(outputs, self.config.dimensions), dataset.judgements).tolist()

    def input_text(self, dataset: Dataset, number: int) -> str:
        assert isinstance(dataset, HeldOutTexts)
        pair = dataset.judgements.queries[number], dataset.judgements.documents[number]
        return " | ".join(self.tokenizer.decode(only_row(dataset.examples, n).token_ids()) for n in pair)

    def outputs_per_record(self) -> int:
        return 1024

    def _at_width(self, dataset: HeldOutTexts, outputs: np.ndarray, width: int | None) -> dict[str, Any]:
        vectors = self._compared(outputs, width)
        judgements = dataset.judgements
        if dataset.references:
            scores = regression_scores(_of_pairs(vectors, judgements), judgements.labels, ["score"])
            return {name: scores[name] for name in ("spearman", "pearson")}
        return ranking.ranking_scores(
            (labels[ranking.ranked(scores, tie_breaks)], labels[labels > 0])
            for scores, labels, tie_breaks in _by_query(vectors, judgements)
        )

    def _compared(self, outputs: np.ndarray, width: int | None) -> np.ndarray:
        """The vectors whose inner products are the similarities."""
        vectors = outputs[:, :width]
        if not self.config.is_cosine:
            return vectors
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _of_pairs(vectors: np.ndarray, judgements: Judgements) -> np.ndarray:
    return np.einsum("pe,pe->p", vectors[judgements.queries], vectors[judgements.documents], dtype=float)


def _by_query(vectors: np.ndarray, judgements: Judgements) -> Iterator[tuple[np.ndarray, ...]]:
    """Every document's score, label and tie break. Without ids, the less relevant of a tie comes first."""
    has_ids = bool(len(judgements.corpus))
    corpus = judgements.corpus if has_ids else np.unique(judgements.documents)
    column = np.full(len(judgements.texts), -1)
    column[corpus] = by_id = np.arange(len(corpus))
    judged = Groups(judgements.queries, np.arange(len(judgements.queries)), count=len(column))
    queries = np.unique(judgements.queries)
    # Each text is scored once, so that documents which share one tie exactly.
    distinct, of_document = np.unique(judgements.texts[corpus], return_inverse=True)
    documents = vectors[distinct].T
    at_once = max(_SIMILARITIES_AT_ONCE // len(corpus), 1)
    for start in range(0, len(queries), at_once):
        block = queries[start : start + at_once]
        for query, of_texts in zip(block, vectors[judgements.texts[block]] @ documents, strict=True):
            scores = of_texts[of_document]
            _, own = judged.all_of(query[None])
            labels = np.zeros(len(corpus))
            np.maximum.at(labels, column[judgements.documents[own]], judgements.labels[own])
            if column[query] >= 0 and labels[column[query]] <= 0:  # The query is itself another's document.
                scores[column[query]] = -np.inf
            yield scores, labels, by_id if has_ids else labels


def _cosent_loss(similarities: np.ndarray, labels: np.ndarray) -> float:
    order = np.argsort(labels)
    labels, similarities = labels[order], similarities[order]
    from_each_on = np.append(np.logaddexp.accumulate(-similarities[::-1])[::-1], -np.inf)
    terms = similarities + from_each_on[np.searchsorted(labels, labels, side="right")]
    return float(np.logaddexp.reduce(terms, initial=0))


EMBED = Task(
    name="embed",
    head="none",
    config=EmbedConfig,
    features=EmbedFeatures,
    objective=EmbedObjective,
    scores=EmbedScores,
    default_model=FAMILIES["bert"].sizes["base"],
    settings_of=settings_of,
)
