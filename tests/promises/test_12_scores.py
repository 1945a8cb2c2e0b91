"""Promise 12: scores match scikit-learn, SciPy, seqeval and SQuAD's definition."""

import warnings

import numpy as np
import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st

from meshloom.tasks.qa.spans import squad_scores
from meshloom.tasks.shared.class_scores import class_scores, regression_scores
from meshloom.tasks.shared.metrics import answer_scores, entity_scores


@pytest.mark.parametrize(("classes", "said"), [(2, 2), (2, 1), (5, 3)])
def test_f1_and_matthews(classes, said):
    random = np.random.default_rng(0)
    right = random.integers(min(classes, 4), size=99)
    predicted = np.where(random.random(99) < 0.5, right, random.integers(classes, size=99)) % said
    scores = class_scores(predicted, right, "abcde"[:classes])
    every = {"labels": range(classes), "zero_division": 0}
    by_class = sklearn.metrics.precision_recall_fscore_support(right, predicted, **every)
    np.testing.assert_allclose(
        [list(each.values()) for each in scores.pop("per_class").values()], np.transpose(by_class)
    )
    assert (
        scores.pop("confusion")
        == sklearn.metrics.confusion_matrix(right, predicted, labels=range(classes)).tolist()
    )
    assert scores == pytest.approx(
        {
            "f1": sklearn.metrics.f1_score(right, predicted, average="binary" if classes == 2 else "macro"),
            "f1_class": "b" if classes == 2 else None,
            "macro_f1": sklearn.metrics.f1_score(right, predicted, average="macro"),
            "matthews": sklearn.metrics.matthews_corrcoef(right, predicted),
            "baseline_accuracy": np.mean(right == scipy.stats.mode(right).mode),
        }
    )


def test_regression_with_ties():
    a, b = np.random.default_rng(0).integers(5, size=(2, 50)).cumsum(axis=0)
    expected = {"pearson": scipy.stats.pearsonr(a, b)[0], "spearman": scipy.stats.spearmanr(a, b)[0]}
    expected["mae"] = sklearn.metrics.mean_absolute_error(b, a)
    expected["rmse"] = sklearn.metrics.root_mean_squared_error(b, a)
    assert regression_scores(a, b, ["score"]) == pytest.approx(expected)
    assert regression_scores(0 * a, b, ["score"])["pearson"] is None


TAG = st.sampled_from(["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("PER", "creative-work"))])


@settings(max_examples=150)
@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=6), min_size=1, max_size=3))
def test_entity_scores(sentences):
    predicted, right = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    with warnings.catch_warnings(action="ignore"):
        expected = {
            name: getattr(seqeval.metrics, f"{name}_score")(right, predicted)
            for name in ("f1", "precision", "recall")
        }
        by_kind = seqeval.metrics.f1_score(right, predicted, average=None)
    scores = entity_scores(predicted, right)
    assert [each["f1"] for each in scores.pop("per_class").values()] == pytest.approx(list(by_kind))
    assert scores == pytest.approx(expected | {"macro_f1": sum(by_kind) / max(len(by_kind), 1)})


@pytest.mark.parametrize(
    ("predicted", "answers", "expected"),
    [
        ("The  Denver Broncos.", ["Carolina", "denver broncos"], (1, 1)),
        ("in the year 1066", ["1066", "year 1066 AD"], (0, 2 / 3)),
        ("very very old", ["very old"], (0, 0.8)),
        ("theatre", ["the atre"], (0, 0)),
        ("", [], (1, 1)),
        ("a", [], (1, 1)),
        ("x", [], (0, 0)),
        ("", [".", "x"], (0, 0)),
    ],
)
def test_answer_scores(predicted, answers, expected):
    assert answer_scores(predicted, answers) == pytest.approx(expected)


def test_the_best_threshold_is_the_best_of_all_and_gives_its_score():
    random = np.random.default_rng(0)
    references = [[["x y"], []][n] for n in random.integers(2, size=60)]
    spans = random.choice(["x y", "x", "z"], 60)
    odds = [random.integers(6) - 2.0 * len(each) for each in references]

    def at(threshold):
        predictions = [
            {
                "prediction": "" if odd > threshold else span,
                "no_answer_odds": odd,
                "answers": [{"text": span}],
            }
            for span, odd in zip(spans, odds, strict=True)
        ]
        return squad_scores(predictions, references, no_answer=True)

    scores = at(3)
    assert scores["best_f1"] == pytest.approx(max(at(threshold)["f1"] for threshold in range(-4, 7)))
    assert scores["best_f1"] == pytest.approx(at(scores["best_threshold"])["f1"])
    assert scores["best_f1"] > scores["f1"]
