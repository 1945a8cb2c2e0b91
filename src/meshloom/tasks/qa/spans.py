"""From the logits of a question's windows to its best answers, and from answers to SQuAD's scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshloom.tasks.shared.metrics import answer_scores


class Window(NamedTuple):
    start: int
    """Where its part of the context starts among its tokens."""
    offsets: np.ndarray
    """The characters of each token of that part."""


class Span(NamedTuple):
    logit: float
    start: int
    end: int


def best_spans(
    windows: Sequence[Window], logits: Sequence[np.ndarray], *, count: int, max_tokens: int
) -> list[Span]:
    """Best first, in characters. A span that lies in two windows counts once, with its better logit."""
    found: dict[tuple[int, int], float] = {}
    for (first, offsets), window_logits in zip(windows, logits, strict=True):
        size = len(offsets)
        start_logits, end_logits = window_logits[first : first + size].T
        starts, widths = np.indices((size, min(max_tokens, size))).reshape(2, -1)
        ends = starts + widths
        is_inside = ends < size
        starts = starts[is_inside]
        ends = ends[is_inside]
        sums = start_logits[starts] + end_logits[ends]
        top = np.argpartition(-sums, count)[:count] if len(sums) > count else range(len(sums))
        for best in top:
            bounds = (int(offsets[starts[best], 0]), int(offsets[ends[best], 1]))
            found[bounds] = max(found.get(bounds, -np.inf), float(sums[best]))
    return sorted((Span(logit, *bounds) for bounds, logit in found.items()), reverse=True)[:count]


def squad_scores(
    predictions: Sequence[dict[str, Any]], references: Sequence[Sequence[str]], *, no_answer: bool
) -> dict[str, float]:
    def scored(texts: Sequence[str]) -> np.ndarray:
        return np.array(list(map(answer_scores, texts, references)))

    def named(values: np.ndarray, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}exact_match": float(values[0]), f"{prefix}f1": float(values[1])}

    actual = scored([each["prediction"] for each in predictions])
    scores = named(actual.mean(axis=0))
    answerable = np.array(list(map(bool, references)))
    if not no_answer:
        return scores
    for prefix, subset in (("has_answer_", answerable), ("no_answer_", ~answerable)):
        if subset.any():
            scores |= named(actual[subset].mean(axis=0), prefix)
    # Raising the threshold turns the questions from no answer to their best span, one after another.
    odds = np.array([each["no_answer_odds"] for each in predictions])
    spans = scored([next((a["text"] for a in each["answers"] if a["text"]), "") for each in predictions])
    unanswered = scored(["" for _ in predictions])
    order = odds.argsort(kind="stable")
    totals = unanswered.sum(axis=0) + np.vstack([[0, 0], (spans - unanswered)[order].cumsum(axis=0)])
    thresholds = np.concatenate([[odds.min() - 1], odds[order]])
    totals[:-1][thresholds[:-1] == thresholds[1:]] = -1  # No threshold falls between equal odds.
    best = named(totals.max(axis=0) / len(odds), "best_")
    return scores | best | {"best_threshold": float(thresholds[totals[:, 1].argmax()])}
