"""Steps and trials with the code around cuDNN's kernel, for which NumPy stands in."""

import logging
from dataclasses import replace

import jax
import numpy as np
import pytest
from cudnn_stand_in import stand_in_for_cudnn  # noqa: F401
from helpers import small_job
from labelled import tiny_config

import meshloom as ml
from meshloom.data.batches import Batches, StepsByExamples
from meshloom.data.order import Order
from meshloom.jobs import setup
from meshloom.jobs.kernels import choice
from meshloom.jobs.kernels.trials import trial
from meshloom.jobs.task_job import task_job
from meshloom.models.config import Head
from meshloom.nn.context import gather
from meshloom.nn.inputs import Tokens
from meshloom.planning.sketch import sketch
from meshloom.tasks.dpo.objective import reference_forward
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.training.evaluation import Evaluator


@pytest.fixture
def device(stand_in_for_cudnn):  # noqa: F811
    return stand_in_for_cudnn


def tried(kernel="cudnn", *features, **options):
    options = {"head": 8, "group_size": 2, "dtype": "bfloat16", "causal": False} | options
    return trial.__wrapped__(kernel, features=frozenset(features), **options)


@pytest.mark.parametrize(
    ("features", "options", "forms"),
    [
        (["window", "bias", "dropout"], {"causal": True}, ["offsets", "mask", "flag"]),
        ([], {"cross": True}, ["offsets", "mask"]),
    ],
)
def test_the_trial_passes_rows_in_each_form(device, features, options, forms):
    assert tried("cudnn-dropout", *features, **options) is None
    assert list(dict.fromkeys(form for _, form in device.calls)) == forms


@pytest.mark.system
def test_answers_that_share_a_prompt_get_a_mask(device, labelled):
    assert tried("cudnn", "shared_prefix", causal=True) is None
    assert {form for _, form in device.calls} == {"mask"}
    job = task_job(tiny_config(labelled, "dpo", {"train.dtype": "bfloat16", "train.batch": 4}))

    def log_probs(kernel):
        return Evaluator(reference_forward, replace(job.ctx, kernel=kernel))(model, [job.batches[0]]).outputs

    model = job.initial_state().model
    device.calls.clear()
    np.testing.assert_allclose(log_probs("cudnn"), log_probs(None), rtol=2e-3)
    assert device.calls


def test_before_hopper_packed_rows_get_a_mask(device):
    device.is_hopper = False
    assert tried("cudnn", "window", dtype="float16") is None
    assert {form for _, form in device.calls} == {"mask"}


@pytest.mark.system
@pytest.mark.parametrize(
    ("fault", "feature", "reason"),
    [
        ("no window", "window", "is off by"),
        ("no bias", "bias", "is off by"),
        ("unscaled", "dropout", "mean"),
        ("frozen masks", "dropout", "in every step"),
        ("other masks", "dropout", "in the backward pass"),
    ],
)
def test_the_trial_finds_a_fault_in_each_feature(device, fault, feature, reason):
    device.fault = fault
    assert reason in tried("cudnn-dropout", feature, causal=True)


@pytest.mark.parametrize(
    ("recipe", "size", "settings", "expected"),
    [
        ("lm", "llama-tiny", {}, [(True, {"grouped_query"}, False)]),
        ("bert_pretrain", "modernbert-base", {}, [(False, {"window"}, False), (False, set(), False)]),
        (
            "t5_pretrain",
            "tiny",
            {"model.attention_dropout": 0.1, "train.fused_dropout": True},
            [
                (False, {"bias", "dropout"}, False),
                (True, {"bias", "dropout"}, False),
                (False, {"dropout"}, True),
            ],
        ),
    ],
)
def test_each_kind_of_attention_in_a_model_is_tried(monkeypatch, caplog, recipe, size, settings, expected):
    trials = []
    monkeypatch.setattr(
        choice,
        "trial",
        lambda _, causal, features, cross=False, **__: trials.append((causal, features, cross)),
    )
    config = getattr(ml.recipes, recipe)(size=size, dtype="bfloat16", set=settings)
    with caplog.at_level(logging.INFO, "meshloom"):
        kernel = choice.choose_kernel(config, backend="gpu", training=True)
    assert trials == expected
    assert kernel == ("cudnn-dropout" if settings else "cudnn")
    assert ("will change this run" in caplog.text) == bool(settings)
    assert choice.choose_kernel(config, backend="gpu", training=False) == "cudnn"


def test_no_row_holds_more_examples_than_its_batch_says():
    lengths = np.random.default_rng(0).choice([2, 3, 30, 60], size=400)
    examples = Sequences.of((Example([1] * n, [], [0], [0]) for n in lengths), length=64)
    examples.capacity[1] = 64
    arguments = (examples, Order(400, seed=0), StepsByExamples(20, 400))
    unbounded = max(batch.arrays.tokens.segment_ids.max() for batch in Batches(*arguments))
    tokens = [batch.arrays.tokens for batch in Batches(*arguments, bounded=True)]
    assert {each.max_segments for each in tokens} == {max(each.segment_ids.max() for each in tokens)}
    assert tokens[0].max_segments < unbounded
    assert sum(each.mask.sum() for each in tokens) == lengths.sum()


def test_gathered_tokens_are_not_taken_to_lie_in_order():
    segments = Tokens.unpacked(np.zeros((1, 4), int)).segments
    assert gather(segments, jax.numpy.array([[3, 0]])).max_segments is None


@pytest.mark.system
def test_a_step_with_the_kernel_is_the_plain_step(device, corpus, monkeypatch):
    def first_step(**execution):
        chosen = {f"execution.{key}": value for key, value in execution.items()}
        job = small_job(corpus, {"model.attention_dropout": 0} | chosen)
        return next(job.trainer().steps(job.initial_state(), job.batches, until=1)).metrics

    expected = first_step()
    monkeypatch.setattr(setup, "choose_kernel", lambda *_, **__: "cudnn")
    found = first_step(mesh="data=2,tensor=2", microbatches=2, remat="dots")
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    np.testing.assert_allclose(found["grad_norm"], expected["grad_norm"], rtol=1e-4)
    assert {("forward", "offsets"), ("backward", "offsets")} <= set(device.calls)


@pytest.mark.system
def test_the_gradient_of_t5s_bias_is_summed_over_the_devices(device):
    def gradient(kernel, mesh):
        step = sketch(ml.recipes.t5_pretrain(size="tiny", mesh=mesh, set={"model.layers": 1}))
        model = step.config.model.build(jax.random.key(0), Head("seq2seq"))
        ids = np.random.default_rng(0).integers(50, size=(2, 12))
        segment_ids = np.array([[1] * 5 + [2] * 7, [1] * 9 + [0] * 3])
        tokens = Tokens(jax.numpy.asarray(ids), segment_ids, np.indices(ids.shape)[1], max_segments=2)
        ctx = replace(step.ctx, kernel=kernel)

        def loss(model):
            return (model.encode(tokens, ctx).hidden[..., 0] * tokens.mask).sum()

        return jax.jit(jax.grad(loss))(model).encoder.bias.table.value

    expected = gradient(None, "data=1")
    found = gradient("cudnn", "data=2,tensor=2")
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
