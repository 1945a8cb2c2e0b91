"""The settings in docs/migrating.md take the steps that other trainers' optimizers take."""

import functools
import os
import re
import subprocess
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import bert_tensors, share_on_fullest_device

import meshloom as ml
from meshloom import settings
from meshloom.mesh.param import map_params
from meshloom.models.config import Head
from meshloom.models.families.bert import BertConfig
from meshloom.training.optimizers import OptimizerConfig, make_optimizer, make_schedule

MANUAL = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
MODEL = BertConfig(layers=2, embed=16, heads=2, mlp=24, vocab=33, positions=8)
STEPS = 10
WARMUP = 4
LR = (MODEL.embed * WARMUP) ** -0.5

# A Python with tf-models-official, whose dependencies are too many for CI.
GARDEN_PYTHON = os.environ.get("MESHLOOM_TEST_GARDEN_PYTHON")
GARDEN = f"""
import sys, numpy as np, tensorflow as tf, tf_keras
from official.legacy.transformer import model_params, optimizer as transformer
from official.nlp import optimization

kind, folder = sys.argv[1:]
if kind == "transformer":
    rate = transformer.LearningRateSchedule(1.0, {MODEL.embed}, {WARMUP})
    adam = [model_params.BASE_PARAMS[f"optimizer_adam_{{name}}"] for name in ("beta1", "beta2", "epsilon")]
    optimizer = tf_keras.optimizers.Adam(rate, *adam)
else:
    optimizer = optimization.create_optimizer({LR}, {STEPS}, {WARMUP}, optimizer_type=kind)
weights = {{name: tf.Variable(x, name=name) for name, x in np.load(f"{{folder}}/start.npz").items()}}
for step in range({STEPS}):
    grads = np.load(f"{{folder}}/{{step}}.npz")
    optimizer.apply_gradients([(tf.constant(grads[name]), weight) for name, weight in weights.items()])
np.savez(f"{{folder}}/end.npz", **{{name: weight.numpy() for name, weight in weights.items()}})
"""


def documented(row):
    line = re.search(rf"^\| {row} \|(.*)", MANUAL, re.MULTILINE)[1]
    stated = dict(re.findall(r"`optimizer\.(\w+)=(\S+)`", line))
    return settings.override(OptimizerConfig(lr=LR, warmup=WARMUP), stated)


def trained(config):
    """A stacked, padded and split BERT's tensors before and after, and each step's gradients."""
    build = functools.partial(MODEL.build, head=Head("pretraining"))
    state = ml.init(build, make_optimizer(config, steps=STEPS), ml.Layout("tensor=2"))
    assert share_on_fullest_device(state.model) < 0.8
    random = np.random.default_rng(0)

    def noise(param):
        # From below epsilon to above the clipping norm, with a scale for each layer or row.
        scale = 10 ** random.uniform(-9, 0, size=(param.shape[0], *[1] * (len(param.shape) - 1)))
        return ml.Param((scale * random.normal(size=param.shape)).astype("f4"), param.dims)

    def loss(model, batch, ctx):
        products = jax.tree.map(lambda weight, grad: (weight * grad[0]).sum(), model, batch)
        return ml.Loss(sum(jax.tree.leaves(products)), jax.numpy.ones(()))

    def tensors(tree):
        return {name: np.array(value) for name, value in bert_tensors(tree, state.layout).items()}

    start = tensors(state.model)
    grads = [map_params(noise, state.model) for _ in range(STEPS)]
    batches = [jax.tree.map(lambda x: x[None], each) for each in grads]
    *_, last = ml.train(state, loss, batches, steps=STEPS, clip=config.clip)
    return start, tensors(last.state.model), [tensors(each) for each in grads]


def assert_same_moves(start, ours, theirs):
    for name in start:
        expected = theirs[name] - start[name]
        # Norms start at 1, where float32 has no finer steps than these.
        tolerance = 1e-4 * np.abs(expected).max() + 1e-6
        np.testing.assert_allclose(ours[name] - start[name], expected, atol=tolerance, err_msg=name)


