"""Promises 1 and 2 with pipeline and sequence parallelism, for each family."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Corpus, column, losses, share_on_fullest_device, small_config, train
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.mesh.pipeline import pipeline
from meshloom.mesh.placement import as_params

# Adam would hide a wrongly scaled gradient, and so would clipping.
SETTINGS = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.clip": None, "model.layers": 4}
MESHES = ["stage=2", "stage=4", "sequence=4", "data=2,stage=2,tensor=2", "fsdp=2,sequence=2,tensor=2"]
# Each mesh and each family is in CI. Compiling every combination takes too long for it.
MARKS = {
    ("gpt2", "stage=4", 2): [],
    ("bert", "sequence=4", 2): [],
    ("bert", "stage=2", 8): pytest.mark.system,
    ("t5", "data=2,stage=2,tensor=2", 2): pytest.mark.system,
    ("t5", "sequence=4,tensor=2", 8): pytest.mark.system,  # Which does not divide the heads.
    ("gpt2", "fsdp=2,sequence=2,tensor=2", 2): pytest.mark.system,
}
CASES = [
    pytest.param(*case, marks=MARKS.get(case, pytest.mark.exhaustive))
    for case in dict.fromkeys([*itertools.product(["bert", "gpt2", "t5"], MESHES, [2, 8]), *MARKS])
]


def config_of(folder, family, mesh="data=1", microbatches=1):
    settings = SETTINGS | {"execution.mesh": mesh, "execution.microbatches": microbatches}
    if family == "bert":
        return small_config(Corpus(folder / "text.txt", folder / "vocab.txt"), settings)
    return tiny_config(folder, {"gpt2": "completions", "t5": "seq2seq"}[family], settings)


@functools.cache
def run(*case):
    job = task_job(config_of(*case))
    job.batches.shapes = job.batches.shapes[-1:]  # One program is enough.
    return train(job)


@pytest.mark.parametrize(("family", "mesh", "microbatches"), CASES)
def test_the_mesh_does_not_change_the_run(labelled, capfd, family, mesh, microbatches):
    expected, _ = run(labelled, family)
    actual, state = run(labelled, family, mesh, microbatches)
    assert "rematerialization" not in capfd.readouterr().err.lower()
    assert actual[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert actual[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-4)
    assert len(actual) == 20
    np.testing.assert_allclose(column(actual, "loss"), column(expected, "loss"), rtol=1e-4)
    layers = [param for param in as_params(state.layout, state.model).values() if "layer" in param.dims]
    assert share_on_fullest_device(layers) <= 1 / state.layout.sizes["stage"]


@pytest.mark.system
def test_a_run_saved_in_stages_resumes_and_writes_on_other_meshes(labelled, tmp_path):
    ml.run(config_of(labelled, "gpt2", "stage=2", 2).override({"out": tmp_path}), stop_after=9)
    ml.resume(tmp_path, set={"execution.mesh": "tensor=2"})
    np.testing.assert_allclose(losses(tmp_path), column(run(labelled, "gpt2")[0], "loss"), rtol=1e-4)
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
        return 10 * x + layers[0]

    numbers = jnp.arange(1, 7)[:, None]
    flow = functools.partial(pipeline, stage, layout=layout, microbatches=6)
    assert jax.jit(flow)(jnp.arange(1, 5), numbers, numbers).ravel().tolist() == [
        n * 10_000 + 1234 for n in range(1, 7)
    ]
    jax.effects_barrier()
    assert len(seen) == 4 * (6 + 4 - 1)
    assert sorted(each for each in seen if each[1]) == list(itertools.product(range(1, 5), range(1, 7)))
