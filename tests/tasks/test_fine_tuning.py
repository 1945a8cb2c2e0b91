"""Labels, freezing, stopping early, the commands that use a model, and the hooks for Python."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import column, exported, losses, read_rows, status_of
from labelled import RECORDS, tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.planning.explain import compile_step


@pytest.fixture(scope="module")
def trained(labelled, tmp_path_factory):
    """A classifier of maybe, no and yes, with what its hooks were given."""
    out = tmp_path_factory.mktemp("trained")
    steps = []
    evaluations = []
    result = ml.run(
        tiny_config(
            labelled, "classify", {"eval.data": labelled / "pairs.csv", "eval.every": 10, "out": out}
        ),
        metrics={"agreement": lambda said, right: np.mean(np.array(said) == right)},
        on_step=steps.append,
        on_eval=evaluations.append,
    )
    return result.out, steps, evaluations


def weights(folder):
    return safetensors.numpy.load((folder / "model.safetensors").read_bytes())


def labelled_as(labelled, tmp_path, labels, settings=None, **options):
    (tmp_path / "a.csv").write_text("text;label\n" + "".join(f"w1;{label}\n" for label in labels))
    return task_job(tiny_config(labelled, "classify", settings, data=tmp_path / "a.csv", **options))


@pytest.mark.parametrize(
    ("labels", "names", "targets"),
    [
        (["1", "0", "1.0", " 1 ", "1.000e+00", "１"], ("0", "1"), [1, 0, 1, 1, 1, 1]),
        (["10", "-1", "2"], ("-1", "2", "10"), [2, 0, 1]),
        (["pos", "Neg", "POS", "pos", "pos."], ("Neg", "pos"), [1, 0, 1, 1, 1]),
        (["0,5", "3", "1,250"], ("score",), [0.5, 3, 1.25]),
    ],
)
def test_labels_keep_their_names(labelled, tmp_path, labels, names, targets):
    job = labelled_as(labelled, tmp_path, labels)
    assert (job.config.task.labels, job.train.dataset.examples.labels.tolist()) == (names, targets)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "", "b"], "a.csv:3: the label is missing"),
        (["a", "b", "NaN"], "a.csv:4: the label is missing"),
        (["a", "b", "#DIV/0!"], "a.csv:4: the label is missing"),
        (["0", "1", "inf"], "a.csv:4: the label is missing"),
        (["0", "1"] * 5 + ["l"], "a.csv:12: the label 'l' is among labels that are otherwise numbers"),
        (["0.5", "1.5", "high"], "a.csv:4: the label 'high' is not a number"),
        (["1,200", "7"], "a.csv:2: the comma in '1,200' may mark thousands or decimals"),
        (["a", "a"], "1 different labels"),
    ],
)
def test_a_bad_label_is_named_with_its_line(labelled, tmp_path, labels, message):
    with pytest.raises(ml.InputError, match=message):
        labelled_as(labelled, tmp_path, labels)


@pytest.mark.parametrize(
    ("labels", "settings", "names", "targets"),
    [
        (["YES", "no"], {}, ("maybe", "no", "yes"), [2, 1]),
        (["2", "0"], {}, ("maybe", "no", "yes"), [2, 0]),
        (["x", "y", "z"], {}, ("x", "y", "z"), [0, 1, 2]),
        (["yes", "never", "no"], {"task.fresh_head": True}, ("never", "no", "yes"), [2, 0, 1]),
        (["yes"], {"task.labels": "yes,no,never"}, ("yes", "no", "never"), [0]),
    ],
)
def test_a_head_is_kept_only_with_its_own_labels(
    labelled, trained, tmp_path, caplog, labels, settings, names, targets
):
    job = labelled_as(labelled, tmp_path, labels, settings, init=trained[0] / "export")
    job.introduce()
    assert (job.config.task.labels, job.train.dataset.examples.labels.tolist()) == (names, targets)
    assert ("fresh, from random weights: classifier.weight" in caplog.text) == (names[0] in ("x", "never"))
    assert ("keeps its weights for 2 of the 3 labels" in caplog.text) == (names[0] == "yes")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"label": 0}\n{"label": 1}', "no column for the text"),
        ("text,label\n,0\n,1\n", "every record has an empty text"),
    ],
)
def test_labels_without_texts_are_refused(labelled, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ml.InputError, match=message):
        task_job(tiny_config(labelled, "classify", data=tmp_path / "a.csv"))


def test_a_label_that_the_head_lacks_is_refused(labelled, trained, tmp_path):
    with pytest.raises(
        ml.InputError, match=r"a\.csv:3: the label 'yse' is not one of the model's: 0='maybe'"
    ):
        labelled_as(labelled, tmp_path, ["no", "yse"], init=trained[0])


def test_labels_in_another_order_name_the_datas_numbers_and_keep_the_head(
    labelled, trained, tmp_path, caplog
):
    numbered = (labelled / "pairs.csv").read_text()
    for number, name in enumerate(["yes", "maybe", "no"]):
        numbered = numbered.replace(f",{name}\n", f",{number}\n")
    (tmp_path / "a.csv").write_text(numbered)
    score = functools.partial(ml.evaluate, trained[0], tmp_path / "a.csv", devices=1, batch=13)
    with caplog.at_level("INFO", "meshloom"):
        assert score(set={"task.labels": "YES,maybe,no"})["loss"] == pytest.approx(trained[2][-1]["loss"])
    assert "41 labelled by number, read as 0='YES', 1='maybe', 2='no'" in caplog.text
    with pytest.raises(ml.InputError, match=r"task\.labels are not those of"):
        score(set={"task.labels": "a,b,c"})


def test_held_out_data_must_have_pairs_if_the_training_data_does(labelled, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nw1,no\n")
    with pytest.raises(ml.InputError, match=r"a\.csv:2: no column for the second text"):
        task_job(tiny_config(labelled, "classify", {"eval.data": tmp_path / "a.csv"}))


def test_a_range_of_layers_is_one_of_numbers(labelled):
    job = task_job(tiny_config(labelled, "classify", {"model.layers": 13, "train.freeze": "layer.[1-11]"}))
    assert {layers for _, layers in job.abstract_state().frozen.layers} == {tuple(range(1, 12))}


def test_hooks_get_every_line_and_a_metric_gets_the_data_in_order(trained):
    out, steps, evaluations = trained
    assert (steps, evaluations) == (read_rows(out / "metrics.jsonl"), read_rows(out / "eval.jsonl"))
    np.testing.assert_allclose(column(evaluations, "agreement"), column(evaluations, "accuracy"))


def test_the_open_loop_takes_the_steps_of_the_run(labelled, trained, tmp_path):
    loop = ml.Loop(tiny_config(labelled, "classify", {"eval.data": labelled / "pairs.csv"}))
    seen = []
    for stop in (7, len(loop)):
        for step in loop:
            seen.append(step.metrics["loss"])
            if step.number == stop:
                break
    np.testing.assert_array_equal(seen, losses(trained[0]))
    assert loop.evaluate()["eval"]["loss"] == trained[2][-1]["loss"]
    loop.export(tmp_path / "export")
    assert exported(tmp_path) == exported(trained[0])


def test_frozen_weights_stay_and_have_no_optimizer_state_through_a_resume(labelled, unbroken, tmp_path):
    settings = {"train.freeze": "embeddings,layer.0", "train.steps": 4, "out": tmp_path / "run"}
    ml.run(
        tiny_config(labelled, "classify", settings | {"execution.mesh": "fsdp=2"}, init=unbroken),
        stop_after=2,
    )
    state = ml.resume(tmp_path / "run").state
    before = weights(unbroken / "export")
    after = weights(tmp_path / "run/export")
    frozen = {name for name in after if ".embeddings." in name or ".layer.0." in name}
    assert {name for name in after if np.array_equal(before.get(name), after[name])} == frozen
    moments = sum(x.size for x in jax.tree.leaves(state.optimizer_state) if x.ndim)
    assert moments == 2 * sum(after[name].size for name in after.keys() - frozen)


@pytest.mark.parametrize(
    ("pattern", "message"), [("layer.7", "matches no weight"), ("*", "nothing to train")]
)
def test_a_useless_pattern_is_refused(labelled, pattern, message):
    with pytest.raises(ml.InputError, match=message):
        task_job(tiny_config(labelled, "classify", {"train.freeze": pattern}))


@pytest.mark.system
def test_a_run_stops_early_across_a_resume_and_exports_its_best(labelled, tmp_path):
    settings = {
        "eval.data": labelled / "pairs.csv",
        "eval.every": 2,
        "eval.patience": 3,
        "checkpoint.best": "-made_up",
    }
    config = tiny_config(labelled, "classify", settings | {"out": tmp_path / "run"})
    values = iter([5, 6, 1, 2, 1, 3, 0])
    metrics = {"made_up": lambda *_: next(values)}
    assert ml.run(config, metrics=metrics, stop_after=9).status == "paused"
    for _ in range(2):  # Once it has stopped, it stays so.
        assert ml.run(config, metrics=metrics).status == "finished"
        assert (status_of(tmp_path / "run")["step"], status_of(tmp_path / "run")["exported_step"]) == (12, 6)
    ml.export(f"{tmp_path}/run@6", tmp_path / "export")
    assert exported(tmp_path) == exported(tmp_path / "run")


def test_a_new_run_shows_its_examples_and_says_what_it_leaves_out(labelled, cli, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nw1 \x1b[2J w2a,good\n" + "w3 " * 99 + ",bad\nw4,ugly\n")
    flags = [
        "--size",
        "tiny",
        "--tokenizer",
        labelled / "vocab.txt",
        "--length",
        8,
        "--epochs",
        1,
        "--devices",
        1,
    ]
    limit = ["--set", "data.max_examples=2", "--set", "model.layers=1"]
    status, _, shown = cli(
        "train", "classify", "--data", tmp_path / "a.csv", *flags, *limit, "--out", tmp_path / "run"
    )
    assert status == 0
    assert "ONLY THE FIRST 2 OF 3 EXAMPLES" in shown
    assert "2 examples from the columns 'text', 'label'; 1 truncated to 8 tokens." in shown
    assert "Labels: 0='bad', 1='good', 2='ugly'." in shown
    assert "  {[CLS] -> good} w1 [ [UNK] w2a [SEP]\n" in shown
    assert read_rows(tmp_path / "run/metrics.jsonl")[0]["examples"] == 2


def test_eval_and_predict_from_the_command_line(labelled, trained, cli, tmp_path):
    out, _, evaluations = trained
    scores = json.loads(cli("eval", f"{out}@20", "--devices", 1, "--batch", 13, "--json")[1])
    assert scores == {key: evaluations[-1][key] for key in scores}
    rows = [line.rpartition(",") for line in (labelled / "pairs.csv").read_text().splitlines()]
    (tmp_path / "new.csv").write_text("".join(f"{texts}\n" for texts, _, _ in rows))
    flags = ["--data", tmp_path / "new.csv", "--devices", 1, "--batch", 13]
    assert cli("predict", out, *flags, "--out", tmp_path / "said.jsonl")[:2] == (0, "")
    said = column(read_rows(tmp_path / "said.jsonl"), "prediction")
    assert (len(said), np.mean(said == [label for _, _, label in rows[1:]])) == (
        RECORDS,
        pytest.approx(scores["accuracy"]),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "w1"], "does not generate text"),
        (["predict"], "There is no data"),
        (["predict", "--data", "pairs.csv", "--out", "pairs.csv"], "also the data"),
        (["predict", "--data", "pairs.csv", "--format", "squad"], "for a qa model"),
        (["eval", "--recipe", "qa"], "has no head for qa"),
        (["eval", "--length", "65"], "the model has 64 positions"),
        (["eval", "--set", "optimizer.lr=1"], "a setting for training"),
        (["eval", "--data", "scores.tsv"], "scores.tsv:2: no column for the second text"),
        (
            ["eval", "--data", "scores.tsv", "--set", "data.pair_field=text"],
            "scores.tsv:3: the label '0.25' is not one of",
        ),
    ],
)
def test_misuse_is_refused(labelled, trained, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(labelled)
    status, printed, shown = cli(arguments[0], trained[0], *arguments[1:])
    assert (status, printed) == (2, "")
    assert message in shown


@pytest.mark.system
def test_a_run_whose_score_is_never_a_number_exports_its_last_step(labelled, tmp_path):
    settings = {"eval.data": labelled / "pairs.csv", "checkpoint.best": "odd", "checkpoint.export": "best"}
    ml.run(
        tiny_config(labelled, "classify", settings | {"out": tmp_path}), metrics={"odd": lambda *_: np.nan}
    )
    assert status_of(tmp_path)["exported_step"] == 20


@pytest.mark.system
def test_frozen_layers_cost_no_backward_pass_and_no_optimizer_state(labelled):
    def costs(frozen):
        settings = {"model.layers": 4, "model.mlp": 512, "train.freeze": frozen}
        job = task_job(tiny_config(labelled, "classify", settings))
        moments = jax.tree.leaves(job.abstract_state().optimizer_state)
        return compile_step(job).cost_analysis()["flops"], sum(x.size for x in moments)

    all_flops, all_moments = costs(None)
    flops, moments = costs("embeddings,layer.[0-2]")
    assert flops < 0.6 * all_flops
    assert moments < 0.26 * all_moments
