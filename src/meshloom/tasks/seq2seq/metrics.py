"""Scores of generated texts against their targets."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshloom.errors import require
from meshloom.tasks.seq2seq.config import TextConfig, metric_named
from meshloom.tasks.shared.class_scores import class_scores
from meshloom.tasks.shared.metrics import answer_scores, rouge
from meshloom.tasks.shared.user_code import call


def text_scores(
    predictions: Sequence[Any], targets: Sequence[Any], text_config: TextConfig
) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    predicted = list(map(str, predictions))
    references = list(map(str, targets))
    pairs = list(zip(predicted, references, strict=True))
    for metric in text_config.metrics:
        name = metric_named(metric)
        match name:
            case "bleu":
                scores |= _bleu(predicted, references, text_config)
            case "rouge":
                scores |= rouge(predicted, [[target] for target in references])
            case "accuracy":
                scores[name] = float(np.mean([a == b for a, b in zip(predictions, targets, strict=True)]))
            case "f1" if text_config.classes and set(references) <= set(text_config.classes):
                scores[name] = _class_f1(pairs, text_config.classes)
            case "exact_match":
                scores[name] = float(np.mean([answer_scores(a, [b])[0] for a, b in pairs]))
            case "f1":
                scores[name] = float(np.mean([answer_scores(a, [b])[1] for a, b in pairs]))
            case _:
                scores |= _user_scores(metric, predictions, targets)
    return scores


def _bleu(predicted: Sequence[str], references: Sequence[str], text_config: TextConfig) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU  # Slow to import.

    bleu = BLEU(lowercase=text_config.bleu_lowercase, tokenize=text_config.bleu_tokenizer, force=True)
    return {
        "bleu": bleu.corpus_score(predicted, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
    }


def _class_f1(pairs: Sequence[tuple[str, str]], classes: Sequence[str]) -> float:
    """As in T5's paper, a text that is no class counts as a wrong one."""
    references = np.array([classes.index(target) for _, target in pairs])
    predicted = np.array([classes.index(text) if text in classes else -1 for text, _ in pairs])
    wrong = (references + 1) % len(classes)
    predicted = np.where(predicted < 0, wrong, predicted)
    return class_scores(predicted, references, classes)["f1"]


def _user_scores(metric: str, predictions: Sequence[Any], targets: Sequence[Any]) -> dict[str, float]:
    result = call(metric, list(predictions), list(targets), location="Scoring")
    scores = result if isinstance(result, Mapping) else {metric.rpartition(":")[2]: result}
    are_numbers = all(isinstance(value, numbers.Real) for value in scores.values())
    require(
        are_numbers and not {"step", "dataset"} & set(scores),
        f"{metric} gave {result!r:.60}. Return a number, or a dict of them without `step` or `dataset`.",
    )
    return {str(name): float(value) for name, value in scores.items()}
