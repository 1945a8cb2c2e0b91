"""Promise 14: a run or a score that is not finite is a failure, and a run says what became of it."""

import itertools
import json
import shutil
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import THREE_EPOCHS, exported, losses, read_rows, saved_steps, small_config, status_of

import meshloom as ml
from meshloom.storage.files import expand


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@dataclass(frozen=True)
class Line:
    """Its squared error overflows once the weight is beyond 1e19."""

    bad_step: int = 0

    def init(self, key):
        return {"w": ml.Param(jnp.zeros(2), ("embed",))}

    def batch(self, step, *, size, seed):
        return np.full((size, 2), np.nan if step + 1 == self.bad_step else 1, np.float32)

    def loss(self, model, batch, ctx):
        return ml.Loss(jnp.square(batch @ model["w"].value - 1).sum(), jnp.float32(len(batch)))


@dataclass(frozen=True)
class LineWithBadHeldOut(Line):
    def eval_data(self):
        return np.full((3, 2), np.nan, np.float32)


def line_config(problem, out, changed=None, **settings):
    chosen = {"execution.mesh": "data=1", "optimizer.warmup": 0, "optimizer.schedule": "constant"}
    return ml.recipe(problem, out=out, set=chosen | (changed or {}), **settings)


@pytest.mark.system
def test_a_classifier_that_diverges_fails_and_so_do_predict_and_eval(cli, tmp_path):
    flags = ["--size", "tiny", "--steps", "12", "--lr", "1e6", "--devices", "1"]
    status, _, err = cli("train", "classify", *flags, "--out", tmp_path)
    assert (status, "The run has diverged" in err) == (1, True)
    assert status_of(tmp_path)["status"] == "failed"
    assert not (tmp_path / "export").exists()
    for command in (["predict", tmp_path, "a film"], ["eval", tmp_path]):
        status, out, err = cli(*command, "--devices", 1)
        assert (status, out, "The run has diverged" in err) == (2, "", True)


@pytest.mark.parametrize("steps", [1, 3], ids=["in its last update", "before its end"])
def test_weights_that_have_diverged_are_not_saved_without_any_evaluation(tmp_path, steps):
    with pytest.raises(ml.RunError, match="since the update of step 1, the loss is not finite"):
        ml.run(line_config(Line(), tmp_path, steps=steps, lr=1e25))
    assert (status_of(tmp_path)["status"], saved_steps(tmp_path)) == ("failed", [])
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("keep", "saved", "outcome"),
    [(1, [1], "not saved or exported"), (2, [1, 2], "step 2 already has these weights.*resume .*@1")],
)
def test_a_sound_checkpoint_outlives_a_divergence(tmp_path, keep, saved, outcome):
    settings = {"checkpoint.every": 1, "checkpoint.keep": keep}
    ml.run(line_config(Line(), tmp_path, settings, steps=4), stop_after=1)
    with pytest.raises(ml.RunError, match=outcome):
        ml.resume(tmp_path, problem=Line(), set={"optimizer.lr": 1e25})
    assert saved_steps(tmp_path) == saved


def test_a_changed_model_is_not_taken_for_damage(tmp_path, monkeypatch):
    ml.run(line_config(Line(), tmp_path, steps=2), stop_after=1)
    init = Line.init
    monkeypatch.setattr(
        Line, "init", lambda self, key: init(self, key) | {"bias": ml.Param(jnp.zeros(3), ("mlp",))}
    )
    with pytest.raises(ml.InputError, match=r"model.bias is missing, and not \(3,\)"):
        ml.run(line_config(Line(), tmp_path, steps=2))


def test_a_bad_last_batch_is_no_divergence_and_the_trial_changes_nothing(tmp_path, caplog):
    result = ml.run(line_config(Line(bad_step=3), tmp_path / "three", steps=3))
    paused = ml.run(line_config(Line(), tmp_path / "two", steps=3), stop_after=2)
    assert (result.status, int(result.state.step), int(result.state.health.skipped)) == ("finished", 3, 1)
    np.testing.assert_array_equal(result.state.model["w"].value, paused.state.model["w"].value)
    assert "1 of the 3 steps made no update." in caplog.messages


def test_a_held_out_loss_that_is_not_finite_fails_a_sound_run_after_a_save(tmp_path):
    for _ in range(2):  # The same command does not then take it for finished.
        with pytest.raises(ml.RunError, match=r"The evaluation at step 1 failed.*loss is not finite"):
            ml.run(line_config(LineWithBadHeldOut(), tmp_path, steps=1))
        assert (status_of(tmp_path)["status"], saved_steps(tmp_path)) == ("failed", [1])


@pytest.mark.system
def test_a_model_that_gives_nan_makes_up_no_text_and_no_score(corpus, cli, tmp_path):
    run = ml.run(ml.recipes.lm(size="tiny", steps=1, length=16, devices=1, out=tmp_path / "run"))
    model = run.out / "export"
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["transformer.ln_f.bias"][0] = np.nan
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    for command in (["generate", model, "Once"], ["eval", model, "--data", corpus.text]):
        status, out, err = cli(*command, "--devices", 1)
        assert (status, out, "is not finite" in err) == (1, "", True), err


