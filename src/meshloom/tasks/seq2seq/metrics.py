"""Scores of written texts against their targets."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshloom.errors import require
from meshloom.tasks.scores import answer_scores, class_scores, rouge
from meshloom.tasks.seq2seq.config import Wording, metric_named
from meshloom.tasks.user_code import call


def text_scores(written: Sequence[Any], targets: Sequence[Any], wording: Wording) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    said, right = ([str(text) for text in texts] for texts in (written, targets))
    pairs = list(zip(said, right, strict=True))
    for metric in wording.metrics:
        match name := metric_named(metric):
            case "bleu":
                scores |= _bleu(said, right, wording)
            case "rouge":
                scores |= rouge(said, [[target] for target in right])
            case "accuracy":
                scores[name] = float(np.mean([a == b for a, b in zip(written, targets, strict=True)]))
            case "f1" if wording.classes and set(right) <= set(wording.classes):
                scores[name] = _class_f1(pairs, wording.classes)
            case "exact_match" | "f1":
                scores[name] = float(np.mean([answer_scores(a, [b])[name == "f1"] for a, b in pairs]))
            case _:
                scores |= _of_user(metric, written, targets)
    return scores


def _bleu(said: Sequence[str], right: Sequence[str], wording: Wording) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU  # Slow to import.

    bleu = BLEU(lowercase=wording.bleu_lowercase, tokenize=wording.bleu_tokenizer, force=True)
    return {"bleu": bleu.corpus_score(said, [right]).score, "bleu_signature": str(bleu.get_signature())}


def _class_f1(pairs: Sequence[tuple[str, str]], classes: Sequence[str]) -> float:
    """As in T5's paper, a text that is no class counts as a wrong one."""
    right = np.array([classes.index(target) for _, target in pairs])
    said = np.array([classes.index(text) if text in classes else -1 for text, _ in pairs])
    return class_scores(np.where(said < 0, (right + 1) % len(classes), said), right, classes=len(classes))[
        "f1"
    ]


def _of_user(metric: str, written: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
    result = call(metric, list(written), list(targets), place="Scoring")
    scores = result if isinstance(result, Mapping) else {metric.rpartition(":")[2]: result}
    require(
        all(isinstance(value, numbers.Real) for value in scores.values())
        and not {"step", "dataset"} & set(scores),
        f"{metric} gave {result!r:.60}. Return a number, or a dict of them without `step` or `dataset`.",
    )
    return {str(name): float(value) for name, value in scores.items()}
