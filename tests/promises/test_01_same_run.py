"""Promise 1: how a run is computed does not change it."""

import functools

import numpy as np
import pytest
from helpers import column, share_on_fullest_device, small_job, tensors, train

# Adam would hide a wrongly scaled gradient, and so would clipping.
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0.5, "optimizer.clip": None}


@functools.cache
def run(corpus, **execution):
    return train(small_job(corpus, SGD | {f"execution.{key}": value for key, value in execution.items()}))


@pytest.mark.parametrize(
    ("execution", "share"),
    [
        ({"mesh": "data=4"}, 1),
        ({"mesh": "fsdp=4"}, 0.3),
        ({"mesh": "tensor=2"}, 0.65),
        ({"microbatches": 4}, 1),
        ({"packing": False}, 1),
        pytest.param({"steps_per_dispatch": 3, "remat": "dots"}, 1, marks=pytest.mark.system),
        pytest.param(
            {"mesh": "data=2,fsdp=2,tensor=2", "microbatches": 2, "remat": "full"},
            0.35,
            marks=pytest.mark.optimised,
        ),
    ],
    ids=lambda value: ",".join(f"{k}:{v}" for k, v in value.items()) if isinstance(value, dict) else "",
)
def test_execution_does_not_change_the_run(corpus, capfd, execution, share):
    expected, expected_state = run(corpus)
    actual, state = run(corpus, **execution)
    assert "rematerialization" not in capfd.readouterr().err.lower()
    assert len(actual) == 20
    assert actual[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert actual[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-4)
    np.testing.assert_allclose(column(actual, "loss"), column(expected, "loss"), rtol=1e-4)
    for key in ("examples", "tokens", "learning_rate"):
        np.testing.assert_allclose(column(actual, key), column(expected, key), rtol=1e-6)
    wanted = tensors(expected_state)
    for name, value in tensors(state).items():
        np.testing.assert_allclose(value, wanted[name], atol=1e-4, err_msg=name)
    assert share_on_fullest_device((state.model, state.optimizer_state)) <= share
    assert len(state.step.devices()) == np.prod(list(state.layout.sizes.values()))


def test_a_step_that_overflows_its_shapes_takes_more_passes_and_loses_nothing(corpus):
    job = small_job(corpus, SGD)
    job.batches.shapes = (job.batches.shapes[0]._replace(rows=6, tokens=()),)
    assert {len(job.batches[step].arrays.tokens.ids) for step in range(20)} == {2}
    actual = train(job)[0]
    expected = run(corpus)[0]
    assert set(column(actual, "examples")) == {13}
    np.testing.assert_allclose(column(actual, "loss"), column(expected, "loss"), rtol=1e-4)


@pytest.mark.system
def test_bfloat16_sees_the_same_examples_and_stays_near_float32(corpus):
    expected = run(corpus)[0]
    actual, _ = train(
        small_job(corpus, SGD | {"train.dtype": "bfloat16", "execution.mesh": "fsdp=2,tensor=2"})
    )
    np.testing.assert_array_equal(column(actual, "tokens"), column(expected, "tokens"))
    difference = np.abs(column(actual, "loss") / column(expected, "loss") - 1).max()
    assert 1e-5 < difference < 1e-2