def test_a_model_that_gives_nan_makes_up_no_predictions(copy, cli, tmp_path):
    file = copy / "export/model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["bert.embeddings.LayerNorm.bias"][0] = np.nan
    safetensors.numpy.save_file(tensors, file)
    out = tmp_path / "predictions.jsonl"
    status, _, err = cli("predict", copy / "export", "w1 [MASK]", "--devices", 1, "--out", out)
    assert (status, "output is not finite" in err, out.exists()) == (1, True, False)


@pytest.mark.system
@pytest.mark.parametrize(("listener", "step"), [("on_step", 2), ("on_eval", 7)])
def test_an_error_in_a_listener_is_raised_after_a_save(unbroken, copy, listener, step):
    seen = []

    def fail(row):
        seen.append(row["step"])
        if row["step"] == step:
            raise OSError("the dashboard is down")

    with pytest.raises(OSError, match="the dashboard is down"):
        ml.resume(f"{copy}@{step - 1}", set={"checkpoint.every": None}, **{listener: fail})
    status = status_of(copy)
    assert seen == [step]
    assert (status["status"], status["error"]) == ("failed", "OSError: the dashboard is down")
    assert step <= saved_steps(copy)[-1] == status["step"] == len(losses(copy))
    assert ml.resume(copy).status == "finished"
    assert exported(copy) == exported(unbroken)


@pytest.mark.system
@pytest.mark.parametrize("failing", [2, 3], ids=["midway", "at the end"])
def test_an_error_in_a_metric_is_raised_after_a_save_and_the_resume_scores_again(tmp_path, failing):
    calls = itertools.count(1)

    def improving(predicted, answers):
        call = next(calls)
        return call / (call != failing)

    settings = {"eval.every": 2, "eval.at_start": False, "eval.patience": 1, "checkpoint.best": "mine"}
    config = ml.recipes.classify(size="tiny", steps=6, lr=1e-3, devices=1, out=tmp_path, set=settings)
    with pytest.raises(ZeroDivisionError):
        ml.run(config, metrics={"mine": improving})
    assert saved_steps(tmp_path)[-1] == 2 * failing
    for _ in range(2):
        assert ml.run(config, metrics={"mine": improving}).status == "finished"
        assert [row["step"] for row in read_rows(tmp_path / "eval.jsonl")] == [2, 4, 6]
        assert status_of(tmp_path)["exported_step"] == 6


def test_a_run_says_that_its_last_step_is_not_the_exported_one(copy, cli, tmp_path):
    status = status_of(copy) | {"exported_step": 4}
    (copy / "status.json").write_text(json.dumps(status))
    _, _, err = cli("export", copy, "--out", tmp_path / "last")
    assert f"Using step 7, the last checkpoint of {copy}. Its export is of step 4." in err
    assert f"For that, name {copy}/export." in err
    assert "Using step" not in cli("export", f"{copy}@7", "--out", tmp_path / "named")[2]
    best = min(read_rows(copy / "eval.jsonl"), key=lambda row: row["loss"])["step"]
    assert f"{copy}@best is step {best}." in cli("export", f"{copy}@best", "--out", tmp_path / "best")[2]


def test_a_run_without_its_checkpoints_is_used_through_its_export_and_never_started_over(
    corpus, unbroken, copy, cli
):
    ml.resume(f"{copy}@6", set={"checkpoint.keep_when_finished": False})
    assert (list((copy / "checkpoints").iterdir()), exported(copy)) == ([], exported(unbroken))
    status, out, err = cli("eval", copy, "--devices", 1, "--json")
    assert (status, f"Using {copy}/export, which is of step 7." in err) == (0, True)
    last = read_rows(unbroken / "eval.jsonl")[-1]
    assert json.loads(out)["loss"] == pytest.approx(last["loss"], rel=1e-5)
    assert cli("eval", f"{copy}@4")[0] == 2
    with pytest.raises(ml.InputError, match="is finished, and has no checkpoint"):
        ml.run(small_config(corpus, THREE_EPOCHS | {"out": copy}))
    np.testing.assert_array_equal(losses(copy), losses(unbroken))


@pytest.mark.system
def test_a_run_inside_its_data_is_not_read_as_data(corpus, unbroken, tmp_path, caplog):
    text = shutil.copy(corpus.text, tmp_path / "text.txt")
    config = small_config(corpus, THREE_EPOCHS | {"data.paths": str(tmp_path), "out": tmp_path / "runs/a"})
    ml.run(config, stop_after=2)
    assert exported(ml.resume(tmp_path / "runs/a").out) == exported(unbroken)
    assert f"{tmp_path}/runs/a is a run, so its files are not read as data." in caplog.messages
    for name in ("runs/report.html", "mlflow.db", "wandb/offline-run-1/run-1.wandb"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("not data")
    assert expand([str(tmp_path)]) == [text]
    assert expand([f"{tmp_path}/**/*.*"]) == expand([f"{tmp_path}/*"]) == [text]
    assert expand([f"{tmp_path}/runs/a/metrics*"]) == [tmp_path / "runs/a/metrics.jsonl"]
