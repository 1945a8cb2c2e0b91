"""Blockwise attention and the accelerators' kernels, against attention as the textbook has it."""

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import small_config, small_job
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.tree_util import Partial

import meshloom as ml
from meshloom.jobs import kernels
from meshloom.mesh.collectives import collectives
from meshloom.mesh.compiler import OVERLAP, compiler_options
from meshloom.nn import blockwise, fused
from meshloom.nn.dropout import keeps
from meshloom.nn.segments import Segments
from meshloom.planning.sketch import Sketch

NO_DROPOUT = {"model.attention_dropout": 0, "train.dtype": "bfloat16"}


def packed(length):
    """Two rows: three examples and then padding, and one example."""
    sizes = np.diff([0, 3, length // 2, length - 5, length])
    ids = np.stack([np.repeat([1, 2, 3, 0], sizes), np.ones(length, int)])
    positions = np.stack([np.concatenate([np.arange(size) for size in sizes]), np.arange(length)])
    return Segments(jnp.asarray(ids), jnp.asarray(positions))


def textbook(q, k, v, segments, *, causal, bias=0.0, keep=1.0):
    visible = segments.ids[:, None, :, None] == segments.ids[:, None, None, :]
    scores = jnp.einsum("bqhd,bhkd->bhqk", q, k) + bias
    weights = jax.nn.softmax(jnp.where(jnp.tril(visible) if causal else visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bqhd", weights * keep, v)


def with_gradients(function, length, *more, head=8):
    random = np.random.default_rng(0)
    q, k, v, dy = (jnp.asarray(random.normal(size=(2, length, 2, head))) for _ in range(4))

    @jax.jit
    def both(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(dy)

    return both(q / head**0.5, k.swapaxes(1, 2), v.swapaxes(1, 2), *more)


def assert_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(("length", "causal"), [(40, False), (701, False), (300, True), (1201, True)])
def test_blocks_and_bands_give_the_same_values_and_gradients_with_dropout_and_a_bias(length, causal):
    segments = packed(length)
    places = jnp.arange(length)
    bits = jax.random.bits(jax.random.key(0), (2, 2, length))

    def bias(slopes, queries):
        return slopes[None, :, None, None] * jnp.cos(queries[:, None] - 0.5 * places[None])[None, None]

    def ours(q, k, v, slopes):
        options = {"causal": causal, "bias": Partial(bias, slopes), "rate": 0.2, "bits": bits}
        return blockwise.attend(q, k, v, segments, segments, **options)

    def plain(q, k, v, slopes):
        keep = keeps(bits[..., None], segments.positions[:, None, None], 0.2) / 0.8
        return textbook(q, k, v, segments, causal=causal, bias=bias(slopes, places), keep=keep)

    assert_close(*(with_gradients(each, length, jnp.array([0.5, -1])) for each in (ours, plain)))


def test_what_the_backward_pass_keeps_grows_only_with_the_length():
    def kept(length):
        x = jnp.zeros((2, length, 2, 8))
        segments = packed(length)

        def attend(q, k):
            return blockwise.attend(q, k, k, segments, segments, causal=True)

        leaves = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(attend, x, x.swapaxes(1, 2))[1]))
        return sum(leaf.size for leaf in leaves)

    assert kept(4096) <= 16 * kept(256)


@pytest.mark.parametrize("causal", [False, True])
def test_the_tpu_kernel_keeps_examples_apart_when_interpreted(causal):
    segments = packed(300)
    layout = ml.Layout("data=1")

    def ours(q, k, v):
        return fused.attend("interpreted", q, k, v, segments, segments, causal=causal, layout=layout)

    def plain(q, k, v):
        return textbook(q, k, v, segments, causal=causal)

    with jax.numpy_rank_promotion("allow"):
        assert_close(*(with_gradients(each, 300, head=64) for each in (ours, plain)))


@pytest.mark.system
@pytest.mark.parametrize(
    ("mesh", "microbatches"), [("data=2,tensor=2", 2), ("stage=2,sequence=2", 2), ("fsdp=2", 1)]
)
def test_a_step_with_the_kernel_is_the_same_step_on_any_mesh(corpus, mesh, microbatches):
    def first_step(kernel, **execution):
        chosen = {f"execution.{key}": value for key, value in execution.items()}
        job = small_job(corpus, {"model.attention_dropout": 0} | chosen)
        job.ctx = replace(job.ctx, kernel=kernel)
        trainer = job.trainer()
        metrics = next(trainer.steps(job.initial_state(), job.batches, until=1)).metrics
        (program,) = trainer.programs.values()
        return metrics, {each.kind for each in collectives(program.as_text(), job.layout.sizes)}

    with jax.numpy_rank_promotion("allow"):
        expected, _ = first_step(None)
        found, kinds = first_step("interpreted", mesh=mesh, microbatches=microbatches)
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    np.testing.assert_allclose(found["grad_norm"], expected["grad_norm"], rtol=1e-4)
    assert "tensor" not in mesh or "all-gather" not in kinds  # Each device kept its own rows and heads.


@pytest.mark.parametrize("recipe", ["lm", "bert_pretrain"])
@pytest.mark.parametrize(
    ("platform", "kernel", "call"), [("cuda", "cudnn", "__cudnn$fmha"), ("tpu", "splash", "tpu_custom_call")]
)
def test_the_step_lowers_for_an_accelerator_with_its_kernel(monkeypatch, recipe, platform, kernel, call):
    # All that JAX asks of the machine. The kernels are not run.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    options = {
        "mesh": "data=2,fsdp=2,tensor=2",
        "set": {"model.heads": 4},
        "microbatches": 2,
        "batch": 8,
        "dtype": "bfloat16",
    }
    sketch = Sketch(getattr(ml.recipes, recipe)(size="tiny", length=256, **options))
    sketch.ctx = replace(sketch.ctx, kernel=kernel)
    trainer = sketch.trainer()
    state = sketch.abstract_state()
    feed = trainer.feed(sketch.usual_batches())
    with jax.numpy_rank_promotion("allow"):
        step = jax.jit(
            lambda *leaves: jax.tree.leaves(trainer.dispatch(*jax.tree.unflatten(structure, leaves)))
        )
        leaves, structure = jax.tree.flatten((state, feed))
        allowed = [
            jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmhaScaleBiasSoftmax{way}")
            for way in ("", "Backward")
        ]
        module = jax.export.export(step, platforms=[platform], disabled_checks=allowed)(*leaves).mlir_module()
    assert module.count(call) >= 2  # Forward and backward.


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train.dtype": "float32"}, "float32"),
        ({"model.attention_dropout": 0.1}, "model.attention_dropout=0"),
        ({"execution.deterministic": True}, "--deterministic"),
        ({}, "cuDNN is not detected"),
    ],
)
def test_a_kernel_that_cannot_be_used_is_left_with_the_reason(corpus, caplog, settings, reason):
    config = small_config(corpus, NO_DROPOUT | settings)
    with caplog.at_level(logging.INFO, "meshloom"):
        assert kernels.choose_kernel(config, backend="gpu", training=True) is None
    assert reason in caplog.text
    with pytest.raises(ml.InputError, match=reason):
        kernels.choose_kernel(config.override({"execution.attention": "fused"}), backend="gpu", training=True)


def test_a_kernel_is_chosen_only_if_it_passes_its_trial(corpus, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "tpu", "interpreted")
    config = small_config(corpus, NO_DROPOUT)
    attend = fused.attend

    def blind(kernel, q, k, v, asking, held, **options):
        asking = replace(asking, ids=0 * asking.ids)
        return attend(kernel, q, k, v, asking, asking, **options)

    with jax.numpy_rank_promotion("allow"):
        assert kernels.choose_kernel(config, backend="tpu", training=True) == "interpreted"
        monkeypatch.setattr(fused, "attend", blind)
        assert "is off by" in kernels.trial.__wrapped__("interpreted", head=8, dtype="bfloat16", causal=False)


def test_options_for_overlap_are_given_where_xla_knows_them(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert compiler_options(devices=2, deterministic=False) == {}
    assert compiler_options(devices=2, deterministic=False, overlap=True)[
        "xla_gpu_enable_latency_hiding_scheduler"
    ]
    monkeypatch.setitem(OVERLAP, "gpu", {"xla_gpu_from_another_release": True})
    assert compiler_options(devices=2, deterministic=False, overlap=True) == {}
