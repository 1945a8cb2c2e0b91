"""Promise 9: float32 state, no decay on norms or biases, and no update that is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import small_job, train

import meshloom as ml
from meshloom.pretrained.bert import to_tensors
from meshloom.training.optimizers import OptimizerConfig, make_optimizer


def test_weights_and_optimizer_state_stay_float32_under_bfloat16(corpus):
    _, state = train(small_job(corpus, {"train.dtype": "bfloat16", "train.steps": 2}))
    arrays = [x for x in jax.tree.leaves((state.model, state.optimizer_state)) if x.ndim]
    assert {x.dtype for x in arrays} == {np.dtype("float32")}


def test_weight_decay_spares_norms_and_biases(corpus):
    state = small_job(corpus).initial_state()
    ones = optax.tree.ones_like(state.model)
    optimizer = make_optimizer(OptimizerConfig(lr=0.5, warmup=0, weight_decay=0.25), steps=10)
    updates, _ = jax.jit(optimizer.update)(optax.tree.zeros_like(ones), optimizer.init(ones), ones, step=0)
    for name, update in to_tensors(updates, state.layout.fetch).items():
        spared = "LayerNorm" in name or name.endswith("bias")
        np.testing.assert_array_equal(update, 0 if spared else -0.125, err_msg=name)


def squared_error(model, batch, ctx):
    return ml.Loss(jnp.square(batch @ model["w"].value - 1).sum(), jnp.float32(len(batch)))


def start(optimizer):
    return ml.init(lambda key: {"w": ml.Param(jnp.ones(4), ("embed",))}, optimizer, ml.Layout("fsdp=2"))


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_bad_step_moves_the_schedule_on_and_nothing_else(poison):
    state = start(make_optimizer(OptimizerConfig(lr=1.0, warmup=0), steps=200))
    batches = [np.full((2, 4), 1 if step in (0, 199) else poison, np.float32) for step in range(200)]
    seen = [
        (step.metrics, jax.tree.map(np.array, (step.state.model, step.state.optimizer_state)))
        for step in ml.train(state, squared_error, batches, steps=200)
    ]
    assert [metrics["skipped"] for metrics, _ in seen] == [False] + [True] * 198 + [False]
    np.testing.assert_equal(jax.tree.leaves(seen[198][1]), jax.tree.leaves(seen[0][1]))
    assert seen[-1][0]["learning_rate"] == pytest.approx(1 / 200, rel=1e-4)


def test_an_overflow_inside_the_optimizer_is_not_applied():
    [step] = ml.train(start(optax.sgd(3e38)), squared_error, [np.ones((2, 4), np.float32)], steps=1)
    assert np.isfinite(step.metrics["grad_norm"])
    assert step.metrics["skipped"]
    np.testing.assert_array_equal(step.state.model["w"].value, 1)
