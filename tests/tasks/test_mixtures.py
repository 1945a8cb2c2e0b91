"""A mixture from a config file, with the user's functions and a target to stop at."""

import json
import shutil

import numpy as np
import pytest
from helpers import column, exported, losses, read_rows, share_on_fullest_device, status_of
from labelled import RECORDS, tiny_config
from mlperf_logging.compliance_checker.mlp_parser import parse_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshloom as ml
from meshloom import settings as all_settings
from meshloom.inference.loaded_model import LoadedModel
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.user_code import code_in, load_function

CODE = """
import pathlib, threading
pathlib.Path(__file__).with_name("imported").touch()
def loud(text): return text.upper()
def elsewhere(written, targets):
    return {"aside": threading.current_thread() is not threading.main_thread(), "loud": targets[0].isupper()}
"""
CONFIG = """
[task.mixture.nli]
data = "{data}/pairs.csv"
eval_data = "{data}/pairs.csv"
template = "{{premise}} . {{hypothesis}}"
target_template = "{{label}}"
metrics = ["accuracy"]
rate = 0.5

[task.mixture.copy]
data = "{data}/prompts.jsonl"
eval_data = "{data}/prompts.jsonl"
postprocess = "{code}:loud"
metrics = ["bleu", "{code}:elsewhere"]
rate = 0.3

[task.mixture.text]
data = "{data}/text.txt"
objective = "spans"
"""
SMALL = {
    "model.layers": 1,
    "optimizer.name": "adafactor",
    "optimizer.lr": 0.03,
    "model.embed": 128,
    "model.mlp": 128,
}


@pytest.fixture(scope="module")
def folder(labelled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "mine.py").write_text(CODE)
    (folder / "mix.toml").write_text(CONFIG.format(data=labelled, code=folder / "mine.py"))
    return folder


def config(labelled, folder, settings):
    chosen = (
        SMALL | {"train.batch_tokens": 300, "eval.every": 4, "eval.batch": 41, "decode.beams": 1} | settings
    )
    return tiny_config(labelled, "seq2seq", chosen, data=None, config=folder / "mix.toml")


@pytest.fixture(scope="module")
def run(labelled, folder):
    settings = {"train.steps": 12, "checkpoint.every": 8, "out": folder / "run"}
    return ml.run(config(labelled, folder, settings)).out


@pytest.mark.system
def test_tasks_are_drawn_at_their_rates_and_scored_apart(run):
    rows = read_rows(run / "metrics.jsonl")
    scores = read_rows(run / "eval.jsonl")
    assert 250 < column(rows, "tokens").min() <= column(rows, "tokens").max() <= 300
    for name, rate in {"nli": 0.5, "copy": 0.3, "text": 0.2}.items():
        assert abs(column(rows, f"examples/{name}").sum() - rate * column(rows, "examples").sum()) <= 1.5
    assert [(row["step"], row["dataset"]) for row in scores] == [
        (s, n) for s in (4, 8, 12) for n in ("nli", "copy")
    ]
    assert "bleu" not in scores[0]
    assert (scores[1]["examples"], scores[1]["aside"], scores[1]["loud"]) == (RECORDS, 1, 1)
    samples = EventAccumulator(str(run / "tensorboard")).Reload().Tensors("copy/samples")
    assert [(each.step, each.tensor_proto.string_val[0].count(b"prediction:")) for each in samples] == [
        (4, 5),
        (8, 5),
        (12, 5),
    ]


@pytest.mark.system
def test_stored_code_runs_only_when_it_is_named_again(run, folder, labelled, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "copy")
    (folder / "imported").unlink()
    load_function.cache_clear()
    for action in (lambda: ml.resume(copy), lambda: ml.recipes.seq2seq(config=copy / "config.json")):
        with pytest.raises(ml.InputError, match=r"add --set task.mixture.copy.postprocess=\S+:loud --set"):
            action()
    scores = ml.evaluate(copy, batch=41, mesh="data=1")
    assert scores["nli/loss"] == pytest.approx(read_rows(run / "eval.jsonl")[-2]["loss"])
    task_job(tiny_config(labelled, "seq2seq", init=copy / "export"))
    assert "names Python code, which is left out" in caplog.text
    assert not (folder / "imported").exists()
    assert str(labelled) not in (copy / "export/config.json").read_text()

    code = {"task.mixture.copy.postprocess": f"{folder}/mine.py:loud", "task.mixture.copy.metrics": "bleu"}
    ml.resume(f"{copy}@8", set=code)
    assert (folder / "imported").exists()
    assert losses(copy).tolist() == losses(run).tolist()
    assert exported(copy) == exported(run)