def in_torch(start, grads, make, *, clip):
    torch = pytest.importorskip("torch")
    weights = {name: torch.nn.Parameter(torch.tensor(value)) for name, value in start.items()}
    optimizer, schedule = make(list(weights.values()))
    for each in grads:
        for name, weight in weights.items():
            weight.grad = torch.tensor(each[name])
        if clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        optimizer.step()
        schedule.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("row", "optim"),
    [("Adafactor", "adafactor"), pytest.param("AdamW", "adamw_torch", marks=pytest.mark.system)],
)
def test_the_trainers_optimizers(row, optim):
    transformers = pytest.importorskip("transformers")
    # Only the defaults of TrainingArguments, as an instance would need `accelerate`.
    defaults = vars(transformers.TrainingArguments)
    args = types.SimpleNamespace(**{**defaults, "optim": optim, "learning_rate": LR})

    def make(weights):
        kind, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
        optimizer = kind(weights, weight_decay=args.weight_decay, **keywords)
        return optimizer, transformers.get_scheduler(args.lr_scheduler_type, optimizer, WARMUP, STEPS)

    start, ours, grads = trained(documented(f"The Trainer's {row}"))
    assert_same_moves(start, ours, in_torch(start, grads, make, clip=args.max_grad_norm))


@pytest.mark.exhaustive
def test_the_transformer_papers_adam():
    torch = pytest.importorskip("torch")

    def rate(done):
        return MODEL.embed**-0.5 * min((done + 1) ** -0.5, (done + 1) * WARMUP**-1.5)

    def make(weights):
        optimizer = torch.optim.Adam(weights, lr=1, betas=(0.9, 0.98), eps=1e-9)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    start, ours, grads = trained(documented("The Transformer paper's Adam"))
    assert_same_moves(start, ours, in_torch(start, grads, make, clip=None))


@pytest.mark.exhaustive
@pytest.mark.skipif(not GARDEN_PYTHON, reason="needs MESHLOOM_TEST_GARDEN_PYTHON")
@pytest.mark.parametrize("row", ["AdamW", "LAMB", "Transformer"])
def test_the_model_gardens_optimizers(row, tmp_path):
    start, ours, grads = trained(documented(f"The Model Garden's {row}"))
    for name, tensors in [("start", start), *enumerate(grads)]:
        np.savez(tmp_path / f"{name}.npz", **tensors)
    subprocess.run([GARDEN_PYTHON, "-c", GARDEN, row.lower(), tmp_path], check=True)
    assert_same_moves(start, ours, np.load(tmp_path / "end.npz"))


def test_the_model_gardens_rate_rises_from_zero_and_joins_a_decay_that_began_with_the_run():
    rates = make_schedule(documented("The Model Garden's LAMB"), steps=STEPS)(np.arange(STEPS))
    np.testing.assert_allclose(rates / LR, [0, 0.25, 0.5, 0.75, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1], atol=1e-6)


def test_epsilon_hat_is_added_before_the_bias_is_corrected():
    config = OptimizerConfig(name="adam", lr=1, warmup=0, schedule="constant", epsilon_hat=True)
    optimizer = make_optimizer(config, steps=3)
    grad = ml.Param(np.float32([1e-7, 1e-5, 1e-3]), ("embed",))
    state = optimizer.init(grad)
    for count in (1, 2, 3):
        update, state = optimizer.update(grad, state, grad, step=count - 1)
        expected = -grad.value / (grad.value + 1e-6 / np.sqrt(1 - 0.999**count))
        np.testing.assert_allclose(update.value, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.98, 1e-9, 0)),
        ({"size": "big", "set": {"optimizer.beta2": 0.997}}, (0.997, 1e-9, 0)),
        ({"size": "small"}, (0.999, 1e-6, 0.01)),
        ({"optimizer": "adafactor"}, (None, 1e-30, 0)),
    ],
)
def test_translate_has_the_papers_adam_at_the_papers_sizes(options, expected):
    optimizer = ml.recipes.translate(**options).optimizer.resolved(100)
    assert (optimizer.beta2, optimizer.epsilon, optimizer.weight_decay) == expected
