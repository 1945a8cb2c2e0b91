import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import bert_record, column, read_rows, small_config, small_flags
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshloom as ml
from meshloom import settings
from meshloom.models.registry import FAMILIES

ROOT = Path(__file__).parents[2]


@pytest.mark.system
def test_a_run_directory_tells_the_whole_run_and_repeats_it(corpus, cli, tmp_path):
    out = tmp_path / "run"
    extra = {"eval.at_start": True, "execution.profile": "3-4", "optimizer.lr": 0.01}
    held_out = ["--eval-data", corpus.text, f"again={corpus.text}", "--eval-every", 8]
    status, printed, _ = cli("train", *small_flags(corpus, extra), *held_out, "--out", out, "--json")
    assert status == 0

    metrics = read_rows(out / "metrics.jsonl")
    scores = read_rows(out / "eval.jsonl")
    assert column(metrics, "step").tolist() == list(range(1, 21))
    keys = (
        "step time loss grad_norm learning_rate examples tokens fill tokens_per_second skipped nsp_accuracy"
    )
    assert set(keys.split()) < set(metrics[0])
    assert [(row["step"], row["dataset"]) for row in scores] == [
        (s, d) for s in (0, 8, 16, 20) for d in ("eval", "again")
    ]
    assert scores[-1]["loss"] < scores[0]["loss"] - 0.5
    assert json.loads(printed)["eval"]["again"] == scores[-1]

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(column(metrics, "loss"))
    assert [event.step for event in board.Scalars("again/loss")] == [0, 8, 16, 20]
    assert 0 < metrics[-1]["mfu"] < 1
    assert metrics[-1]["peak_memory_bytes"] > 1 << 20
    assert len(list((out / "tensorboard").rglob("*.xplane.pb"))) == 1

    config = json.loads((out / "config.json").read_text())
    assert (config["format"], config["model"]["vocab"]) == (6, 131)
    assert {"jax", "meshloom"} < set(config["versions"])
    again = ml.run(ml.recipes.bert_pretrain(config=out / "config.json", out=tmp_path / "again"))
    assert column(read_rows(again.out / "metrics.jsonl"), "loss").tolist() == column(metrics, "loss").tolist()
    assert (again.out / "export/model.safetensors").read_bytes() == (
        out / "export/model.safetensors"
    ).read_bytes()


@pytest.mark.exhaustive
def test_a_toy_run_is_the_same_uncompiled(tmp_path):
    config = ml.recipes.toy(steps=2)
    compiled = ml.run(config.override({"out": tmp_path / "a"})).metrics
    uncompiled = ml.run(config.override({"out": tmp_path / "b", "execution.compile": False})).metrics
    assert uncompiled["loss"] == pytest.approx(compiled["loss"], rel=1e-5)


@pytest.mark.exhaustive
def test_uncompiled_mode_shows_a_debugger_real_arrays_and_the_same_loss(corpus, tmp_path, monkeypatch):
    import jax

    from meshloom.nn.norm import LayerNorm

    config = small_config(corpus, {"train.steps": 1, "model.layers": 1, "task.next_sentence": False})
    compiled = ml.run(config.override({"out": tmp_path / "a"})).metrics
    seen = []
    original = LayerNorm.__call__
    monkeypatch.setattr(LayerNorm, "__call__", lambda self, x, ctx: seen.append(x) or original(self, x, ctx))
    uncompiled = ml.run(config.override({"out": tmp_path / "b", "execution.compile": False})).metrics
    assert uncompiled["loss"] == pytest.approx(compiled["loss"], rel=1e-5)
    assert "nsp_loss" not in uncompiled
    assert all(x.to_concrete_value() is not None for x in seen[-4:] if isinstance(x, jax.core.Tracer))


