"""Promises 1 and 2 for each family on each axis of the mesh."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Corpus, column, losses, share_on_fullest_device, small_config
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.mesh.axes import AXES
from meshloom.mesh.collectives import collectives
from meshloom.mesh.pipeline import pipeline
from meshloom.mesh.placement import as_params
from meshloom.models import registry

# Adam would hide a wrongly scaled gradient, and so would clipping.
SETTINGS = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.clip": None, "model.layers": 4}
# The case of `labelled` and the settings with which each family is trained.
FAMILIES = {
    "bert": ("masked", {}),
    "gpt2": ("completions", {}),
    "llama": ("lm", {"model.architecture": "llama", "model.kv_heads": 2, "model.tie_output": False}),
    "t5": ("seq2seq", {}),
    "transformer": ("translate", {}),
}
WINDOW = {"model.window": 5, "model.kv_heads": 2, "model.head": 6}
SPARSE = {"model.experts": 4, "model.active_experts": 2, "model.balance_loss": 0.1, "model.kv_heads": 2}
# These vary the families above. CI has one mesh for windows, and the exhaustive tests every axis.
RELATIVES = {
    "albert": ("tag", {"model.embedding_size": 8}),
    "modernbert": ("classify", {"model.window": 6, "model.pooling": "mean", "model.mlp_dropout": 0.1}),
    "mistral": ("lm", WINDOW),
    "qwen2": ("completions", WINDOW | {"model.window_pattern": "FS"}),
    "qwen3": ("classify", {"model.rope.scaling": "yarn", "model.rope.factor": 2}),
    "gemma2": ("lm", WINDOW | {"model.attention_cap": 0.5, "model.logits_cap": 2}),
    "gemma3_text": ("completions", WINDOW | {"model.window_pattern": "SSF"}),
    "mixtral": ("lm", SPARSE),
    "qwen3_moe": ("completions", SPARSE),
    "bart": ("classify", {}),
}
MECHANISMS = [("gemma3_text", "stage=2,sequence=2,tensor=2", 2)]
EVERY_AXIS = ["stage=2,sequence=2,tensor=2", "data=2,stage=2,fsdp=2", "fsdp=2,sequence=2,tensor=2"]
# Compiling every combination would take too long. These have every pair: of a family and an axis, and of two
# axes. There are four heads, which tensor=2 with sequence=4 does not divide, and two key-value heads.
PAIRWISE = [
    ("llama", "stage=2,fsdp=2,sequence=2", 2),
    ("llama", "data=2,tensor=4", 1),
    ("bert", "data=2,stage=2,sequence=2", 8),
    ("bert", "fsdp=2,tensor=2", 1),
    ("gpt2", "fsdp=2,sequence=2,tensor=2", 2),
    ("gpt2", "data=2,stage=4", 2),
    ("llama", "sequence=4,tensor=2", 1),
    ("t5", "data=2,stage=2,fsdp=2", 2),
    ("t5", "sequence=4,tensor=2", 8),
    ("transformer", "stage=2,fsdp=2,tensor=2", 2),
    ("transformer", "data=2,sequence=2", 1),
]
MESHES = ["stage=2", "stage=4", "sequence=4", "data=2,stage=2,tensor=2", "fsdp=2,sequence=2,tensor=2"]
CASES = [
    pytest.param(*PAIRWISE[0], marks=pytest.mark.optimised),
    *(pytest.param(*case, marks=pytest.mark.system) for case in PAIRWISE[1:] + MECHANISMS),
    *(
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in itertools.product(RELATIVES, EVERY_AXIS, [2])
        if case not in MECHANISMS
    ),
    *(
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in itertools.product(FAMILIES, MESHES, [2, 8])
        if case not in PAIRWISE
    ),
]


def test_ci_has_every_pair_of_a_family_and_an_axis_and_of_two_axes():
    cases = [{family, *re.findall("[a-z]+", mesh)} for family, mesh, _ in PAIRWISE]
    axes = [axis for axis in AXES if axis != "expert"]  # That one has test_01_experts.py.
    for pair in (*itertools.product(FAMILIES, axes), *itertools.combinations(axes, 2)):
        assert any(set(pair) <= case for case in cases), pair
    # RoBERTa and DistilBERT are BERT with other names.
    classes = {name: type(family.defaults) for name, family in registry.FAMILIES.items()}
    assert {classes[name] for name in FAMILIES | RELATIVES} == set(classes.values())


def config_of(folder, family, mesh="data=1", microbatches=1):
    case, settings = (FAMILIES | RELATIVES)[family]
    if family in RELATIVES:
        settings = settings | {"model.architecture": family}
    settings = SETTINGS | settings | {"execution.mesh": mesh, "execution.microbatches": microbatches}
    if case == "masked":
        return small_config(Corpus(folder / "text.txt", folder / "vocab.txt"), settings)
    return tiny_config(folder, case, set=settings)


@functools.cache
def run(*case):
    """Every step's metrics, the last state, and the axes along which the devices exchange anything."""
    job = task_job(config_of(*case))
    job.batches.shapes = job.batches.shapes[-1:]  # One program is enough.
    trainer = job.trainer()
    steps = list(trainer.steps(job.initial_state(), job.batches, until=job.steps))
    exchanges = collectives(next(iter(trainer.programs.values())).as_text(), job.layout.sizes)
    return [step.metrics for step in steps], steps[-1].state, {axis for x in exchanges for axis in x.axes}


