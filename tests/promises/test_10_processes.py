"""Promise 10, and promises 1, 2 and 4 across processes: a run goes on, or it fails in time."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    THREE_EPOCHS,
    column,
    finish,
    free_port,
    losses,
    read_rows,
    saved_steps,
    small_flags,
    small_job,
    spawn,
    status_of,
    wait_until,
)

import meshloom as ml

DEADLINE = 15


@pytest.mark.system
def test_a_run_compiles_no_more_than_its_shapes(corpus):
    job = small_job(corpus, {"train.steps": 300, "model.layers": 1})
    trainer = job.trainer()
    assert len({job.batches.plan(step)[1].rows for step in range(300)}) > 4
    assert len(list(trainer.steps(job.initial_state(), job.batches, until=300))) == 300
    assert len(trainer.programs) == len(job.batches.shapes) <= 3


@pytest.mark.exhaustive
def test_checkpoints_pass_between_two_processes_and_one(corpus, unbroken, tmp_path):
    out = tmp_path / "run"
    settings = {"execution.mesh": "fsdp=2,tensor=2", "eval.data": corpus.text, "eval.every": 2}
    flags = small_flags(corpus, THREE_EPOCHS | settings)
    status, output = finish(spawn("launch", "-n", 2, "--", "train", *flags, "--out", out, "--stop-after", 2))
    assert (status, output.count("Paused after step 2")) == (0, 1), output
    for process in (0, 1):
        assert "model.encoder.words" in (out / f"checkpoints/2/files-{process}.json").read_text()

    ml.resume(out, set={"execution.mesh": "data=4"}, stop_after=4)
    # Now the tensor axis spans the processes, so both read the same examples.
    status, output = finish(spawn("launch", "-n", 2, "--", "resume", out, "--mesh", "tensor=4"))
    assert status == 0, output
    np.testing.assert_allclose(losses(out), losses(unbroken), rtol=1e-4)
    scores = read_rows(out / "eval.jsonl")
    expected = read_rows(unbroken / "eval.jsonl")
    np.testing.assert_array_equal(column(scores, "examples"), column(expected, "examples"))
    np.testing.assert_allclose(column(scores, "loss"), column(expected, "loss"), rtol=1e-4)
    assert (out / "export/model.safetensors").exists()


@pytest.mark.exhaustive
def test_more_virtual_devices_than_cores_do_not_wait_for_each_other_for_ever(tmp_path):
    flags = "--size tiny --steps 40 --batch 16 --length 64 --mesh data=8 --set model.attention_dropout=0.1"
    status, output = finish(spawn("train", "lm", *flags.split(), "--out", tmp_path, env={"XLA_FLAGS": ""}))
    assert (status, len(losses(tmp_path))) == (0, 40), output


@contextlib.contextmanager
def pair(flags, *, host="127.0.0.1", before=((), ())):
    """Two processes, started as a scheduler would, with no launcher to look after them."""
    job = {"JAX_COORDINATOR_ADDRESS": f"{host}:{free_port()}", "JAX_NUM_PROCESSES": "2"}
    both = [spawn("train", *flags, env=job | {"JAX_PROCESS_ID": str(n)}, before=before[n]) for n in (0, 1)]
    try:
        yield both
    finally:
        for process in both:
            process.kill()
            process.wait()
            process.stdout.close()


@contextlib.contextmanager
def training_pair(corpus, out):
    settings = {"execution.mesh": "data=2", "execution.deadline": f"{DEADLINE}s", "execution.packing": False}
    flags = small_flags(corpus, settings | {"train.steps": 10**6, "checkpoint.every": "1s", "out": out})
    with pair(flags) as both:
        wait_until(lambda: saved_steps(out), *both)
        yield both


@pytest.mark.system
def test_a_signal_to_one_process_makes_all_save_the_same_step_and_exit_75(corpus, tmp_path):
    with training_pair(corpus, tmp_path) as both:
        both[1].terminate()
        assert [finish(process)[0] for process in both] == [75, 75]
    assert status_of(tmp_path)["status"] == "paused"
    assert saved_steps(tmp_path)[-1] == status_of(tmp_path)["step"] == len(losses(tmp_path))


@pytest.mark.system
@pytest.mark.parametrize(
    ("number", "victim"),
    [
        pytest.param(signal.SIGKILL, 0, id="killed-0"),
        pytest.param(signal.SIGKILL, 1, id="killed-1"),
        pytest.param(signal.SIGSTOP, 0, id="frozen-0"),
        pytest.param(signal.SIGSTOP, 1, id="frozen-1", marks=pytest.mark.exhaustive),
    ],
)
def test_a_dead_or_frozen_process_ends_the_other_in_time(corpus, tmp_path, number, victim):
    with training_pair(corpus, tmp_path) as both:
        both[victim].send_signal(number)
        status, output = finish(both[1 - victim], timeout=DEADLINE + 8)
    assert (status, "died" in output) == (1, True), output
    ml.export(tmp_path, tmp_path / "rescued")
    assert (tmp_path / "rescued/model.safetensors").exists()


@pytest.mark.system
def test_a_process_that_is_busy_elsewhere_when_the_first_dies_exits_1():
    program = """
import os, time
from meshloom.cli.aborts import fail_on_abort
from meshloom.mesh import processes
fail_on_abort()
processes.join()
time.sleep(60 if processes.rank() else 1)
os._exit(0)
"""
    job = os.environ | {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}", "JAX_NUM_PROCESSES": "2"}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=job | {"JAX_PROCESS_ID": "0"}):
        done = subprocess.run(command, env=job | {"JAX_PROCESS_ID": "1"}, capture_output=True, text=True)
    assert (done.returncode, "Start the job again" in done.stderr) == (1, True), done.stderr


@pytest.fixture
def two_hosts():
    """Two network namespaces that a virtual cable joins, and nothing else."""
    names = [f"meshloom-{os.getpid()}-{n}" for n in (0, 1)]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0

    try:
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        if not all(ip(f"netns add {name}") for name in names):
            pytest.skip("needs the right to make network namespaces")
        assert ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, start=1):
            assert ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            assert ip(f"-n {name} link set wire up")
            assert ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


@pytest.mark.system
def test_two_hosts_with_their_own_caches_give_the_run_of_one(corpus, unbroken, two_hosts, tmp_path):
    out = tmp_path / "run"
    flags = small_flags(corpus, THREE_EPOCHS | {"execution.mesh": "data=2,tensor=2", "out": out})
    before = [["ip", "netns", "exec", name, "env", f"MESHLOOM_CACHE={tmp_path / name}"] for name in two_hosts]
    with pair(flags, host="10.77.0.1", before=before) as both:
        for status, output in map(finish, both):
            assert status == 0, output
    np.testing.assert_allclose(losses(out), losses(unbroken), rtol=1e-4)
