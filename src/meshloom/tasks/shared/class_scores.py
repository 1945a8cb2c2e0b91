"""The scores of classes and of regression, as scikit-learn and SciPy define them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_CONFUSION = 200
"""With more classes than this, there is no confusion matrix."""
_BITS_AT_ONCE = 1 << 24


def per_class(
    names: Sequence[str], hits: np.ndarray, guesses: np.ndarray, support: np.ndarray
) -> dict[str, Any]:
    return {
        name: {
            "precision": hit / max(guessed, 1),
            "recall": hit / max(true, 1),
            "f1": 2 * hit / max(guessed + true, 1),
            "support": true,
        }
        for name, hit, guessed, true in zip(
            names, hits.tolist(), guesses.tolist(), support.tolist(), strict=True
        )
    }


def class_scores(predicted: np.ndarray, references: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """With two classes, `f1` is that of the second. The macro mean is over the classes that occur."""
    classes = len(names)
    guesses, support, hits = (
        np.bincount(each, minlength=classes)
        for each in (predicted, references, references[predicted == references])
    )
    f1 = 2 * hits / np.maximum(guesses + support, 1)
    macro_f1 = float(f1[guesses + support > 0].mean())
    total = float(len(references))
    deviations = np.sqrt((total**2 - guesses @ guesses) * (total**2 - support @ support))
    scores: dict[str, Any] = {
        "f1": float(f1[1]) if classes == 2 else macro_f1,
        "f1_class": names[1] if classes == 2 else None,
        "macro_f1": macro_f1,
        "matthews": float((hits.sum() * total - guesses @ support) / deviations) if deviations else 0.0,
        "baseline_accuracy": float(support.max() / total),
        "per_class": per_class(names, hits, guesses, support),
    }
    if classes <= MAX_CONFUSION:
        cells = np.bincount(references * classes + predicted, minlength=classes**2)
        scores["confusion"] = cells.reshape(classes, classes).tolist()
    return scores


def multi_label_scores(predicted: np.ndarray, references: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Of labels that are packed as bits. Each label has a confusion matrix of its own."""

    def count(bits: np.ndarray) -> np.ndarray:
        parts = np.array_split(bits, 1 + 8 * bits.size // _BITS_AT_ONCE)
        return np.sum(
            [np.unpackbits(x, axis=-1, count=len(names)).sum(axis=0, dtype=int) for x in parts], axis=0
        )

    guesses, support, hits = map(count, (predicted, references, predicted & references))
    macro_f1 = float(np.mean(2 * hits / np.maximum(guesses + support, 1)))
    total = len(references)
    confusion = [[total - guesses - support + hits, guesses - hits], [support - hits, hits]]
    return {
        "f1": macro_f1,
        "f1_class": None,
        "macro_f1": macro_f1,
        "micro_f1": float(2 * hits.sum() / max(guesses.sum() + support.sum(), 1)),
        "baseline_accuracy": float(np.unique(references, axis=0, return_counts=True)[1].max() / total),
        "per_class": per_class(names, hits, guesses, support),
        "confusion": np.transpose(confusion, (2, 0, 1)).tolist(),
    }


def regression_scores(predicted: np.ndarray, references: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """With several outputs, the means over those, and each one's own."""
    columns = (each.reshape(len(each), -1).T for each in (predicted, references))
    by_output = list(map(_of_one_output, *columns))
    means: dict[str, Any] = {}
    for score in by_output[0]:
        values = [each[score] for each in by_output]
        means[score] = None if None in values else float(np.mean(values))
    return means if len(names) == 1 else means | {"per_output": dict(zip(names, by_output, strict=True))}


def _of_one_output(predicted: np.ndarray, references: np.ndarray) -> dict[str, Any]:
    def pearson(a: np.ndarray, b: np.ndarray) -> float | None:
        return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else None

    def ranks(values: np.ndarray) -> np.ndarray:
        _, which, ties = np.unique(values, return_inverse=True, return_counts=True)
        return (ties.cumsum() - (ties - 1) / 2)[which]

    return {
        "pearson": pearson(predicted, references),
        "spearman": pearson(ranks(predicted), ranks(references)),
        "mae": float(np.abs(predicted - references).mean()),
        "rmse": float(np.sqrt(np.square(predicted - references).mean())),
    }
