"""examples/slurm.sbatch, under a real Slurm."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from clusters.requeued import run_requeued, run_unbroken
from clusters.slurm import running_slurm
from helpers import losses, read_rows, small_flags, status_of


@pytest.fixture
def slurm():
    # Its sockets' paths must be shorter than pytest's folders allow.
    with tempfile.TemporaryDirectory() as folder, running_slurm(Path(folder)) as running:
        yield running


def stand_in(folder, script):
    """The environment in which `meshloom` is this script."""
    program = folder / "meshloom"
    program.write_text(f"#!/bin/sh\necho started\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["node2", "node1"], ids=["a worker", "the batch host"])
def test_a_job_outlives_its_time_limit_and_a_node_as_the_same_run(slurm, corpus, tmp_path, victim):
    out = tmp_path / "requeued"
    outcome = run_requeued(slurm, corpus, out, victim=victim)
    assert outcome.end == ("COMPLETED", 0, 2), outcome.output
    assert outcome.output.count("Chose the mesh") == 3
    events = read_rows(out / "events.jsonl")
    starts = [event for event in events if event["event"] in ("start", "resume")]
    assert [start["processes"] for start in starts] == [2, 2, 1]
    (paused,) = (event for event in events if event["event"] == "paused")
    assert 0 < paused["step"] == starts[1]["step"] < starts[2]["step"] < status_of(out)["step"]
    np.testing.assert_allclose(losses(out), losses(run_unbroken(corpus, tmp_path / "unbroken")), rtol=1e-4)


@pytest.mark.system
def test_bad_input_is_not_requeued_and_a_lasting_fault_not_for_ever(slurm, tmp_path):
    assert slurm.submit(env=stand_in(tmp_path, "exit 2")).finish() == ("FAILED", 2, 0)
    job = slurm.submit(env=stand_in(tmp_path, "exit 1") | {"MAX_FAILURES": "2"})
    assert job.finish() == ("FAILED", 1, 1)
    assert "failed 2 times in a row" in job.output


@pytest.mark.exhaustive
def test_real_bad_input_and_a_real_divergence_end_the_job(slurm, corpus):
    assert slurm.submit("lm", "--data", "missing.txt").finish() == ("FAILED", 2, 0)
    flags = small_flags(corpus, {"optimizer.lr": 1e30, "execution.mesh": "data=2"})
    job = slurm.submit(*flags, env={"MAX_FAILURES": "2"})
    assert job.finish() == ("FAILED", 1, 1), job.output
    assert "not finite" in job.output


@pytest.mark.exhaustive
def test_time_limits_are_no_failures_and_clear_their_count(slurm, tmp_path):
    script = "set -- 1 75 1 0; shift ${SLURM_RESTART_COUNT:-0}; exit $1"
    job = slurm.submit(env=stand_in(tmp_path, script) | {"MAX_FAILURES": "2"})
    assert job.finish() == ("COMPLETED", 0, 3)


@pytest.mark.exhaustive
def test_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    job = slurm.submit(env=stand_in(tmp_path, "trap 'exit 75' TERM; echo ready; sleep 600 & wait"))
    job.wait_until(lambda: job.output.count("ready") == 2)
    slurm.run("scancel", job.number)
    state, _, restarts = job.finish()
    assert (state, restarts) == ("CANCELLED", 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ("--nodes=1 --ntasks=2 --gpus-per-node=4", ["0", "1"]),
        ("--nodes=1 --ntasks=2 --gpus-per-task=2", ["None", "None"]),
        ("--nodes=1 --ntasks=2 --gpus-per-node=2 --gpu-bind=single:1", ["None", "None"]),
        ("--nodes=2 --ntasks=2 --gpus-per-node=4", ["None", "None"]),
    ],
)
def test_a_task_picks_a_gpu_only_where_slurm_shows_it_those_of_others(slurm, options, taken):
    program = "from meshloom.mesh.cluster import detect_cluster; print(detect_cluster().gpu)"
    assert sorted(slurm.run("srun", *options.split(), sys.executable, "-c", program).split()) == taken
