"""Promise 2: a resumed run is the unbroken run."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import (
    THREE_EPOCHS,
    VOCAB,
    column,
    exported,
    losses,
    read_rows,
    share_on_fullest_device,
    small_config,
    small_flags,
    status_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshloom as ml


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.mark.parametrize("step", [1, 2, pytest.param(3, marks=pytest.mark.optimised), 4, 5, 6])
def test_resuming_from_any_step_is_bit_identical_and_logs_each_step_once(unbroken, copy, step):
    shutil.rmtree(copy / "export")
    assert ml.resume(f"{copy}@{step}").status == "finished"
    assert len(losses(copy)) == 7
    np.testing.assert_array_equal(losses(copy), losses(unbroken))
    assert exported(copy) == exported(unbroken)
    assert read_rows(copy / "eval.jsonl") == read_rows(unbroken / "eval.jsonl")
    board = EventAccumulator(str(copy / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 8))
    assert [event.step for event in board.Scalars("eval/loss")] == [2, 4, 6, 7]


@pytest.mark.system
def test_a_run_that_moves_between_meshes_stays_the_same_run(corpus, unbroken, cli, tmp_path):
    out = tmp_path / "run"
    flags = small_flags(corpus, THREE_EPOCHS | {"execution.mesh": "data=4"})
    status, printed, _ = cli("train", *flags, "--out", out, "--stop-after", 3)
    assert (status, printed) == (0, f"Paused after step 3. Go on with: meshloom resume {out}\n")
    assert (status_of(out)["status"], status_of(out)["step"], status_of(out)["exported_step"]) == (
        "paused",
        3,
        None,
    )

    state = ml.resume(out, set={"execution.mesh": "fsdp=2,tensor=2"}, stop_after=5).state
    assert state.model.encoder.words.padding == 1
    assert share_on_fullest_device((state.model, state.optimizer_state)) < 0.35
    assert cli("resume", out, "--devices", 1)[0] == 0

    np.testing.assert_allclose(losses(out), losses(unbroken), rtol=1e-4)
    assert (status_of(out)["status"], status_of(out)["exported_step"]) == ("finished", 7)
    moves = [(e["step"], e["new"]) for e in read_rows(out / "events.jsonl") if e["event"] == "mesh"]
    assert moves == [(3, "fsdp=2,tensor=2"), (5, "data=1")]

    # Stock Orbax reads what the padded, sharded layout wrote, and finds what one device wrote.
    sharded, plain = (read_with_orbax(run / "checkpoints/5") for run in (out, unbroken))
    assert sharded["model.encoder.words"].shape == (131, 32)
    assert {name: x.shape for name, x in sharded.items()} == {name: x.shape for name, x in plain.items()}
    np.testing.assert_allclose(sharded["model.encoder.words"], plain["model.encoder.words"], atol=1e-4)


def read_with_orbax(folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        names = checkpointer.metadata(folder).item_metadata.tree
        return checkpointer.restore(
            folder, restore_args={name: ocp.RestoreArgs(np.ndarray) for name in names}
        )


@pytest.mark.exhaustive
def test_adafactor_resumes_across_a_change_of_padding(corpus, tmp_path):
    wide = {"optimizer.name": "adafactor", "model.embed": 128, "model.layers": 1, "train.steps": 4}
    config = small_config(
        corpus, wide | {"checkpoint.every": 2, "execution.mesh": "tensor=2", "out": tmp_path}
    )
    expected = losses(ml.run(config).out)
    ml.resume(f"{tmp_path}@2", set={"execution.mesh": "tensor=4"})
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-4)


def test_train_goes_on_in_its_directory_wherever_the_data_now_lies(corpus, unbroken, copy, cli, tmp_path):
    for step in (5, 6, 7):
        shutil.rmtree(copy / f"checkpoints/{step}")
    moved = corpus._replace(
        text=shutil.copy(corpus.text, tmp_path / "moved.txt"), vocab=tmp_path / "lost.txt"
    )
    status, _, err = cli("train", *small_flags(moved, THREE_EPOCHS), "--out", copy)
    assert (status, "Resuming from step 4." in err, "nothing is trained" in err) == (0, True, False)
    assert exported(copy) == exported(unbroken)
    assert "Compiling the step." in err
    _, _, err = cli("resume", copy)
    assert ("nothing is trained" in err, "Compiling" in err) == (True, False)


def test_a_change_that_makes_another_run_is_refused_by_name(corpus, unbroken, copy, cli, tmp_path):
    def refusal(*arguments):
        status, _, err = cli(*arguments)
        assert status == 2
        return err

    def train(corpus, changes=None):
        return refusal("train", *small_flags(corpus, THREE_EPOCHS | (changes or {})), "--out", copy)

    advice = "optimizer.lr is 0.5 here and 0.01 there. For a new run, choose another --out."
    assert advice in train(corpus, {"optimizer.lr": 0.5})
    (tmp_path / "text").write_text(corpus.text.read_text().replace("w1 ", "w2 ", 1))
    assert "The data has changed" in train(corpus._replace(text=tmp_path / "text"))
    assert "The data has changed" in train(corpus._replace(text=tmp_path / "text"), {"optimizer.warmup": 3})
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCAB[:5], *VOCAB[:4:-1]]))
    assert "The tokenizer has changed" in train(corpus._replace(vocab=tmp_path / "vocab.txt"))
    assert "train.batch is 8 here" in refusal("resume", copy, "--set", "train.batch=8")
    assert "cannot end at 5" in refusal("resume", copy, "--steps", 5)
    assert "no checkpoint of step 9" in refusal("resume", f"{copy}@9")
    for name in ("config.json", "status.json", "metrics.jsonl", "events.jsonl"):
        assert (copy / name).read_bytes() == (unbroken / name).read_bytes()


def test_changes_on_purpose_apply_from_that_step_and_are_recorded(unbroken, copy, cli):
    changes = [
        "--set",
        "optimizer.lr=0.001",
        "--set",
        "optimizer.schedule=constant",
        "--set",
        "train.skip=9-10",
    ]
    assert cli("resume", copy, "--steps", 11, *changes)[0] == 0
    rows = read_rows(copy / "metrics.jsonl")
    assert rows[:7] == read_rows(unbroken / "metrics.jsonl")
    assert column(rows[7:], "learning_rate") == pytest.approx([0.001] * 4)
    assert column(rows[7:], "skipped").tolist() == [False, True, True, False]
    before, after = (read_with_orbax(copy / f"checkpoints/{step}") for step in (8, 10))
    np.testing.assert_array_equal(after["model.encoder.words"], before["model.encoder.words"])
    [event] = [event for event in read_rows(copy / "events.jsonl") if event["event"] == "settings"]
    assert (event["step"], event["changes"]["optimizer.lr"]) == (7, {"old": 0.01, "new": 0.001})
    assert (
        json.loads((copy / "config.json").read_text())["train"]["steps"]
        == status_of(copy)["exported_step"]
        == 11
    )


@pytest.mark.system
def test_any_checkpoint_can_be_exported_or_start_another_run(corpus, unbroken, cli, tmp_path):
    scores = {row["step"]: row["loss"] for row in read_rows(unbroken / "eval.jsonl")}
    for which in ("2", "best", str(min(scores, key=scores.get))):
        assert cli("export", f"{unbroken}@{which}", "--out", tmp_path / which / "export")[0] == 0
    assert exported(tmp_path / "2") != exported(tmp_path / "best") == exported(tmp_path / which)

    settings = {"eval.at_start": True, "optimizer.lr": 0}
    flags = {
        "data": corpus.text,
        "eval_data": corpus.text,
        "length": 32,
        "batch": 30,
        "steps": 1,
        "devices": 1,
    }
    result = ml.run(
        ml.recipes.bert_pretrain(init=f"{unbroken}@4", out=tmp_path / "new", set=settings, **flags)
    )
    assert read_rows(result.out / "eval.jsonl")[0]["loss"] == pytest.approx(scores[4], rel=1e-6)


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert status_of(tmp_path / "run")["step"] == 3
    assert ml.resume("run").status == "finished"
    np.testing.assert_allclose(
        losses(tmp_path / "run"), json.loads(Path("losses.json").read_text()), rtol=1e-4
    )