@pytest.mark.parametrize(("family", "mesh", "microbatches"), CASES)
def test_the_mesh_does_not_change_the_run(labelled, capfd, family, mesh, microbatches):
    expected, _, _ = run(labelled, family)
    actual, state, axes = run(labelled, family, mesh, microbatches)
    assert "rematerialization" not in capfd.readouterr().err.lower()

    assert actual[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert actual[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-4)
    assert len(actual) == 20
    np.testing.assert_allclose(column(actual, "loss"), column(expected, "loss"), rtol=1e-4)

    sizes = state.layout.sizes
    assert axes == {axis for axis in AXES if sizes[axis] > 1}
    params = as_params(state.layout, state.model).values()
    matrices = [param for param in params if {"embed", "mlp"} <= set(param.dims)]
    stages = 1 if family == "albert" else sizes["stage"]  # Each holds the one block.
    assert share_on_fullest_device(matrices) == 1 / (stages * sizes["fsdp"] * sizes["tensor"])


@pytest.mark.exhaustive
def test_a_run_saved_in_stages_resumes_and_generates_on_other_meshes(labelled, tmp_path):
    ml.run(config_of(labelled, "llama", "stage=2", 2).override({"out": tmp_path}), stop_after=9)
    ml.resume(tmp_path, set={"execution.mesh": "tensor=2"})
    np.testing.assert_allclose(losses(tmp_path), column(run(labelled, "llama")[0], "loss"), rtol=1e-4)
    data = labelled / "prompts.jsonl"
    meshes = ("data=1", "stage=2,sequence=2")
    plain, split = (ml.evaluate(tmp_path, data, mesh=mesh) for mesh in meshes)
    assert split == pytest.approx(plain, rel=1e-5)
    plain, split = (ml.generate(tmp_path, ["w1 w2", "w3"], mesh=mesh, max_new_tokens=4) for mesh in meshes)
    assert split == plain


def test_stages_work_at_the_same_time_on_different_microbatches():
    layout = ml.Layout("stage=4")
    seen = []

    def stage(_, layers, x, number):
        jax.debug.callback(lambda *both: seen.append(tuple(map(int, both))), layers[0], number[0, 0])
        return 10 * x + layers[0], None

    numbers = jnp.arange(1, 7)[:, None]
    flow = functools.partial(pipeline, stage, layout=layout, microbatches=6)
    assert jax.jit(flow)(jnp.arange(1, 5), numbers, numbers)[0].ravel().tolist() == [
        n * 10_000 + 1234 for n in range(1, 7)
    ]
    jax.effects_barrier()
    assert len(seen) == 4 * (6 + 4 - 1)
    assert sorted(each for each in seen if each[1]) == list(itertools.product(range(1, 5), range(1, 7)))
