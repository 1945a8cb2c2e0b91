"""Promise 3: a kill or a failed write never loses the last complete checkpoint."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import THREE_EPOCHS, exported, finish, losses, saved_steps, small_config, spawn, status_of

import meshloom as ml
from meshloom.rundir import checkpoints
from meshloom.rundir.checkpoints import Record, to_keep
from meshloom.runs.run import Run


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.encoder.words/0.0", flip_a_bit),
        ("model.encoder.words/0.0", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("{")),
    ],
    ids=["flipped bit", "missing shard", "cut record"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, copy, cli, file, damage):
    damage(copy / "checkpoints/7" / file)
    assert cli("export", f"{copy}@7", "--out", copy / "exported")[0] == 2
    status, _, err = cli("resume", copy)
    assert status == 0
    assert f"{copy}/checkpoints/7 is damaged at {file}" in err
    assert "Resuming from step 6." in err
    assert exported(copy) == exported(unbroken)


def test_with_every_checkpoint_damaged_nothing_is_deleted_or_started_over(copy):
    for step in range(1, 8):
        flip_a_bit(copy / f"checkpoints/{step}/_METADATA")
    with pytest.raises(ml.InputError, match="No earlier one is intact"):
        ml.resume(copy)
    assert saved_steps(copy) == list(range(1, 8))
    assert len(losses(copy)) == 7


def test_what_a_kill_leaves_half_written_is_ignored_and_cleared(unbroken, copy):
    (copy / "checkpoints/7/checkpoint.json").unlink()
    (copy / "checkpoints/.staged-1").mkdir()
    for log in (copy / "metrics.jsonl", copy / "events.jsonl", *(copy / "tensorboard").iterdir()):
        os.truncate(log, log.stat().st_size - 9)
    ml.resume(copy)
    np.testing.assert_array_equal(losses(copy), losses(unbroken))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == list("1234567")


@pytest.mark.parametrize("failing", [4, 7], ids=["in the background", "at the end"])
@pytest.mark.system
def test_a_failed_save_fails_the_run_and_spares_the_last_checkpoint(
    unbroken, copy, cli, monkeypatch, failing
):
    def write_atomically(path, content, write=checkpoints.write_atomically):
        if path.parent.name == str(failing):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_atomically", write_atomically)
        status, _, err = cli(
            "resume", f"{copy}@2", "--set", "checkpoint.keep=1", "--set", "checkpoint.best=none"
        )
    assert status == 1
    assert f"Saving step {failing} to {copy}/checkpoints failed" in err
    assert (status_of(copy)["status"], saved_steps(copy)) == ("failed", [failing - 1])
    ml.resume(copy)
    assert exported(copy) == exported(unbroken)


def test_the_last_the_periodic_and_the_best_are_kept():
    def record(step):
        scores = {"step": step, "loss": abs(step - 3), "accuracy": -abs(step - 6)}
        return Record(step, time=step * 1000, processes=1, metrics={}, scores={"a": scores})

    records = [record(step) for step in range(1, 11)]
    assert to_keep(records, last=2, every=None, metric=None) == {9, 10}
    assert to_keep(records, last=1, every=3600, metric=None) == {1, 5, 9, 10}
    assert to_keep(records, last=1, every=None, metric="loss") == {3, 10}
    assert to_keep(records, last=1, every=None, metric="a/accuracy") == {6, 10}


@pytest.mark.system
def test_time_decides_saves_and_stops(corpus, unbroken, tmp_path):
    config = small_config(corpus, THREE_EPOCHS | {"checkpoint.every": "0.001s", "out": tmp_path})
    assert ml.run(config, stop_after="0.001s").status == "paused"
    [stopped] = saved_steps(tmp_path)
    ml.run(config)
    assert any(stopped < step < 7 for step in saved_steps(tmp_path))
    assert exported(tmp_path) == exported(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(unbroken, copy, number):
    def run_into_signal():
        for row in Run.resumed(f"{copy}@1", {"checkpoint.every": None, "eval.every": None}).progress():
            if row["step"] == 2:
                signal.raise_signal(number)

    handler = signal.getsignal(number)
    with pytest.raises(ml.Stopped, match="Saved step 5"):
        run_into_signal()
    assert signal.getsignal(number) is handler
    assert (status_of(copy)["status"], saved_steps(copy), len(losses(copy))) == ("paused", [1, 5], 5)


@pytest.mark.system
def test_two_runs_cannot_write_to_one_directory(unbroken, copy, cli):
    first = Run.resumed(f"{copy}@5", {}).progress()
    next(first)
    status, _, err = cli("resume", f"{copy}@1")
    assert (status, "Another run is writing" in err) == (2, True)
    assert status_of(copy)["status"] == "running"
    list(first)
    assert exported(copy) == exported(unbroken)
    assert saved_steps(copy) == list(range(1, 8))


@pytest.mark.system
def test_a_full_disk_fails_the_run_and_the_last_checkpoint_loads(unbroken, copy):
    # A limit on file size that lets logs through, and not the word embeddings' 16,768 bytes.
    status, output = finish(spawn("resume", f"{copy}@2", before=["prlimit", "--fsize=16000"]))
    assert (status, "Saving step 3" in output, "Traceback" in output) == (1, True, False), output
    assert saved_steps(copy) == [1, 2]
    ml.resume(copy)
    assert exported(copy) == exported(unbroken)


@pytest.mark.exhaustive
def test_a_short_soak():
    subprocess.run([sys.executable, Path(__file__).parents[1] / "soak.py", "--kills", "4"], check=True)
