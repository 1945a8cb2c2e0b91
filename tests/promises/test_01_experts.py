"""Promise 1 for a mixture of experts, whose balance loss couples the examples of a step."""

import functools

import jax
import numpy as np
import pytest
from helpers import column, share_on_fullest_device
from labelled import EXPERTS, tiny_config

import meshloom as ml
from meshloom.jobs import batching
from meshloom.jobs.task_job import task_job
from meshloom.mesh.collectives import collectives
from meshloom.mesh.param import named_arrays
from meshloom.planning.search import with_planned_mesh

STEPS = 8
# Adam would hide a wrongly scaled gradient, and so would clipping.
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.05, "optimizer.momentum": 0.5, "optimizer.clip": None}
SETTINGS = EXPERTS | SGD | {"optimizer.warmup": 0, "train.steps": STEPS}
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def job_of(folder, case="completions", **settings):
    job = task_job(tiny_config(folder, case, set=SETTINGS | settings))
    job.batches.shapes = job.batches.shapes[-1:]  # One program is enough.
    job.prepare()
    return job


def trained(job):
    """Every step's metrics, how far the first step moved each weight, the last state, and the program."""
    trainer = job.trainer()
    state = job.initial_state()
    before = jax.tree.map(np.array, named_arrays(state.model))
    metrics = []
    for step in trainer.steps(state, job.batches, until=job.steps):
        metrics.append(step.metrics)
        if step.number == 1:
            moves = {path: np.array(x) - before[path] for path, x in named_arrays(step.state.model).items()}
    return metrics, moves, step.state, next(iter(trainer.programs.values()))


@functools.cache
def on_one_device(folder, case="completions", **settings):
    return trained(job_of(folder, case, **settings))


def assert_same_run(actual, expected):
    assert len(actual[0]) == STEPS
    assert set(actual[0][0]) == set(expected[0][0])
    for key in {"loss", "balance_loss", "router_z_loss", "grad_norm", "expert_load"} & set(expected[0][0]):
        np.testing.assert_allclose(actual[0][0][key], expected[0][0][key], rtol=1e-5, err_msg=key)
        np.testing.assert_allclose(column(actual[0], key), column(expected[0], key), rtol=1e-4, err_msg=key)
    for path, move in expected[1].items():
        if move.shape == actual[1][path].shape:  # Unless the vocabulary is padded.
            np.testing.assert_allclose(
                actual[1][path], move, atol=1e-4 * np.abs(move).max() + 2e-7, err_msg=path
            )


@pytest.mark.parametrize(
    ("mesh", "microbatches"),
    [
        pytest.param("data=2,expert=2,tensor=2", 4, marks=pytest.mark.system),
        exhaustive("expert=4", 1),
        exhaustive("expert=4", 4),
        exhaustive("data=2,expert=2,tensor=2", 1),
        exhaustive("data=1", 4),
        exhaustive("data=2,fsdp=2,tensor=2", 2),
        exhaustive("fsdp=2,expert=2,sequence=2", 2),
        exhaustive("data=2,stage=2,expert=2", 2),
        exhaustive("stage=2,fsdp=2,tensor=2", 1),
    ],
)
def test_the_mesh_and_microbatches_do_not_change_the_run(labelled, capfd, mesh, microbatches):
    actual = trained(job_of(labelled, **{"execution.mesh": mesh, "execution.microbatches": microbatches}))
    assert "rematerialization" not in capfd.readouterr().err.lower()
    expected = on_one_device(labelled)
    assert np.abs(expected[1]["body.stack.blocks.mlp.router"]).max() > 1e-3
    assert_same_run(actual, expected)

    *_, state, program = actual
    sizes = state.layout.sizes
    arrays = named_arrays((state.model, state.optimizer_state))
    of_experts = [x for path, x in arrays.items() if path.endswith(("mlp.gate", "mlp.up", "mlp.down"))]
    assert len(of_experts) == 6
    ways = sizes["expert"] * sizes["stage"] * sizes["fsdp"] * sizes["tensor"]
    assert share_on_fullest_device(of_experts) == 1 / ways
    if sizes["expert"] > 1:  # Tokens go to the experts, and no device ever has all of a layer's.
        exchanges = collectives(program.as_text(), sizes)
        assert {"all-gather", "reduce-scatter"} <= {x.kind for x in exchanges if x.axes == ("expert",)}
        embed, mlp = 32, 64 // sizes["tensor"]
        assert f"{4 // sizes['expert']},{embed},{mlp}]" in program.as_text()
        assert f"4,{embed},{mlp}]" not in program.as_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"execution.packing": False},
        {"execution.unroll": True},
        {"execution.remat": "dots"},
        {"execution.remat": "full", "execution.mesh": "data=2,expert=2"},
        {"execution.mesh": "tensor=2", "execution.rules": "routed_expert=tensor,mlp=none"},
    ],
    ids=str,
)
def test_other_ways_to_compute_it_do_not_change_the_run(labelled, settings):
    assert_same_run(trained(job_of(labelled, **settings)), on_one_device(labelled))


