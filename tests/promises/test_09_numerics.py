"""Promise 9: float32 state, no decay on norms or biases, and no update that is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    THREE_EPOCHS,
    bert_tensors,
    column,
    losses,
    read_rows,
    small_config,
    small_flags,
    small_job,
    status_of,
    train,
)

import meshloom as ml
from meshloom.training.guard import STEPS_TO_GROW, Guard, Health
from meshloom.training.loop import Trainer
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
    for name, update in bert_tensors(updates, state.layout).items():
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


@pytest.mark.system
def test_float16_backs_off_its_loss_scale_and_checkpoints_it(corpus, unbroken, tmp_path):
    settings = {
        "train.dtype": "float16",
        "train.inject_nan": "5-6",
        "train.max_bad_steps": 1,
        "out": tmp_path,
    }
    ml.run(small_config(corpus, THREE_EPOCHS | settings), stop_after=5)
    ml.resume(tmp_path)
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert (column(rows, "loss_scale") / 2**13).tolist() == [4, 4, 4, 4, 2, 1, 1]
    assert column(rows, "skipped_total").tolist() == [0, 0, 0, 0, 1, 2, 2]
    expected = read_rows(unbroken / "metrics.jsonl")[:4]
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(rows[:4], key), column(expected, key), rtol=1e-2)


def test_a_fixed_loss_scale_is_taken_out_again(corpus, unbroken):
    rows, _ = train(small_job(corpus, THREE_EPOCHS | {"train.loss_scale": 1024}))
    np.testing.assert_allclose(column(rows, "loss"), losses(unbroken), rtol=1e-6)


def test_the_dynamic_scale_grows_after_good_steps_and_bad_ones_count_once_it_is_at_1():
    guard = Guard(loss_scale="dynamic")
    yes = jnp.array(True)
    no = jnp.array(False)
    health = Health(jnp.float32(1), jnp.int32(STEPS_TO_GROW - 2), jnp.int32(0), jnp.int32(0))
    seen = []
    for finite, enabled in [(yes, yes), (yes, yes), (no, yes), (no, yes), (no, no), (no, yes), (yes, yes)]:
        health = guard.advance(health, finite=finite, enabled=enabled)
        seen.append((float(health.loss_scale), int(health.bad_in_a_row)))
    assert seen == [(1, 0), (2, 0), (1, 0), (1, 1), (1, 1), (1, 2), (1, 0)]


@pytest.mark.system
def test_bad_steps_in_a_row_stop_the_run_also_across_a_resume(corpus, cli, tmp_path):
    config = small_config(corpus, {"train.inject_nan": "2,4-9", "train.max_bad_steps": 3, "out": tmp_path})
    ml.run(config, stop_after=5)
    status, _, err = cli("resume", tmp_path)
    examples = ", ".join(map(str, small_job(corpus).batches.plan(5)[0].index))
    assert status == 1
    assert (
        f"step 6, the first bad tensor was the gradient of encoder.words, and the examples were {examples}"
        in err
    )
    assert status_of(tmp_path)["status"] == "failed"
    assert column(read_rows(tmp_path / "metrics.jsonl"), "skipped").tolist() == [0, 1, 0, 1, 1, 1]
    assert read_rows(tmp_path / "metrics.jsonl")[1]["grad_norm"] is None


@pytest.mark.system
def test_weights_and_checkpoints_have_their_own_dtypes(corpus, unbroken, tmp_path):
    settings = {"train.weight_dtype": "bfloat16", "checkpoint.dtype": "bfloat16", "out": tmp_path}
    ml.run(small_config(corpus, THREE_EPOCHS | settings), stop_after=3)
    moments = "optimizer_state.0.mu.encoder.words/0.0"
    sizes = [(run / "checkpoints/3" / moments).stat().st_size for run in (tmp_path, unbroken)]
    assert sizes == [131 * 32 * 2, 131 * 32 * 4]
    state = ml.resume(tmp_path).state
    assert state.model.encoder.words.value.dtype == jnp.bfloat16
    assert state.optimizer_state[0].mu.encoder.words.value.dtype == jnp.float32
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-2)


def test_running_out_of_memory_gives_advice(corpus, cli, tmp_path, monkeypatch):
    def exhaust(*_):
        return jnp.zeros((1 << 24, 1 << 24)).block_until_ready()  # A petabyte, beyond any address space.

    monkeypatch.setattr(Trainer, "compile", exhaust)
    status, _, err = cli("train", *small_flags(corpus), "--out", tmp_path)
    assert status == 1
    assert all(word in err for word in ("Out of memory", "--microbatches 2", "remat=full", "fsdp"))


def test_adamw_cannot_overflow_where_its_result_goes_unchecked():
    config = OptimizerConfig(lr=1, weight_decay=0, epsilon=1e-10, beta2=0, schedule="constant", warmup=0)
    assert not config.may_overflow
    assert OptimizerConfig(lr=2).may_overflow
    optimizer = make_optimizer(config, steps=2)
    largest = np.finfo("f4").max
    weights = ml.Param(jnp.array([[-largest]]), ("a", "b"))
    state = optimizer.init(weights)
    # The largest gradient with a finite square, and then none, which leaves only epsilon to divide by.
    for step, size in enumerate([1.8e19, 0.0]):
        updates, state = optimizer.update(
            ml.Param(jnp.array([[size]]), ("a", "b")), state, weights, step=step
        )
    assert updates.value.item() < -1e28
    assert np.isfinite((weights.value + updates.value).item())
