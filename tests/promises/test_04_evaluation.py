"""Promise 4: evaluation counts each example once."""

import functools

import pytest
from helpers import assert_same_trees, small_job

from meshloom.inference.scorer import Scorer


def eval_job(corpus, settings):
    return small_job(corpus, {"eval.data": corpus.text} | settings)


def evaluate(job):
    return Scorer(job.setup).scores(job.initial_state().model, job.held_out["eval"])


def eval_batches(corpus, settings):
    job = eval_job(corpus, settings)
    return Scorer(job.setup).batches(job.held_out["eval"])


@functools.cache
def one_at_a_time(corpus):
    return evaluate(eval_job(corpus, {"eval.batch": 1}))


def test_the_counts_are_those_of_the_data(corpus):
    job = eval_job(corpus, {})
    lengths = [len(job.tokenizer.encode([text])[0]) for text in corpus.text.read_text().split("\n\n")]
    spans = [min(29, length - start) for length in lengths for start in range(0, length, 29)]
    assert one_at_a_time(corpus)["examples"] == len(spans)
    assert one_at_a_time(corpus)["tokens"] == sum(max(span, 2) + 3 for span in spans)


@pytest.mark.parametrize(
    "settings",
    [
        {"eval.batch": 7, "execution.mesh": "data=4"},
        {"eval.batch": 1000, "execution.mesh": "fsdp=2,tensor=2", "execution.microbatches": 3},
    ],
    ids=["short last batch", "batch beyond the data"],
)
def test_scores_do_not_depend_on_batch_size_or_mesh(corpus, settings):
    assert evaluate(eval_job(corpus, settings)) == pytest.approx(one_at_a_time(corpus), rel=1e-5)


def test_the_cap_on_examples_is_exact(corpus):
    batches = eval_batches(corpus, {"eval.batch": 4, "eval.max_examples": 10})
    assert sum(batch.arrays.is_example.sum() for batch in batches) == 10


def test_the_masks_do_not_follow_the_seed(corpus):
    a, b = (eval_batches(corpus, {"train.seed": seed})[0] for seed in (1, 2))
    assert_same_trees(a.arrays, b.arrays)
