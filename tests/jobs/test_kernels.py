"""A step with an accelerator's kernel, and when a job gets one."""

import logging
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import small_config, small_job
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import meshloom as ml
from meshloom.jobs.kernels import choice
from meshloom.jobs.kernels.choice import PLATFORM_KERNELS
from meshloom.mesh.collectives import collectives
from meshloom.nn.attention.kernels import KERNELS
from meshloom.planning.sketch import sketch

NO_DROPOUT = {"model.attention_dropout": 0, "train.dtype": "bfloat16"}
FUSED_DROPOUT = {"model.attention_dropout": 0.1, "train.fused_dropout": True}


@pytest.mark.system
@pytest.mark.parametrize(
    ("mesh", "microbatches"), [("data=2,tensor=2", 2), ("stage=2,sequence=2", 2), ("fsdp=2", 1)]
)
def test_a_step_with_the_kernel_is_the_same_step_on_any_mesh(corpus, mesh, microbatches):
    def first_step(kernel, **execution):
        chosen = {f"execution.{key}": value for key, value in execution.items()}
        job = small_job(corpus, {"model.attention_dropout": 0} | chosen)
        job = replace(job, ctx=replace(job.ctx, kernel=kernel))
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
    job = sketch(getattr(ml.recipes, recipe)(size="tiny", length=256, **options))
    job = replace(job, ctx=replace(job.ctx, kernel=kernel))
    trainer = job.trainer()
    state = job.abstract_state()
    feed = trainer.feed(job.usual_batches())
    with jax.numpy_rank_promotion("allow"):
        step = jax.jit(
            lambda *leaves: jax.tree.leaves(trainer.dispatch(*jax.tree.unflatten(structure, leaves)))
        )
        leaves, structure = jax.tree.flatten((state, feed))
        allowed = [
            jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmhaSoftmax{way}")
            for way in ("", "Backward")
        ]
        allowed += [  # For the mask of a last layer that computes only some positions.
            jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmhaScaleBiasSoftmax{way}")
            for way in ("", "Backward")
        ]
        module = jax.export.export(step, platforms=[platform], disabled_checks=allowed)(*leaves).mlir_module()
    assert module.count(call) >= 2  # Forward and backward.


def test_experts_without_their_kernel_run_in_loops_and_say_why(caplog):
    config = ml.recipes.lm(size="mixtral-tiny", dtype="bfloat16")
    with caplog.at_level(logging.INFO, "meshloom"):
        assert not choice.has_grouped_kernel(config, backend="gpu")
    assert "needs a Hopper GPU" in caplog.text


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train.dtype": "float32"}, "float32"),
        ({"model.attention_dropout": 0.1}, "model.attention_dropout=0"),
        (FUSED_DROPOUT | {"execution.mesh": "stage=2"}, "no stages"),
        (FUSED_DROPOUT | {"execution.unroll": False}, "unrolled layers"),
        ({"execution.deterministic": True}, "--deterministic"),
        ({}, "cuDNN is not detected"),
    ],
)
def test_a_kernel_that_cannot_be_used_is_left_with_the_reason(corpus, caplog, settings, reason):
    config = small_config(corpus, NO_DROPOUT | settings)
    with caplog.at_level(logging.INFO, "meshloom"):
        assert choice.choose_kernel(config, backend="gpu", training=True) is None
    assert reason in caplog.text
    with pytest.raises(ml.InputError, match=reason):
        choice.choose_kernel(config.override({"execution.attention": "fused"}), backend="gpu", training=True)


def test_a_kernel_is_chosen_only_if_it_passes_its_trial(corpus, monkeypatch):
    monkeypatch.setitem(PLATFORM_KERNELS, "tpu", "interpreted")
    config = small_config(corpus, NO_DROPOUT)
    splash = KERNELS["interpreted"]

    def blind(q, k, v, spec, layout):
        one_example = replace(spec.queries, ids=0 * spec.queries.ids + 1)
        return splash.attend(q, k, v, replace(spec, queries=one_example, keys=one_example), layout)

    with jax.numpy_rank_promotion("allow"):
        assert choice.choose_kernel(config, backend="tpu", training=True) == "interpreted"
        monkeypatch.setitem(KERNELS, "interpreted", replace(splash, attend=blind))
        assert "is off by" in choice.trial.__wrapped__(
            "interpreted", head=8, group_size=2, dtype="bfloat16", causal=False
        )
