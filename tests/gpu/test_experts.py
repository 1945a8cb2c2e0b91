"""The kernel for grouped products against NumPy, and a model with experts against itself without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, train
from labelled import EXPERTS, tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.nn.experts.grouped import grouped_product

pytestmark = pytest.mark.gpu

SETTINGS = EXPERTS | {"optimizer.name": "sgd", "optimizer.lr": 0.01, "train.steps": 4}
SETTINGS |= {"model.embed": 128, "model.heads": 2, "model.attention_dropout": 0}


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(700, 256, 384), (9, 72, 200)])
def test_values_and_gradients_are_numpys(rows, inputs, outputs):
    random = np.random.default_rng(0)
    shapes = ((rows, inputs), (4, inputs, outputs), (rows, outputs))
    rounded = [random.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    x, matrices, dy = (each.astype(float) for each in rounded)

    @jax.jit
    def ours(x, matrices, dy, sizes):
        y, vjp = jax.vjp(functools.partial(grouped_product, sizes=sizes, in_kernel=True), x, matrices)
        return y, *vjp(dy)

    for sizes in ([0, rows, 0, 0], [rows // 3, 1, 0, rows // 2], [0, 0, 0, 0], [1, 2, 3, rows - 6]):
        is_member = np.repeat(np.eye(5), [*sizes, rows - sum(sizes)], axis=0)[:, :4]
        expected = [
            np.einsum("rg,ri,gio->ro", is_member, x, matrices, optimize=True),
            np.einsum("rg,ro,gio->ri", is_member, dy, matrices, optimize=True),
            np.einsum("rg,ri,ro->gio", is_member, x, dy, optimize=True),
        ]
        for found, wanted in zip(ours(*rounded, np.array(sizes)), expected, strict=True):
            np.testing.assert_allclose(np.asarray(found).astype(float), wanted, rtol=0.01, atol=1e-3)


def test_experts_in_the_kernel_stay_near_float32_in_loops(labelled):
    def rows(dtype):
        job = task_job(tiny_config(labelled, "lm", set=SETTINGS | {"train.dtype": dtype}))
        assert job.ctx.grouped_kernel == (dtype == "bfloat16")
        return train(job)[0]

    found, expected = rows("bfloat16"), rows("float32")
    for name in ("loss", "balance_loss", "grad_norm"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=0.05, err_msg=name)


def test_a_model_with_experts_scores_and_generates_in_the_kernel(corpus, tmp_path):
    options = {"steps": 40, "batch": 8, "length": 64, "set": {"data.vocab_size": 300}}
    result = ml.run(ml.recipes.lm(size="mixtral-tiny", data=corpus.text, out=tmp_path, **options))
    prompt = "the first words of a text"
    in_kernel = ml.load(result).score([prompt], [prompt])
    np.testing.assert_allclose(
        in_kernel, ml.load(result, dtype="float32").score([prompt], [prompt]), rtol=0.05
    )
    assert ml.load(result, max_new_tokens=4).generate([prompt])[0]["ids"]
