"""Promise 14 for what goes out: a row for each record, in any format, and clear errors in Python."""

import csv
import io
import json
import shlex
import shutil
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from labelled import text, tiny_config, write_lines

import meshloom as ml
from meshloom.cli.job_flags import all_recipes
from meshloom.cli.main import parse
from meshloom.inference import streaming
from meshloom.inference.writers import write_predictions
from meshloom.training.evaluation import Evaluator

TEXTS = [text(n, 9) for n in range(11)]


@pytest.fixture(scope="module")
def folder(labelled, tmp_path_factory):
    """An untrained classifier."""
    out = tmp_path_factory.mktemp("classifier") / "model"
    data = [{"text": "w1", "label": label} for label in ("=1+1", "-1", "fine")]
    ml.Loop(tiny_config(labelled, "classify", {"model.layers": 1}, data=data)).export(out)
    return out


@pytest.fixture(scope="module")
def model(folder):
    return ml.load(folder, devices=1)


def test_each_record_has_a_row_with_its_number_its_id_and_every_probability(model):
    frame = pd.DataFrame({"text": ["w1", "", None, "w2"], "ID": [7, 7, 2**60, 1]}, index=[9, 3, 3, 0])
    said = model.predict(frame)
    assert [(each["row"], each["id"]) for each in said] == list(enumerate(frame["ID"]))
    assert said[1]["probabilities"] == pytest.approx(said[2]["probabilities"])
    for each in said:
        assert tuple(each["probabilities"]) == model.labels
        assert sum(each["probabilities"].values()) == pytest.approx(1)
        assert (
            each["score"] == each["probabilities"][each["prediction"]] == max(each["probabilities"].values())
        )
    assert (model.predict([]), len(model.predict(["", ""]))) == ([], 2)


def test_predictions_come_before_the_data_is_read_and_do_not_depend_on_the_groups(
    model, tmp_path, monkeypatch
):
    expected = model.predict(TEXTS)
    monkeypatch.setattr(streaming, "_FIRST_GROUP", 2)
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": each}) + "\n" for each in TEXTS) + "{broken\n"
    )
    stream = model.stream(tmp_path / "a.jsonl")
    said = [next(stream) for _ in range(10)]
    assert [each["row"] for each in said] == list(range(10))
    np.testing.assert_allclose([x["score"] for x in said], [x["score"] for x in expected[:10]], rtol=1e-5)
    with pytest.raises(ml.InputError, match=r"a\.jsonl:12: not valid JSON"):
        next(stream)


def test_sampling_does_not_depend_on_the_groups_and_an_empty_source_has_no_translation(
    labelled, tmp_path, monkeypatch
):
    ml.Loop(tiny_config(labelled, "seq2seq", {"model.layers": 1})).export(tmp_path / "t5")
    model = ml.load(tmp_path / "t5", devices=1, temperature=9.0, max_new_tokens=3, min_new_tokens=3, batch=2)
    whole = [each["prediction"] for each in model.predict(["w1", "w1", "w1", ""])]
    monkeypatch.setattr(streaming, "_FIRST_GROUP", 2)
    assert [each["prediction"] for each in model.predict(["w1", "w1", "w1", ""])] == whole
    assert (len(set(whole)), whole[-1]) == (4, "")


def test_a_loaded_model_needs_its_folder_no_more(folder, model, tmp_path):
    loaded = ml.load(shutil.copytree(folder, tmp_path / "copy"), devices=1)
    shutil.rmtree(tmp_path / "copy")
    assert loaded.predict(TEXTS) == model.predict(TEXTS)
    assert loaded.evaluate([{"text": "w1", "label": "fine"}])["examples"] == 1


def test_a_lone_text_is_the_input_whatever_its_column_was_called_in_training(labelled, tmp_path):
    data = [{"Notes": "w1", "label": label} for label in "ab"]
    config = tiny_config(labelled, "classify", {"model.layers": 1, "data.text_field": "Notes"}, data=data)
    ml.Loop(config).export(tmp_path / "model")
    model = ml.load(tmp_path / "model", devices=1)
    assert model.predict(["w2"]) == model.predict([{"Notes": "w2", "text": "w3 w4"}])


