"""Muon against NumPy, and on a mesh against one device. test_optimizers.py has a whole model's updates."""

import functools

import jax
import numpy as np
import pytest
from helpers import losses, small_config

import meshloom as ml
from meshloom.mesh.param import LAYER, named_params
from meshloom.mesh.whole_layers import on_whole_layers
from meshloom.models.config import Head
from meshloom.models.registry import FAMILIES
from meshloom.training.muon import is_hidden_matrix, orthogonalize


def by_singular_values(matrix):
    """The iteration leaves the singular vectors alone, so this needs none of its products."""
    left, values, right = np.linalg.svd(matrix.astype("f8"), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
def test_singular_values_that_span_six_decades_do_not_upset_float32(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = (left * np.logspace(0, -6, 32) @ right).astype("f4")
    actual, of_zeros = jax.jit(orthogonalize)(np.stack([matrix, 0 * matrix]))
    np.testing.assert_allclose(actual, by_singular_values(matrix), atol=5e-5)
    assert not of_zeros.any()


@pytest.mark.parametrize("shape", [(32, 32), (32, 128)])
def test_in_bfloat16_the_singular_values_still_come_near_one(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = (left * np.logspace(0, -2, 32) @ right).astype("f4")
    actual = jax.jit(orthogonalize, static_argnums=1)(matrix, jax.numpy.bfloat16)
    assert actual.dtype == np.float32
    along_each = np.diag(left.T @ actual @ right.T)
    assert 0.6 < along_each.min() < along_each.max() < 1.3
    assert np.linalg.norm(actual, ord=2) < 1.3


@pytest.mark.parametrize("mesh", ["data=2,fsdp=2,tensor=2", "stage=2,fsdp=2,sequence=2"])
def test_each_device_takes_its_share_of_whole_layers(mesh):
    def reverse(layers):
        assert layers.shape == (2, 4, 6)
        return layers[:, ::-1, ::-1]

    value = np.arange(10 * 4 * 6, dtype="f4").reshape(10, 4, 6)
    apply = jax.jit(functools.partial(on_whole_layers, ml.Layout(mesh), reverse))
    np.testing.assert_array_equal(apply(ml.Param(value, (LAYER, "embed", "mlp"))), value[:, ::-1, ::-1])


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "t5", "bart"])
def test_only_the_layers_matrices_are_orthogonalized(family):
    config = FAMILIES[family].defaults
    model = config.abstract(Head("lm" if config.structure == "decoder" else "seq2seq"))
    for path, weight in named_params(model).items():
        assert is_hidden_matrix(weight) == (LAYER in weight.dims and path.endswith(".weight")), path


@pytest.mark.exhaustive
def test_a_run_with_frozen_layers_resumes_on_a_mesh_as_on_one_device(corpus, tmp_path):
    muon = {"optimizer.name": "muon", "optimizer.lr": 0.01, "train.freeze": "layer.0.attention"}
    config = small_config(corpus, muon | {"train.steps": 4, "checkpoint.every": 2, "out": tmp_path})
    expected = losses(ml.run(config).out)
    ml.resume(f"{tmp_path}@2", set={"execution.mesh": "stage=2,fsdp=2,tensor=2"})
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-5)


def test_plain_matrices_are_orthogonalized_unless_they_are_left_to_adamw():
    random = np.random.default_rng(0)
    shapes = {"table": (10, 4), "up": (4, 16), "bias": (16,)}
    weights = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    grads = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    optimizer = ml.muon(1.0, weight_decay=0.1, adamw="table")
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(weights), weights)
    expected = {
        "table": np.sign(grads["table"]) + 0.1 * weights["table"],
        "up": 0.2 * 16**0.5 * by_singular_values(grads["up"]) + 0.1 * weights["up"],
        "bias": np.sign(grads["bias"]),
    }
    for name, update in updates.items():
        np.testing.assert_allclose(-update, expected[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("adamw", "message"),
    [(None, "cannot tell which matrices"), ("stak", "matches no weight"), ("(", "not a regular expression")],
)
def test_what_muon_would_have_to_guess_is_refused(adamw, message):
    with pytest.raises(ml.InputError, match=message):
        ml.muon(0.1, adamw=adamw).init({"stack": np.zeros((2, 4, 4), "f4")})
