"""Scores that need all the predictions at once, as their usual implementations define them."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshloom.tasks.shared.class_scores import per_class

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, first word and the word after its last, as conlleval reads IOB1, IOB2 and BIOES."""
    kind = None
    start = 0
    for number, tag in enumerate([*tags, "O"]):
        mark, name = (tag[0], tag[2:]) if is_entity_tag(tag) else ("O", None)
        if kind is not None and (name != kind or mark in "BSU" or tags[number - 1][0] in "ESLU"):
            yield kind, start, number
            kind = None
        if kind is None:
            kind = name
            start = number


def is_entity_tag(tag: str) -> bool:
    return bool(re.fullmatch(r"[BIESLU]([-_].+)|[BI]", tag))


def entity_scores(predicted: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    found, true = (
        {(number, *entity) for number, tags in enumerate(sentences) for entity in entities(tags)}
        for sentences in (predicted, references)
    )
    hits = len(found & true)
    kinds = sorted({kind for _, kind, _, _ in found | true})
    by_kind = [Counter(kind for _, kind, _, _ in each) for each in (found & true, found, true)]
    of_kinds = per_class(kinds, *(np.array([each[kind] for kind in kinds]) for each in by_kind))
    return {
        "f1": 2 * hits / max(len(found) + len(true), 1),
        "precision": hits / max(len(found), 1),
        "recall": hits / max(len(true), 1),
        "macro_f1": sum(each["f1"] for each in of_kinds.values()) / max(len(kinds), 1),
        "per_class": of_kinds,
    }


def answer_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the closest answer, or else against the empty one."""

    def words(text: str) -> list[str]:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()

    def f1(found: list[str], true: list[str]) -> float:
        shared = (Counter(found) & Counter(true)).total()
        return 2 * shared / (len(found) + len(true)) if found and true else float(found == true)

    found = words(predicted)
    gold = list(filter(None, map(words, answers))) or [[]]
    return float(found in gold), max(f1(found, true) for true in gold)


def rouge(
    texts: Sequence[str], references: Sequence[Sequence[str]], kinds: Sequence[str] = ("L", "1", "2")
) -> dict[str, float]:
    """Mean F-measures, each text against the closest of its references."""
    from rouge_score.rouge_scorer import RougeScorer  # Slow to import.
    from rouge_score.tokenizers import DefaultTokenizer

    names = {f"rouge_{kind.lower()}": f"rouge{kind}" for kind in kinds}
    # Left to choose a tokenizer, it logs that, and so sets up the program's root logger.
    scorer = RougeScorer(list(names.values()), tokenizer=DefaultTokenizer())
    each = [scorer.score_multi(options, text) for text, options in zip(texts, references, strict=True)]
    return {ours: float(np.mean([one[theirs].fmeasure for one in each])) for ours, theirs in names.items()}


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