def test_a_held_out_part_is_not_guessed_from_data_that_has_changed(labelled, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"text": x, "label": "ab"[n % 2]} for n, x in enumerate(TEXTS)])
    settings = {"model.layers": 1, "train.steps": 1}
    run = ml.run(
        tiny_config(labelled, "classify", settings, data=file, eval_fraction=0.3, out=tmp_path / "run")
    )
    file.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    with pytest.raises(ml.InputError, match="has changed, so its held-out part cannot be told"):
        ml.evaluate(run.out, devices=1)


def test_an_evaluation_keeps_no_logits(labelled, monkeypatch):
    data = [{"text": "w1", "label": f"c{n}"} for n in range(300)]
    config = tiny_config(
        labelled, "classify", {"model.layers": 1, "eval.batch": 100}, data=data, eval_data=data
    )
    kept = []
    call = Evaluator.__call__
    monkeypatch.setattr(Evaluator, "__call__", lambda *a, **k: kept.append(call(*a, **k)) or kept[-1])
    scores = ml.Loop(config).evaluate()["eval"]
    assert (kept[0].outputs.nbytes, len(scores["per_class"]), "confusion" in scores) == (300 * 16, 300, False)


IDS = ["=cmd|'/c calc'!A0", "007", "@SUM(1)", "\t+1", "a\r\nb \x1b \xe9 _x0041_", "-5"]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.parquet", "a.xlsx", "a.jsonl"])
def test_the_format_follows_out_and_text_stays_text(cli, folder, model, tmp_path, name):
    data = pd.DataFrame({"id": IDS, "text": TEXTS[: len(IDS)]})
    data.to_parquet(tmp_path / "in.parquet")
    out = tmp_path / name
    assert cli("predict", folder, "--data", tmp_path / "in.parquet", "--devices", 1, "--out", out)[:2] == (
        0,
        "",
    )
    expected = pd.json_normalize(model.predict(data))
    if name == "a.xlsx":
        cells = [cell for row in openpyxl.load_workbook(out).active.iter_rows() for cell in row]
        assert {cell.data_type for cell in cells} == {"s", "n"}
        found = pd.read_excel(out, dtype={"id": str, "prediction": str})
        found["id"] = found["id"].map(openpyxl.utils.escape.unescape)
    elif name == "a.parquet":
        found = pd.read_parquet(out)
    elif name == "a.jsonl":
        found = pd.json_normalize(list(map(json.loads, out.read_text().splitlines())))
    else:
        found = pd.read_csv(out, sep="," if "csv" in name else "\t", dtype={"id": str, "prediction": str})
        assert list(found["id"]) == [f"'{each}" if n in (0, 2, 3) else each for n, each in enumerate(IDS)]
        found[["id", "prediction"]] = found[["id", "prediction"]].map(lambda cell: cell.removeprefix("'"))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def test_a_table_has_the_columns_of_its_later_rows_and_a_failure_leaves_the_old_file(tmp_path):
    rows = [{"row": 0, "tags": [], "id": 1}, {"row": 1, "id": "x", "tags": [{"a": "b"}], "odds": 0.5}]
    write_predictions(rows, tmp_path / "a.parquet")
    assert pd.read_parquet(tmp_path / "a.parquet")["id"].tolist() == ["1", "x"]
    write_predictions(rows, tmp_path / "a.csv")
    expected = [["row", "tags", "id", "odds"], ["0", "[]", "1", ""], ["1", '[{"a": "b"}]', "x", "0.5"]]
    with pytest.raises(ZeroDivisionError):
        write_predictions(({"row": 1 / n} for n in (1, 0)), tmp_path / "a.csv")
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines())) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "a.parquet"]


