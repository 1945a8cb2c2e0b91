"""What is done for speed changes no result beyond rounding."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, read_rows, small_config, small_job
from labelled import text, tiny_config, write_lines

import meshloom as ml
from meshloom.inference.loaded_model import LoadedModel
from meshloom.jobs import setup
from meshloom.jobs.task_job import task_job
from meshloom.mesh import tuning
from meshloom.mesh.param import named_arrays
from meshloom.mesh.tuning import TUNINGS
from meshloom.training.loop import Trainer

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.clip": None, "optimizer.warmup": 0}
DROPOUT = {"model.attention_dropout": 0.1}
WINDOW = {"model.architecture": "modernbert", "model.window": 6, "model.window_pattern": "FS"}


def first_step(job):
    trainer = job.trainer()
    step = next(trainer.steps(job.initial_state(), job.batches, until=1))
    [program] = trainer.programs.values()
    return step, program


@pytest.mark.system
def test_a_step_tuned_for_a_gpu_is_the_same_step(corpus, monkeypatch):
    expected, _ = first_step(small_job(corpus))
    monkeypatch.setitem(TUNINGS, "cpu", TUNINGS["gpu"])
    found, _ = first_step(small_job(corpus))
    for name in ("loss", "accuracy", "grad_norm"):
        np.testing.assert_allclose(found.metrics[name], expected.metrics[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        pytest.param("classify", WINDOW | DROPOUT, marks=pytest.mark.optimised),
        pytest.param("seq2seq", {"execution.mesh": "fsdp=2,tensor=2"}, marks=pytest.mark.system),
        pytest.param("completions", {"execution.remat": "full"}, marks=pytest.mark.exhaustive),
        pytest.param(
            "tag", {"execution.mesh": "data=2", "execution.microbatches": 2}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_unrolled_layers_without_padding_take_the_same_step(labelled, case, settings):
    def step_with(changes):
        return first_step(task_job(tiny_config(labelled, case, set=SGD | settings | changes)))

    expected, _ = step_with({"execution.unroll": False, "execution.packing": False})
    job = task_job(tiny_config(labelled, case, set=SGD | settings | {"execution.unroll": True}))
    # With rows to spare, which hold only padding.
    selection, packing = job.batches.plan(0)
    tokens = job.batches._need(job.batches.examples.sizes(selection), packing).tokens
    job.batches.shapes = (job.batches.shapes[-1]._replace(rows=24, tokens=tokens),)
    found, program = first_step(job)

    assert max(job.batches[0].max_fills) < 0.6
    assert found.metrics["fill"] > 0.6
    assert f"f32[{tokens[0]},{job.config.model.mlp // job.layout.ways('mlp')}]" in program.as_text()
    assert found.metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=1e-5)
    assert found.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-4)
    wanted = named_arrays(expected.state.model)
    for name, value in named_arrays(found.state.model).items():
        np.testing.assert_allclose(value, wanted[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("settings", "unrolls"),
    [
        ({}, True),
        ({"execution.unroll": False}, False),
        ({"execution.remat": "full"}, False),
        ({"execution.mesh": "data=2"}, False),
        ({"model.layers": 40}, False),
        ({"model.layers": 1}, False),
    ],
)
def test_which_models_are_unrolled_on_a_cpu(settings, unrolls):
    config = ml.recipes.lm(size="small", dtype="float32", mesh="data=1").override(settings)
    assert setup.make_context(config, config.execution.layout).unroll == unrolls


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_products_in_bfloat16_suit_the_processor(corpus, monkeypatch, caplog, has_bfloat16):
    monkeypatch.setattr(tuning, "cpu_has_bfloat16", lambda: has_bfloat16)
    small_job(corpus, {"train.dtype": "bfloat16"})
    assert ("float32 would be faster" in caplog.text) != has_bfloat16

    x = jnp.full((4, 1024), 1 + 2**-7, jnp.bfloat16)
    product = jax.jit(lambda x: tuning.multiply(jnp.matmul, x, x.T, jnp.bfloat16))
    [dot] = [line for line in product.lower(x).as_text().splitlines() if "dot_general" in line]
    operand = "bf16" if has_bfloat16 else "f32"
    assert f"tensor<1024x4x{operand}>) -> tensor<4x4xf32>" in dot
    np.testing.assert_array_equal(product(x), jnp.full((4, 4), 1040, jnp.bfloat16))


@pytest.mark.system
def test_a_step_that_is_done_is_logged_before_the_next_starts(corpus, tmp_path, monkeypatch):
    """Or on one CPU, where a call returns only at its end, the first step's speed would count two."""
    events = []
    steps = Trainer.steps

    def finished_steps(*arguments, **options):
        for step in steps(*arguments, **options):
            events.append(f"step {step.number}")
            yield replace(step, state=jax.block_until_ready(step.state))

    monkeypatch.setattr(Trainer, "steps", finished_steps)
    config = small_config(corpus, {"out": tmp_path})
    ml.run(config, stop_after=2, on_step=lambda row: events.append(f"row {row['step']}"))
    assert events == ["step 1", "row 1", "step 2", "row 2"]
    assert column(read_rows(tmp_path / "metrics.jsonl"), "step").tolist() == [1, 2]