@pytest.mark.exhaustive
def test_a_planned_mesh_does_not_change_the_run(labelled):
    config = tiny_config(labelled, "completions", set=SETTINGS)
    planned = with_planned_mesh(config.override({"execution.mesh": "auto", "execution.devices": 4}))
    job = task_job(planned)
    job.prepare()
    assert job.layout.size == 4
    assert_same_run(trained(job), on_one_device(labelled))


@pytest.mark.exhaustive
def test_without_a_balance_loss_there_is_one_pass_and_another_gradient_for_the_router(labelled):
    settings = {"model.balance_loss": 0}
    expected = on_one_device(labelled, **settings)
    job = job_of(labelled, **settings, **{"execution.mesh": "data=2,expert=2", "execution.microbatches": 2})
    assert not hasattr(job.loss, "gather")
    assert_same_run(trained(job), expected)
    balanced = on_one_device(labelled)
    assert expected[0][0]["loss"] == pytest.approx(balanced[0][0]["loss"], rel=1e-6)
    path = "body.stack.blocks.mlp.router"
    assert np.abs(expected[1][path] - balanced[1][path]).max() > 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["chat", "dpo"])
def test_lora_has_the_same_run_row_by_row_and_on_a_mesh(labelled, monkeypatch, case):
    settings = {"model.dropout": 0, "model.attention_dropout": 0}  # As in DPO's reference.
    expected = on_one_device(labelled, case, **settings, **{"execution.row_by_row": False})
    if case == "dpo":
        assert expected[0][0]["loss"] == pytest.approx(np.log(2), rel=1e-5)
    assert_same_run(
        trained(job_of(labelled, case, **settings, **{"execution.mesh": "fsdp=2,expert=2"})), expected
    )
    monkeypatch.setattr(batching, "ROW_TOKENS", 0)
    job = task_job(tiny_config(labelled, case, set=SETTINGS | settings))
    job.prepare()
    assert job.batches.row_widths
    assert_same_run(trained(job), expected)


@pytest.mark.system
def test_frozen_experts_stay_on_their_devices_in_microbatches(labelled):
    settings = {"execution.mesh": "expert=2", "execution.microbatches": 2, "model.balance_loss": 0}
    job = job_of(labelled, "chat", **settings, **{"model.layers": 1})
    trainer = job.trainer()
    program = trainer.compile(job.initial_state(), trainer.feed([job.batches[0]])).as_text()
    assert "2,32,64]" in program
    assert "4,32,64]" not in program


@pytest.mark.exhaustive
def test_an_exact_run_on_an_expert_axis_is_verified_and_replayed(labelled, tmp_path, cli):
    settings = SETTINGS | {"train.exact": True, "train.steps": 2, "checkpoint.every": 1}
    config = tiny_config(labelled, "completions", set=settings)
    report = ml.verify(config, ["data=2,expert=2"], steps=2)
    assert (report["same"], report["reference"]) == (True, "expert=2")
    ml.run(config.override({"out": tmp_path, "execution.mesh": "expert=2"}))
    assert cli("verify", tmp_path)[0] == 0


@pytest.mark.exhaustive
def test_a_loss_that_couples_examples_itself_is_joined_by_the_routers(labelled):
    settings = {"model.architecture": "llama", "task.pooling": "mean"}
    expected = on_one_device(labelled, "embed", **settings)
    assert "balance_loss" in expected[0][0]
    settings |= {"execution.mesh": "expert=2", "execution.microbatches": 2}
    assert_same_run(trained(job_of(labelled, "embed", **settings)), expected)


@pytest.mark.exhaustive
def test_a_run_resumes_evaluates_and_generates_on_other_meshes(labelled, tmp_path):
    config = tiny_config(labelled, "completions", set=SETTINGS)
    ml.run(config.override({"out": tmp_path, "execution.mesh": "expert=4"}), stop_after=3)
    last = ml.resume(tmp_path, set={"execution.mesh": "fsdp=2"}).metrics
    assert last["loss"] == pytest.approx(on_one_device(labelled)[0][-1]["loss"], rel=1e-4)
    meshes = ("data=1", "expert=2,sequence=2,tensor=2")
    plain, split = (ml.evaluate(tmp_path, labelled / "prompts.jsonl", mesh=mesh) for mesh in meshes)
    assert split == pytest.approx(plain, rel=1e-5)
    assert not {"balance_loss", "router_z_loss", "expert_load"} & set(plain)
    plain, split = (ml.generate(tmp_path, ["w1 w2", "w3"], mesh=mesh, max_new_tokens=4) for mesh in meshes)
    assert split == plain


@pytest.mark.parametrize(
    ("settings", "mesh", "message"),
    [
        ({}, "expert=2", "has an `expert` axis, but the model has no experts to split. Try --mesh data=2"),
        (
            EXPERTS,
            "expert=8",
            "splits 'routed_expert' 8 ways, .* its size of 4.*Try .*expert=4",
        ),
    ],
)
def test_a_mesh_that_cannot_split_the_experts_is_refused(labelled, settings, mesh, message):
    with pytest.raises(ml.InputError, match=message):
        task_job(tiny_config(labelled, "lm", {"execution.mesh": mesh}, set=settings))
