"""`meshloom launch --restarts`."""

import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from clusters.requeued import SETTINGS, run_unbroken
from helpers import finish, losses, read_rows, saved_steps, small_flags, spawn, wait_until

import meshloom as ml
from meshloom.cli.commands import launch
from meshloom.cli.restarts import same_run


@pytest.fixture
def launched(tmp_path, monkeypatch, capfd):
    """Launches a shell script in meshloom's place. Gives the status, and each start's command."""

    def run(script, *command, restarts=2):
        program = tmp_path / "python"
        program.write_text(f'#!/bin/sh\nshift 2\necho "$@" >>starts\n{script}\n')
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))
        status = launch.Launch(command or ("doctor",), processes=1, restarts=restarts)()
        return status, Path("starts").read_text().splitlines()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "_die_with_parent", None)  # JAX, which this process has, warns of a fork.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("script", "status", "starts"),
    [
        ("exit 0", 0, 1),
        ("exit 1", 1, 3),
        ("kill -KILL $$", 1, 3),
        ("[ $(wc -l <starts) = 2 ]", 0, 2),
        ("exit 2", 2, 1),
        ("exit 75", 75, 1),
        ("exit 130", 130, 1),
        ("kill -TERM $$", 1, 1),
        ("trap 'exit 1' TERM; kill -TERM $PPID; while :; do sleep 0.01; done", 1, 1),
    ],
)
def test_only_failures_are_restarted_and_only_so_often(launched, script, status, starts):
    assert launched(script) == (status, ["doctor"] * starts)


def test_every_start_of_train_has_the_same_directory(launched):
    _, starts = launched("exit 1", "train", "toy")
    (command,) = set(starts)
    assert command.startswith("train toy --out runs/toy-")
    assert list(Path("runs").iterdir()) == []


@pytest.mark.parametrize("flags", [["--out", "mine"], ["--set", "out=mine"]])
def test_a_directory_that_was_named_is_kept(flags):
    with same_run(["train", "toy", *flags]) as next_command:
        assert next_command() == ["train", "toy", *flags]


@pytest.mark.system
def test_a_resume_goes_back_only_until_it_has_done_so(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    with same_run(["resume", f"{out}@5", "--json"]) as next_command:
        shutil.rmtree(out / "checkpoints/7")  # As if it had died while it deleted the later ones.
        assert next_command() == ["resume", f"{out}@5", "--json"]
        shutil.rmtree(out / "checkpoints/6")
        assert next_command() == ["resume", str(out), "--json"]


@pytest.mark.exhaustive
def test_checkpoints_that_were_saved_anew_are_not_gone_back_from(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    with same_run(["resume", f"{out}@5"]) as next_command:
        ml.resume(f"{out}@5", stop_after=6)
        assert (saved_steps(out)[-1], next_command()) == (6, ["resume", str(out)])


@pytest.mark.exhaustive
def test_after_a_kill_the_processes_finish_the_same_run(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = small_flags(corpus, SETTINGS | {"execution.mesh": "data=2", "checkpoint.every": 10})
    launcher = spawn("launch", "-n", 2, "--restarts", 1, "--", "train", *flags)
    wait_until(lambda: any(map(saved_steps, tmp_path.glob("runs/*"))), launcher)
    psutil.Process(launcher.pid).children()[-1].kill()
    status, output = finish(launcher)
    assert (status, "restart 1 of 1" in output) == (0, True), output
    (out,) = tmp_path.glob("runs/*")
    (resumed,) = (event for event in read_rows(out / "events.jsonl") if event["event"] == "resume")
    assert resumed["step"] >= 10
    np.testing.assert_allclose(losses(out), losses(run_unbroken(corpus, tmp_path / "unbroken")), rtol=1e-4)