@pytest.mark.parametrize(
    "piped", [None, "w1\nw2 w3\n", "id,text\r\n1,w1\r\n2,w2 w3\r\n", '{"text": "w1"}\n{"text": "w2 w3"}']
)
def test_texts_come_as_arguments_or_on_standard_input(cli, folder, model, monkeypatch, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((piped or "").encode())))
    said = json.loads(
        cli("predict", folder, *(["--data", "-"] if piped else ["w1", "w2 w3"]), "--devices", 1, "--json")[1]
    )
    assert [each["score"] for each in said] == [each["score"] for each in model.predict(["w1", "w2 w3"])]


def test_an_encoder_fills_masks_as_transformers_does(unbroken):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    texts = ["w1 [MASK] w3 .", "[MASK] w2 [MASK]", "w5"]
    one, two, none = ml.predict(unbroken, texts, devices=1)
    fill = transformers.pipeline("fill-mask", unbroken / "export")
    for ours, theirs in zip([*one["masks"], *two["masks"]], [fill(texts[0]), *fill(texts[1])], strict=True):
        assert [(x["text"], x["score"]) for x in ours] == [
            (x["token_str"], pytest.approx(x["score"], rel=1e-4)) for x in theirs
        ]
    assert (one["text"], none["prediction"]) == (f"w1 {one['prediction']} w3 .", "")
    with pytest.raises(ml.InputError, match=r"no text has a \[MASK\].*fine-tune it first"):
        ml.predict(unbroken, ["w5"], devices=1)


def test_a_metric_may_give_a_dict(model):
    data = [{"text": "w1", "label": "fine"}]
    scores = model.evaluate(data, metrics={"m": lambda said, right: {"m": 1, "of": {"n": len(right)}}})
    assert (scores["m"], scores["m_of.n"]) == (1, 1)
    for metric, message in [
        (lambda a, b: None, "gave None"),
        (lambda a: 1, "must take"),
        ("f1", "must be a function"),
    ]:
        with pytest.raises(ml.InputError, match=f"The metric 'm' {message}"):
            model.evaluate(data, metrics={"m": metric})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.run("classify"), "`config` must be a RunConfig.*ml.recipes"),
        (lambda: ml.run(ml.recipes.toy(), stop_afer=1), "Did you mean 'stop_after'"),
        (lambda: ml.run(ml.recipes.toy(), metrics=[len]), "`metrics` must be a dict"),
        (lambda: ml.recipes.classify("a.csv"), r"too many positional arguments. It takes \(\*, size"),
        (lambda: ml.recipes.classify(size="tiny", set=["a=b"]), "`set` must be a dict"),
        (lambda: ml.recipes.classify(size="tiny", eval_fraction=10), "between 0 and 1"),
        (lambda: ml.predict(None, ["a"]), "`model` must be a string or a path"),
        (lambda: ml.predict("model"), "missing a required argument: 'data'"),
        (lambda: ml.generate("model", [1]), "a list of texts"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ml.InputError, match=message):
        call()


def test_a_run_in_python_shows_its_progress_on_a_terminal(capsys, monkeypatch, tmp_path):
    ml.run(ml.recipes.toy(steps=2, devices=1, out=tmp_path / "quiet"))
    assert "step" not in capsys.readouterr().err
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    ml.run(ml.recipes.toy(steps=2, devices=1, out=tmp_path / "shown"))
    assert "step 2/2" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", all_recipes())
def test_a_recipes_help_has_its_real_defaults_and_an_example_that_parses(cli, recipe):
    status, shown, _ = cli("train", recipe, "--help")
    [rate] = [line.split()[-1] for line in shown.splitlines() if line.startswith("  --lr")]
    assert (status, float(rate)) == (0, all_recipes()[recipe]().optimizer.lr)
    assert parse(shlex.split(shown.partition("example:\n  meshloom ")[2].partition("\n")[0])).recipe == recipe
    assert ("answer_text" in shown) == (recipe == "qa")
