"""Promises 3 and 10, for what only several processes show: ranks, shares, caches and stalls in the set-up."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import THREE_EPOCHS, finish, free_port, losses, small_flags, status_of

pytestmark = pytest.mark.system

START = """
import json, sys, time
import jax
from meshloom.cli.main import main
from meshloom.mesh import processes
jax.config.update("jax_num_cpu_devices", 1)
processes.join()
"""
# As on a TPU pod, where the topology numbers the processes.
IN_REVERSE = """
from jax._src.distributed import global_state
rank = global_state.process_id
global_state.process_id = 1 - rank
jax.devices()
global_state.process_id = rank
assert jax.process_index() == 1 - processes.rank()
"""
NOTING_READS = """
from meshloom.rundir.checkpoints import CheckedFiles
read = []
checked_read = CheckedFiles.read
CheckedFiles.read = lambda files, name: read.append(name) or checked_read(files, name)
assert main([*sys.argv[1:], "--stop-after", "3"]) == 0
assert main(sys.argv[1:]) == 0
print("read", json.dumps(read), flush=True)
assert not jax.config.values["jax_enable_compilation_cache"]
"""


def run_pair(program, *arguments, caches=None):
    job = os.environ | {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}", "JAX_NUM_PROCESSES": "2"}
    both = [
        subprocess.Popen(
            [sys.executable, "-c", START + program, *map(str, arguments)],
            env=job
            | {"JAX_PROCESS_ID": str(n)}
            | ({"MESHLOOM_CACHE": str(caches / str(n))} if caches else {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for n in (0, 1)
    ]
    try:
        return [finish(process) for process in both]
    finally:
        both[1].kill()


@pytest.mark.exhaustive
def test_processes_with_their_own_numbers_and_caches_resume_from_their_own_shards(corpus, unbroken, tmp_path):
    out = tmp_path / "run"
    flags = small_flags(corpus, THREE_EPOCHS | {"execution.mesh": "fsdp=2", "out": out})
    results = run_pair(IN_REVERSE + NOTING_READS, "train", *flags, caches=tmp_path)
    for rank, (status, output) in enumerate(results):
        assert status == 0, output
        read = json.loads(output.partition("\nread ")[2].partition("\n")[0])
        chunks = [name for name in read if name.startswith("model.encoder.words/0")]
        assert chunks == [f"model.encoder.words/0.{1 - rank}"]
    np.testing.assert_allclose(losses(out), losses(unbroken), rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "activity"),
    [
        ("open_job", "preparing the data"),
        pytest.param("compile_steps", "loading or compiling", marks=pytest.mark.exhaustive),
    ],
)
def test_a_peer_may_work_for_longer_than_the_deadline_but_not_stall(tmp_path, function, activity):
    program = f"""
from meshloom.runs import start
def work_and_stall(*arguments, **options):
    end = time.monotonic() + 4
    while time.monotonic() < end:
        pass
    print("worked", flush=True)
    time.sleep(600)
if processes.rank() == 1:
    start.{function} = work_and_stall
sys.exit(main(sys.argv[1:]))
"""
    flags = ["--set", "execution.deadline=2s", "--mesh", "data=2", "--out", tmp_path]
    [(first, waiting), (second, stalled)] = run_pair(program, "train", "toy", *flags)
    assert (first != 0, second != 0, "worked" in stalled) == (True, True, True), stalled
    assert f"No progress for 2 s while {activity}" in waiting + stalled


@pytest.mark.exhaustive
def test_an_error_in_the_first_processs_listener_stops_both_after_a_save(tmp_path):
    program = """
import meshloom as ml
ml.run(ml.recipes.toy(mesh="data=2", steps=1000, out=sys.argv[1]), on_step=lambda row: 1 / 0)
"""
    [(first, raised), (second, told)] = run_pair(program, tmp_path)
    assert (first, second) == (1, 1)
    assert "ZeroDivisionError" in raised
    assert "Process 0 failed: ZeroDivisionError" in told
    assert (tmp_path / f"checkpoints/{status_of(tmp_path)['step']}/checkpoint.json").exists()
