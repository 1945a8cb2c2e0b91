"""A user's own model, loss and loop."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshloom as ml
from meshloom.training.loop import Trainer

RANDOM = np.random.default_rng(0)
BATCHES = [
    {"x": RANDOM.normal(size=(8, 4)).astype("f4"), "weight": (np.arange(8) < rows).astype("f4")}
    for rows in (8, 3, 0, 5)
]


def make_model(key):
    return {"matrix": ml.Param(jax.random.normal(key, (4, 6)), ("embed", "mlp")), "gain": jnp.ones(())}


def loss(model, batch, ctx):
    errors = jnp.square(model["gain"] * batch["x"] @ model["matrix"].value - 1).sum(axis=1)
    return ml.Loss((errors * batch["weight"]).sum(), batch["weight"].sum())


def test_the_loop_is_clipped_gradient_descent_as_numpy_does_it():
    state = ml.init(make_model, optax.sgd(0.1), ml.Layout("data=2,fsdp=2,tensor=2"))
    matrix = np.array(state.model["matrix"].value)
    gain = 1.0
    assert state.model["matrix"].value.addressable_shards[0].data.shape == (2, 3)
    for step, batch in zip(
        ml.train(state, loss, BATCHES, steps=4, microbatches=2, clip=2), BATCHES, strict=True
    ):
        x = batch["x"][batch["weight"] > 0]
        error = gain * x @ matrix - 1
        rows = max(len(x), 1)
        of_matrix = 2 * gain * x.T @ error / rows
        of_gain = 2 * (error * (x @ matrix)).sum() / rows
        norm = np.sqrt(np.square(of_matrix).sum() + of_gain**2)
        scale = 0.1 * 2 / max(norm, 2)
        matrix = matrix - scale * of_matrix
        gain = gain - scale * of_gain
        assert step.metrics["loss"] == pytest.approx(np.square(error).sum() / rows, rel=1e-5)
        assert step.metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
        np.testing.assert_allclose(step.state.model["matrix"].value, matrix, atol=1e-5)


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)])
def test_stock_optax_optimizers_work_on_a_mesh(optimizer):
    state = ml.init(make_model, optimizer, ml.Layout("fsdp=2,tensor=2"))
    losses = [step.metrics["loss"] for step in ml.train(state, loss, BATCHES[:1] * 10, steps=10)]
    assert losses[-1] < losses[0] / 2


def test_rows_that_the_mesh_does_not_divide_are_explained():
    state = ml.init(make_model, optax.sgd(0.1), ml.Layout("data=3"))
    with pytest.raises(ml.InputError, match=r"8 rows.*multiple of 3"):
        next(ml.train(state, loss, BATCHES, steps=1))


def test_every_public_name_is_there():
    assert all(callable(getattr(ml, name)) for name in set(ml.__all__) - {"recipes"})


def test_the_manuals_example_learns(capsys):
    code = (
        (Path(__file__).parents[2] / "docs/own-models.md").read_text().split("```python")[-1].split("```")[0]
    )
    exec(code, {})
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 100
    assert losses[-1] < losses[0] / 10


def deep_loss(model, x, ctx, *, marks_layers=True):
    def layer(x, matrix):
        return x + jax.nn.gelu(jnp.tanh(x @ matrix)), None

    x, _ = jax.lax.scan(ctx.checkpoint(layer) if marks_layers else layer, x, model)
    return ml.Loss(jnp.square(x).sum(), jnp.float32(x.size))


def test_remat_keeps_less_of_the_marked_layers_and_says_if_there_are_none(caplog, monkeypatch):
    compile_step = Trainer.compile
    memory = []

    def measured(*arguments):
        program = compile_step(*arguments)
        memory.append(program.memory_analysis().temp_size_in_bytes)
        return program

    def gradient_norm(loss, remat):
        state = ml.init(
            lambda key: jax.random.normal(key, (24, 8, 8)) / 9, optax.sgd(0.1), ml.Layout("data=1")
        )
        (step,) = ml.train(state, loss, [np.ones((512, 8), "f4")], steps=1, remat=remat)
        return step.metrics["grad_norm"]

    monkeypatch.setattr(Trainer, "compile", measured)
    norms = [gradient_norm(deep_loss, remat) for remat in ("none", "dots", "full")]
    assert norms == pytest.approx([norms[0]] * 3, rel=1e-5)
    assert memory[0] > 2 * memory[1] > 2.5 * memory[2]
    assert "saves nothing" not in caplog.text

    gradient_norm(functools.partial(deep_loss, marks_layers=False), "full")
    assert caplog.text.count("saves nothing") == 1
