"""The scores of a ranking, as trec_eval defines them."""

from collections.abc import Iterable

import numpy as np

DEPTH = 100
NAMES = ("ndcg_at_10", "mrr_at_10", "recall_at_10", "recall_at_100")


def ranked(scores: np.ndarray, tie_breaks: np.ndarray) -> np.ndarray:
    """The indices of the best, in order. Of equal scores, the one with the lower tie break comes first."""
    count = min(DEPTH, len(scores))
    best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return best[np.lexsort((tie_breaks[best], -scores[best]))][:count]


def ranking_scores(rankings: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """For each query, the labels in the order of its ranking, and those of all that are judged."""
    means = np.mean([_of_one_query(*each) for each in rankings], axis=0)
    return dict(zip(NAMES, means.tolist(), strict=True))


def _of_one_query(found: np.ndarray, judged: np.ndarray) -> tuple[float, ...]:
    relevant = (judged > 0).sum()
    if not relevant:
        return (0.0,) * len(NAMES)
    ranks = np.flatnonzero(found > 0) + 1
    ndcg = _discounted_gain(found[:10]) / _discounted_gain(np.sort(judged)[::-1][:10])
    reciprocal_rank = 1 / ranks[0] if (ranks <= 10).any() else 0.0
    return ndcg, reciprocal_rank, (ranks <= 10).sum() / relevant, (ranks <= DEPTH).sum() / relevant


def _discounted_gain(labels: np.ndarray) -> float:
    return float((np.maximum(labels, 0) / np.log2(np.arange(len(labels)) + 2)).sum())
