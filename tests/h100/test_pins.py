"""What must not come back into the step, as it is compiled for an H100 and lowered for a TPU."""

import math
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from h100 import steps
from h100.steps import LENGTH, ROWS, STEPS

from meshloom.planning.sketch import sketch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "h100"))
import estimate
import hlo
import isolation

pytestmark = pytest.mark.system

# How many times each step attends. cuDNN has no soft cap, and Splash neither a bias nor dropout.
CUDNN_CALLS = dict.fromkeys(STEPS, 1) | {
    "soft cap": 0,
    "two-sided window": 2,
    "dropout": 2,
    "bias and cross": 3,
}
WITHOUT_SPLASH = ("dropout", "bias and cross")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    if reason := isolation.obstacle():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("h100")
    result = isolation.run_python(steps.__file__, folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return {path.stem: hlo.parse(path.read_text()) for path in folder.iterdir()}


def squares(shapes, *, has_bias=False):
    """A bias is one for all rows, where a mask or the scores are one for each."""
    forbidden = LENGTH**2 * (ROWS if has_bias else 1)
    return {shape for shape in shapes if math.prod(shape) and math.prod(shape) % forbidden == 0}


def stored_shapes(program):
    return {array.shape for each in hlo.in_memory(program) for array in each.results}


def kernel_calls(program, *, backward):
    calls = [each for each in hlo.everything_in(program) if "cudnn$fmha" in each.text]
    return [each for each in calls if ("Backward" in each.attribute("custom_call_target")) == backward]


def in_the_loss_loop(program):
    loops = [list(hlo.everything_in(each.called[0])) for each in program if each.opcode == "while"]
    (loop,) = (loop for loop in loops if any("vocabulary" in each.source for each in loop))
    return loop


def gathers(instructions):
    return [each.name for each in instructions if each.opcode.startswith("all-gather")]


@pytest.mark.parametrize("name", STEPS)
def test_on_an_h100_no_array_has_the_length_squared(programs, name):
    assert not squares(stored_shapes(programs[name]), has_bias="bias" in name)


@pytest.mark.parametrize("name", STEPS)
def test_on_an_h100_each_pass_of_attention_runs_once(programs, name):
    for backward in (False, True):
        assert len(kernel_calls(programs[name], backward=backward)) == CUDNN_CALLS[name]


def test_on_an_h100_the_loss_gathers_nothing_in_its_loop(programs):
    assert not gathers(in_the_loss_loop(programs["causal"]))


def test_each_layer_has_its_own_seed_for_dropout_in_both_passes(programs):
    forward, backward = (kernel_calls(programs["dropout"], backward=each) for each in (False, True))
    seeds = [call.attribute("seed") for call in forward]
    assert len(set(seeds)) == 2
    assert [call.attribute("seed") for call in backward] == seeds[::-1]


def test_each_pin_fails_on_a_step_with_its_fault(programs):
    faulty = programs["faulty"]
    assert squares(stored_shapes(faulty), has_bias=True)
    assert len(kernel_calls(faulty, backward=False)) == 2
    assert gathers(in_the_loss_loop(faulty))


def test_the_estimate_counts_the_products_that_the_model_has(programs):
    timeline = estimate.Timeline(devices=2)
    timeline.run(programs["causal"])
    counted = sum(estimate.product_seconds(span.instruction) for span in timeline.spans)
    weights = 4 * 64 * 64 + 2 * 64 * 128 + 256 * 64
    assert counted * estimate.PRODUCT_RATE == pytest.approx(6 * ROWS * LENGTH * weights)
    assert timeline.communication_bytes > 6 * weights


def lowered_for_a_tpu(step, kernel):
    job = sketch(step.config)
    trainer = replace(job, ctx=replace(job.ctx, kernel=kernel)).trainer()
    leaves, structure = jax.tree.flatten((job.abstract_state(), step.pack(trainer.feed(job.usual_batches()))))
    flat = jax.jit(lambda *leaves: jax.tree.leaves(trainer.dispatch(*jax.tree.unflatten(structure, leaves))))
    with jax.numpy_rank_promotion("allow"):
        return jax.export.export(flat, platforms=["tpu"])(*leaves).mlir_module()


@pytest.mark.parametrize("name", STEPS)
def test_the_step_lowers_for_a_tpu_and_with_splash_has_no_length_squared(name):
    has_kernel = name not in WITHOUT_SPLASH
    module = lowered_for_a_tpu(STEPS[name], "splash" if has_kernel else None)
    shapes = {tuple(map(int, each.split("x"))) for each in re.findall(r"tensor<([\dx]+)x\D", module)}
    assert ("tpu_custom_call" in module) == has_kernel
    if name != "dropout":  # Plain attention's blocks are large for such short rows, so the pin fails there.
        assert bool(squares(shapes)) == (not has_kernel)