def test_no_spelling_of_a_function_in_a_model_s_config_is_imported(run, folder, labelled, tmp_path):
    export = shutil.copytree(run / "export", tmp_path / "export")
    described = json.loads((export / "config.json").read_text())
    escaped = f'["{folder}/mine.py\\u003aelsewhere"]'
    for value in (escaped, [escaped], f"bleu,{folder}/mine.py:elsewhere"):
        described["meshloom"] = {"task.metrics": value, "task.postprocess": f"{folder}/mine.py:loud"}
        (export / "config.json").write_text(json.dumps(described))
        assert not code_in(all_settings.keys(LoadedModel(export, {}).config))


@pytest.mark.exhaustive
def test_a_run_stops_at_its_target_and_logs_that_for_mlperf(run, labelled, folder, tmp_path):
    first, second, _ = (row["loss"] for row in read_rows(run / "eval.jsonl") if row["dataset"] == "nli")
    settings = {
        "eval.stop_at": f"nli/loss={(first + second) / 2}",
        "execution.mlperf": True,
        "train.steps": 12,
    }
    assert ml.run(config(labelled, folder, settings | {"out": tmp_path})).status == "finished"
    assert status_of(tmp_path)["exported_step"] == len(losses(tmp_path)) == 8
    assert (
        ml.run(config(labelled, folder, settings | {"out": tmp_path, "execution.mlperf": False})).metrics[
            "step"
        ]
        == 8
    )

    lines, errors = parse_file(str(tmp_path / "mlperf.log"), "5.0.0")
    keys = [line.key for line in lines]
    assert not errors
    assert keys[keys.index("init_stop") :] == [
        "init_stop",
        "run_start",
        *["eval_start", "eval_accuracy", "eval_stop"] * 2,
        "run_stop",
    ]
    assert (lines[-3].value["value"], lines[-1].value["metadata"]["status"]) == (second, "success")
    assert json.dumps("reached target") in (tmp_path / "events.jsonl").read_text()


@pytest.mark.exhaustive
def test_a_mixture_with_adafactor_is_the_same_run_on_another_mesh(run, labelled, folder, tmp_path):
    split = {
        "execution.mesh": "fsdp=2,tensor=2",
        "execution.microbatches": 2,
        "train.steps": 12,
        "eval.every": None,
    }
    state = ml.run(config(labelled, folder, split | {"out": tmp_path}), stop_after=5).state
    factored = state.optimizer_state[0].moments["decoder.stack.blocks.mlp.up.weight"]
    assert [moment.dims for moment in factored] == [("layer", "mlp"), ("layer", "embed")]
    assert share_on_fullest_device(factored) == 0.5
    ml.run(config(labelled, folder, {"train.steps": 12, "out": tmp_path}))
    np.testing.assert_allclose(losses(tmp_path), losses(run), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.mixture.nli.rat": 1}, "Did you mean 'task.mixture.nli.rate'"),
        (
            {"task.mixture.nli.metrics": "blue"},
            "task.mixture.nli: Unknown metric 'blue'. Did you mean 'bleu'",
        ),
        ({"task.mixture.nli.rate": 0.7}, "add up to 1 or more"),
        ({"task.mixture.new.prefix": "x"}, "The task new has no files"),
        ({"task.prefix": "x"}, "would do nothing in a mixture"),
        ({"task.mixture.nli.metrics": "absent.py:f"}, "cannot be imported"),
        ({"eval.stop_at": "blue=3", "task.mixture.copy.metrics": "bleu"}, "Did you mean 'bleu'"),
        ({"train.batch_tokens": 9}, "but an example has"),
    ],
)
def test_mistakes_are_named_before_training(labelled, folder, settings, message):
    with pytest.raises(ml.InputError, match=message):
        task_job(config(labelled, folder, settings))


def test_another_architecture_keeps_the_recipe_s_dropout_and_has_its_own_sizes():
    model = ml.recipes.translate(size="v1.1-base", set={"model.architecture": "t5"}).model
    assert (model.gated, model.embed, model.dropout, model.attention_dropout) == (True, 768, 0.1, 0)


def test_float16_with_t5_warns(labelled, caplog):
    task_job(tiny_config(labelled, "seq2seq", {"train.dtype": "float16"}))
    assert "overflow float16" in caplog.text


def test_the_shared_t5x_checkpoint_imports_whole(shared, tmp_path, caplog):
    ml.export(shared / "checkpoints/t5x_t5_tiny", tmp_path)
    described = json.loads((tmp_path / "config.json").read_text())
    assert [described[key] for key in ("num_heads", "d_kv", "feed_forward_proj")] == [4, 3, "gated-gelu"]
    assert not caplog.text
    with pytest.raises(ml.InputError, match="not a checkpoint of T5"):
        ml.export(shared / "checkpoints/t5x_tiny", tmp_path / "other")