@pytest.mark.system
def test_predicting_on_other_texts_of_the_same_kind_compiles_nothing(labelled, tmp_path, caplog):
    export = ml.run(tiny_config(labelled, "classify", out=tmp_path / "run"), stop_after=1).out
    model = LoadedModel(export, {"devices": 1}, generates=True)

    def predict(model, first):
        texts = [{"premise": text(first + n, 22), "hypothesis": text(n, 9)} for n in range(150 + first)]
        return model.predict(write_lines(tmp_path / "texts.jsonl", texts))

    def has_compiled():
        return any(each.name.startswith("jax") and "Compiling" in each.message for each in caplog.records)

    predict(model, 0)
    with jax.log_compiles():
        found = [predict(model, first) for first in (7, 19, 40)]
    assert not has_compiled()
    one_per_row = LoadedModel(export, {"devices": 1, "set": {"execution.packing": False}}, generates=True)
    with jax.log_compiles():
        expected = predict(one_per_row, 40)
    assert has_compiled()
    np.testing.assert_allclose(column(found[-1], "score"), column(expected, "score"), rtol=1e-5)


REUSING_MEMORY = """
import json, resource
import jax, jax.numpy as jnp
import meshloom as ml
from meshloom.mesh.cpu_memory import keeping_freed_memory

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

ml.Layout().open()
x = jnp.ones(8192)
program = jax.jit(lambda x: jnp.tanh(jnp.outer(x, x)) @ jnp.stack([x] * 8, 1)).lower(x).compile()
before = resident()
with keeping_freed_memory():
    program(x).block_until_ready()
    kept = resident()
program(x).block_until_ready()
print(json.dumps([program.memory_analysis().temp_size_in_bytes, kept - before, resident() - before]))
"""


def test_scratch_memory_is_kept_between_steps_and_then_given_back():
    output = subprocess.run([sys.executable, "-c", REUSING_MEMORY], capture_output=True, check=True).stdout
    scratch, kept, afterwards = json.loads(output)
    assert kept > 0.9 * scratch > 200e6
    assert afterwards < 0.2 * scratch


RETURNING_MEMORY = """
import resource
import numpy as np
from meshloom.mesh.cpu_memory import returning_freed_memory

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def kept_of_every_other_array():
    arrays = [np.ones(8_000_000, np.uint8) for _ in range(20)]
    before = resident()
    del arrays[::2]
    return 80e6 - (before - resident())

with returning_freed_memory():
    with returning_freed_memory():
        pass
    print(kept_of_every_other_array())
print(kept_of_every_other_array())
"""


def test_freed_arrays_go_back_to_the_kernel_until_the_last_loop_ends():
    inside, afterwards = map(float, subprocess.check_output([sys.executable, "-c", RETURNING_MEMORY]).split())
    assert inside < 8e6
    assert afterwards > 60e6


@pytest.mark.system
@pytest.mark.parametrize(("architecture", "mesh"), [("bert", "tensor=2"), ("gpt2", "data=2")])
def test_no_loop_adds_up_the_residual_stream_of_several_layers_again(labelled, architecture, mesh):
    """Each branch has dropout, so the masks that a fused loop draws count the branches that it adds."""
    settings = {"model.architecture": architecture, "model.layers": 4, "execution.mesh": mesh}
    job = task_job(tiny_config(labelled, "classify", set=settings | {"model.dropout": 0.1}))
    trainer = job.trainer()
    program = trainer.compile(job.initial_state(), trainer.feed([job.batches[0]])).as_text()
    loops = re.findall(r"^%fused_computation.*?^}", program, re.MULTILINE | re.DOTALL)
    mask = re.compile(rf"= pred\[\d+,\d+,{job.config.model.embed}\]\S* compare\(.*direction=GE")
    most = max(len(mask.findall(loop)) for loop in loops)
    assert 1 <= most <= 2  # A layer has two branches.