@pytest.mark.exhaustive
def test_tfrecords_train(corpus, tmp_path):
    (tmp_path / "records").write_bytes(bert_record() * 5)
    changes = {"data.paths": tmp_path / "records", "out": tmp_path / "run", "optimizer.lr": 0.02}
    assert ml.run(small_config(corpus, changes)).metrics["accuracy"] > 0.4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.txt", "missing.txt: no such file"),
        ("--data *.nothing", "no file matches"),
        ("--data TEXT --eval-data empty", "empty: the file is empty"),
        ("--data TEXT records", "cannot be mixed"),
        ("--data records", "--tokenizer google-bert/bert-base-uncased"),
        ("--data records --tokenizer VOCAB --set task.whole_word=true", "would do nothing"),
        ("--size small", "There is no data"),
        ("--data TEXT --set optimizer.weight_decy=0", "Did you mean 'optimizer.weight_decay'"),
        ("--data TEXT --set dropout=0", "Did you mean 'model.dropout'"),
        ("--data TEXT --set model.dropout", "KEY=VALUE"),
        ("--data TEXT --set model.dropout=1", "model.dropout is 1.0"),
        ("--data TEXT --set model.layers=two", "must be a whole number"),
        ("--data TEXT --set optimizer.momentum=0.9", "adamw has no such setting"),
        ("--data TEXT --optimizer lambb", "Did you mean 'lamb'"),
        ("--dat TEXT", "Unknown option '--dat'. Did you mean '--data'?"),
        ("--data TEXT --learning-rate=1e-3", "Unknown option '--learning-rate'. Did you mean '--lr'?"),
        ("--eval_data TEXT --eval-data TEXT --batch_size 4", "Did you mean '--batch'?"),
        ("book.txt", "Too many arguments: book.txt."),
        ("--data TEXT --size tinny", "Did you mean 'tiny'"),
        ("--data TEXT --length 513", "the model has 512 positions"),
        ("--data TEXT --steps 1 --epochs 1", "one of --steps and --epochs"),
        ("--data TEXT --batch 0", "train.batch is 0"),
        ("--data TEXT --lr nan", "must be a number"),
        ("--data TEXT --tokenizer VOCAB --set model.vocab=100", "has 131 tokens"),
        ("--data TEXT --tokenizer ./vocab.txt", "no such file"),
        ("--data TEXT --config records", "records:1: byte 0"),
        ("--data TEXT --checkpoint-every soon", "a time such as 90s"),
        ("--data TEXT --set checkpoint.best=acuracy", "Did you mean 'accuracy'"),
        ("--data TEXT --init .", "neither a model nor a run"),
        ("--data http://example/text", "only local paths, s3:// and gs://"),
        ("--data TEXT --out empty", "Choose another --out"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(corpus, cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    Path("records").write_bytes(bert_record())
    words = [{"TEXT": corpus.text, "VOCAB": corpus.vocab}.get(word, word) for word in arguments.split()]
    status, out, err = cli("train", "bert-pretrain", "--devices", 1, *words)
    assert (status, out, err.count("error: ")) == (2, "", 1)
    assert message in err.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian lm", "Unknown command 'trian'. Did you mean 'train'?"),
        ("data preveiw a.csv", "Unknown command 'preveiw'. Did you mean 'preview'?"),
        ("--steps=3 train lm", "--steps is out of place"),
        ("chat run --batch 4", "Unknown option '--batch'."),
        ("generate run text --model other", "Unknown option '--model'."),
        ("launch -n 2 train lm --steps 3", "goes after --"),
    ],
)
def test_a_mistyped_command_line_is_never_offered_itself(cli, arguments, message):
    status, _, err = cli(*arguments.split())
    assert (status, message in err) == (2, True), err
    assert not any(f"Did you mean '{word}'" in err for word in arguments.split())


def test_an_unknown_option_or_recipe_gets_the_nearest(cli):
    status, _, err = cli("train", "bert-pretrain", "--step", 3)
    assert status == 2
    assert "--steps" in err
    with pytest.raises(ml.InputError, match="Did you mean 'lr'"):
        ml.recipes.lm(learning_rate=0.1)
    assert "Did you mean 'bert-pretrain'" in cli("train", "bert_pretrain")[2]


def test_set_beats_flags_which_beat_the_config_file(cli, tmp_path):
    (tmp_path / "job.toml").write_bytes(
        "[train]\r\nepochs = 2\r\nseed = 1\r\nbatch = 1\r\n".encode("utf-8-sig")
    )
    flags = ["--config", tmp_path / "job.toml", "--seed", 2, "--batch", 2, "--set", "train.batch=3"]
    config = json.loads(
        cli("train", "bert-pretrain", *flags, "--data", "a", "b", "--data", "c", "--print-config")[1]
    )
    assert [config["train"][key] for key in ("steps", "epochs", "seed", "batch")] == [None, 2, 2, 3]
    assert config["data"]["paths"] == ["a", "b", "c"]


def test_a_bert_config_sets_the_model(shared, tmp_path):
    path = shared / "checkpoints/tf_bert_tiny/bert_config.json"
    theirs = json.loads(path.read_text())
    model = ml.recipes.bert_pretrain(size=path).model
    assert (model.embed, model.layers, model.vocab) == (
        theirs["hidden_size"],
        theirs["num_hidden_layers"],
        15,
    )
    (tmp_path / "config.json").write_text(json.dumps(theirs | {"position_embedding_type": "relative_key"}))
    with pytest.raises(ml.InputError, match="position_embedding_type is 'relative_key'"):
        ml.recipes.bert_pretrain(size=tmp_path)


def test_preview_cannot_drive_the_terminal(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "\x1b[2J[bold]hi"}))
    assert "text: \\x1b[2J[bold]hi" in cli("data", "preview", tmp_path / "a.jsonl")[1]


def test_help_and_data_commands_do_not_import_jax(corpus):
    code = f"""
import sys
from meshloom.cli.main import main
assert main(["data", "prepare", {str(corpus.text)!r}]) == 0 and "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    keys = {key for name in ml.recipes.__all__ for key in settings.keys(getattr(ml.recipes, name)())}
    keys |= {f"model.{key}" for family in FAMILIES.values() for key in settings.keys(family.defaults)}
    assert sorted(documented) == sorted(keys - {"recipe"})


def test_a_folder_may_be_called_none():
    assert Path(ml.recipes.toy(out="none").out) == Path("none")
