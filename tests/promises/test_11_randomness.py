"""Promise 11: randomness follows the seed, the step and the example, and nothing else."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, small_job, tensors, train

from meshloom.data.batches import Batches, StepsByExamples
from meshloom.data.hashing import hashed
from meshloom.data.order import Order
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout, mix
from meshloom.nn.inputs import Tokens


def examples_in(*batches):
    """Each example's tokens and dropout bits, wherever it lies."""
    found = []
    for tokens in (batch.arrays.tokens for batch in batches):
        for row in np.ndindex(tokens.ids.shape[:2]):
            for segment in range(1, tokens.segment_ids[row].max() + 1):
                mine = tokens.segment_ids[row] == segment
                found.append([x[row][mine].tolist() for x in (tokens.ids, tokens.example_bits)])
    return sorted(found)


def test_examples_and_masks_do_not_depend_on_rows_passes_shards_or_batch_size(corpus):
    examples = small_job(corpus).batches.examples

    def batches(size=12, **how):
        return Batches(examples, Order(len(examples), seed=3), StepsByExamples(size, 600), **how)

    expected = examples_in(batches()[20])
    assert len(expected) == 12
    assert examples_in(batches(packed=False, microbatches=5, shards=3)[20]) == expected
    assert examples_in(batches(size=6)[40], batches(size=6)[41]) == expected
    assert (
        examples_in(*(batches(shards=4, microbatches=2, local_shards=own)[20] for own in ([0, 2], [1], [3])))
        == expected
    )


def kept(*, seed=0, step=0, site="mlp", layer=0, first_example=0):
    examples, positions = jnp.indices((32, 32))
    ctx = Context(step_bits=mix(jnp.uint32(seed), jnp.int32(step)))
    bits = jnp.asarray(hashed(np.asarray(examples) + first_example).astype(np.uint32))
    ctx = ctx.with_dropout(Tokens(None, None, positions, example_bits=bits)) / jnp.int32(layer) / site
    return np.asarray(dropout(jnp.ones((32, 32, 256)), 0.25, ctx.noise))


def test_dropout_has_its_rate_and_no_pattern_along_any_dimension():
    values = kept()
    assert set(np.unique(values)) == {0, np.float32(4 / 3)}
    assert values.mean() == pytest.approx(1, abs=0.005)
    for axis in range(3):
        assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"step": 1}, {"site": "attention"}, {"layer": 1}, {"first_example": 32}]
)
def test_dropout_is_independent_between(change):
    assert abs(np.corrcoef(kept().ravel(), kept(**change).ravel())[0, 1]) < 0.01


def test_a_weight_follows_the_seed_and_its_path_and_not_the_mesh_or_the_depth(corpus):
    plain = tensors(small_job(corpus).initial_state())
    deeper = tensors(
        small_job(corpus, {"model.layers": 3, "execution.mesh": "fsdp=2,tensor=4"}).initial_state()
    )
    reseeded = tensors(small_job(corpus, {"train.seed": 1}).initial_state())
    for name, value in plain.items():
        np.testing.assert_array_equal(deeper[name], value, err_msg=name)
    matrices = [value for each in (plain, reseeded) for value in each.values() if value.ndim == 2]
    assert len({value.flat[0] for value in matrices}) == len(matrices)


@pytest.mark.parametrize("rate", ["model.dropout", "model.attention_dropout"])
def test_each_dropout_rate_takes_effect_and_changes_from_step_to_step(corpus, rate):
    job = small_job(corpus, {"model.dropout": 0, "model.attention_dropout": 0, rate: 0.3, "optimizer.lr": 0})
    steps = job.trainer().steps(job.initial_state(), [job.batches[0]] * 3, until=3)
    assert len({step.metrics["loss"] for step in steps}) == 3


def test_the_same_seed_repeats_bit_for_bit(corpus):
    a, b = (
        train(small_job(corpus, {"execution.deterministic": True, "train.steps": 5}))[0] for _ in range(2)
    )
    np.testing.assert_array_equal(column(a, "loss"), column(b, "loss"))


def digest(tree):
    return hashlib.sha256(repr([np.asarray(x).tolist() for x in jax.tree.leaves(tree)]).encode()).hexdigest()[
        :16
    ]


def test_the_order_the_masks_and_the_hash_are_those_of_format_1(corpus):
    """If this fails, stored runs would resume as other runs. The code is what must change."""
    assert hashed(0)[0] == 0xE220A8397B1DCDAF  # SplitMix64's first output, as published.
    assert {
        "small order": Order(10, seed=0).take(0, 12).index.tolist(),
        "large order": Order(10**10, seed=1).take(10**11, 10**11 + 3).index.tolist(),
        "masks": digest(examples_in(small_job(corpus).batches[9])),
        "whole words": digest(examples_in(small_job(corpus, {"task.whole_word": True}).batches[9])),
        "dropout": digest(kept(seed=5, step=6) > 0),
    } == {
        "small order": [8, 1, 6, 9, 5, 3, 0, 2, 4, 7, 8, 0],
        "large order": [8668312385, 7279935062, 4941245741],
        "masks": "f31d1f3c53ee4965",
        "whole words": "dd4a41f3be6e10ac",
        "dropout": "65aae63ee2c372e0",
    }
