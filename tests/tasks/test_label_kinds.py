"""Several labels, regression in the data's units, class weights, spans, and what `--init` keeps."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import seqeval.metrics
import sklearn.metrics
import sklearn.utils
from helpers import losses
from labelled import text, tiny_config, write_lines

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.preview import preview

QUICK = {"model.layers": 1, "train.steps": 6, "optimizer.lr": 0.01}
TEXTS = [text(n, 9) for n in range(26)]
NAMES = list("abcdefghij")  # More than fit in a byte.
FLAGS = np.random.default_rng(0).random((26, 10)) < 0.3


def records(labels, name="label"):
    return [{"text": each, name: label} for each, label in zip(TEXTS, labels, strict=False)]


@pytest.fixture
def job(labelled):
    def make(data, settings=None, case="classify", **options):
        return task_job(tiny_config(labelled, case, settings, data=data, **options))

    return make


@pytest.fixture
def train(labelled, tmp_path):
    def run(data, settings=None, case="classify", **options):
        options = {"data": data, "eval_data": data, "out": tmp_path / "run"} | options
        return ml.run(tiny_config(labelled, case, QUICK | (settings or {}), **options))

    return run


def in_transformers(folder, kind="SequenceClassification"):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    return lambda labels: torch.no_grad()(model)(**inputs, labels=torch.tensor(labels).float())


LISTS = [[name for name, flag in zip(NAMES, row, strict=True) if flag] for row in FLAGS]


@pytest.mark.parametrize(
    "data",
    [
        records([", ".join(each) for each in LISTS]),
        records(["|".join(each) for each in LISTS]),
        records(map(str, LISTS)),
        records(FLAGS.astype(float).tolist(), "labels"),
        records([",".join(map(str, np.flatnonzero(row))) for row in FLAGS]),
        [{"text": x, **dict(zip(NAMES, row * 1, strict=True))} for x, row in zip(TEXTS, FLAGS, strict=True)],
    ],
    ids=["commas", "bars", "pandas", "multi-hot", "numbers", "columns"],
)
def test_several_labels_read_alike_in_any_form(job, data):
    made = job(data)
    assert made.config.task.multi_label is True
    np.testing.assert_array_equal(np.unpackbits(made.train.dataset.examples.labels, axis=1, count=10), FLAGS)


def test_several_labels_score_as_in_scikit_learn_and_predict_as_in_transformers(train):
    result = train(records(LISTS), {"task.threshold": 0.3})
    said = ml.predict(result.out / "export", TEXTS, devices=1)
    probabilities = np.array([list(each["probabilities"].values()) for each in said])
    predicted = np.array([[name in each["prediction"] for name in NAMES] for each in said])
    np.testing.assert_array_equal(predicted, probabilities > 0.3)
    assert 0 < predicted.mean() < 1
    scores = result.scores["eval"]
    for average in ("macro", "micro"):
        expected = sklearn.metrics.f1_score(FLAGS, predicted, average=average, zero_division=0)
        assert scores[f"{average}_f1"] == pytest.approx(expected)
    assert scores["accuracy"] == pytest.approx(sklearn.metrics.accuracy_score(FLAGS, predicted))
    assert scores["confusion"] == sklearn.metrics.multilabel_confusion_matrix(FLAGS, predicted).tolist()
    theirs = in_transformers(result.out / "export")(FLAGS)
    np.testing.assert_allclose(probabilities, theirs.logits.sigmoid(), atol=1e-5)
    assert scores["loss"] == pytest.approx(float(theirs.loss), rel=1e-5)


@pytest.mark.system
def test_prices_are_learnt_and_predicted_in_their_units_by_the_run_and_both_exports(job, train, tmp_path):
    targets = np.array([[2e5 + 3e4 * len(each), -0.001 * len(each.split())] for each in TEXTS])
    data = [{"text": x, "price": a, "risk": b} for x, (a, b) in zip(TEXTS, targets.tolist(), strict=True)]
    result = train(data, {"data.label_field": "price,risk", "train.steps": 50})
    said = np.array([each["prediction"] for each in ml.predict(result, TEXTS, devices=1)])
    assert (sklearn.metrics.r2_score(targets, said, multioutput="raw_values") > 0.5).all()
    scores = result.scores["eval"]
    assert scores["mae"] == pytest.approx(sklearn.metrics.mean_absolute_error(targets, said), rel=1e-4)
    assert scores["rmse"] == pytest.approx(sklearn.metrics.root_mean_squared_error(targets, said), rel=1e-4)
    ml.export(result, tmp_path / "again")
    for folder in (result.out / "export", tmp_path / "again"):
        np.testing.assert_allclose(in_transformers(folder)(targets).logits, said, rtol=1e-4, atol=1e-7)
    assert ml.evaluate(result.out / "export", data, devices=1)["loss"] == pytest.approx(
        scores["loss"], rel=1e-3
    )

    # On other targets, a run from these weights starts with the same predictions.
    others = [each | {"price": each["price"] * 2} for each in data]
    ml.Loop(job(others, init=result.out).config).export(tmp_path / "start")
    np.testing.assert_allclose(
        in_transformers(tmp_path / "start")(targets).logits, said, rtol=1e-4, atol=1e-7
    )


def test_targets_near_one_stay_as_they_are_and_a_head_without_a_bias_is_only_scaled(job):
    assert job(records([0.5, 4.5, 2])).config.task.target_scale == ()
    task = job(records([300.5, 400.5]), set={"model.architecture": "gpt2"}).config.task
    assert (task.target_mean, task.target_scale) == ((0,), (pytest.approx(np.hypot(350.5, 50)),))


@pytest.mark.parametrize(
    ("labels", "names", "notice"),
    [
        (["01", "1", "001"], ("001", "01", "1"), "leading zeros"),
        ([0, 1, 2, -1], ("-1", "0", "1", "2"), "data.skip_labels=-1"),
        (range(100, 126), tuple(map(str, range(100, 126))), "26 different whole numbers"),
        ([0, 1, 2, 2.5], ("score",), "data[3]: most labels are whole numbers, but '2.5'"),
        (["home, garden", "toys"], ("home, garden", "toys"), "is read as one label"),
    ],
)
def test_labels_that_may_be_meant_otherwise_get_a_notice(job, caplog, labels, names, notice):
    assert job(records(labels)).config.task.labels == names
    assert notice in caplog.text


def test_a_label_can_be_left_out(job, caplog):
    assert job(records([0, 1, -1, "-1.0"]), {"data.skip_labels": -1}).config.task.labels == ("0", "1")
    assert "2 left out with a label in data.skip_labels" in caplog.text


RARE = ["spam" if n % 9 == 0 else "ok" for n in range(26)]


@pytest.mark.system
def test_class_weights_are_scikit_learns_and_give_the_weighted_mean_on_any_mesh(job, labelled, tmp_path):
    balanced = sklearn.utils.compute_class_weight("balanced", classes=np.array(["ok", "spam"]), y=RARE)
    settings = {
        "model.layers": 1,
        "train.batch": 26,
        "train.steps": 1,
        "optimizer.lr": 1e-12,
        "task.class_weights": "balanced",
    }
    settings |= {
        "model.dropout": 0,
        "model.attention_dropout": 0,
        "execution.mesh": "data=2",
        "execution.microbatches": 3,
    }
    result = ml.run(tiny_config(labelled, "classify", settings, data=records(RARE), out=tmp_path / "run"))
    probabilities = [list(each["probabilities"].values()) for each in ml.predict(result, TEXTS, devices=1)]
    weights = balanced[np.equal(RARE, "spam").astype(int)]
    assert losses(result.out)[0] == pytest.approx(
        sklearn.metrics.log_loss(RARE, probabilities, sample_weight=weights), rel=1e-5
    )
    for given in ({"Spam": 4}, "spam=4", [1, 4]):
        assert job(records(RARE), set={"task.class_weights": given}).config.task.weights == [1, 4]
    with pytest.raises(ml.InputError, match="has 'junk', but the labels are 0='ok'"):
        job(records(RARE), {"task.class_weights": "junk=2"})


def test_a_model_that_always_answers_the_commonest_label_is_shown_up(train, cli, caplog):
    alike = [{"text": "<b>w1</b>", "label": label.replace("spam", "bad")} for label in RARE]
    result = train(alike)
    scores = result.scores["eval"]
    assert (scores["f1_class"], scores["confusion"]) == ("ok", [[0, 3], [0, 23]])
    assert scores["macro_f1"] < 0.5 < 0.9 < scores["f1"]
    assert "no better than always answering the commonest label" in caplog.text
    assert "f1 of 'ok' 0.9388" in repr(result)
    assert "Array" not in repr(result)
    assert "(of the class 'ok')" in cli("eval", result.out, "--devices", 1)[1]
    page = ml.report(result.out).read_text()
    assert (
        "Confusion matrix" in page,
        page.count("<td>&lt;b&gt;w1&lt;/b&gt;</td><td>bad</td><td>ok</td>"),
    ) == (True, 3)


def test_a_new_class_keeps_the_others_rows_of_the_head(job, train, tmp_path, caplog):
    def head(folder):
        return safetensors.numpy.load_file(folder / "model.safetensors")["classifier.weight"]

    first = train(records(["no", "yes"] * 9), {"data.length": 16}).out
    for init in (first, first / "export"):
        made = job(records(["maybe", "yes", "maybe"]), init=init)
        assert made.config.task.labels == ("no", "yes", "maybe")
        np.testing.assert_array_equal(
            jax.device_get(made.initial_state().model.classes.weight.value).T[:2], head(first / "export")
        )
    made = job(records(["yes"]), {"task.labels": "never,yes"}, init=first, length=32)
    np.testing.assert_array_equal(
        made.initial_state().model.classes.weight.value[:, 1], head(first / "export")[1]
    )
    made.introduce()
    assert "To keep them, add --set data.length=16" in caplog.text


def test_init_keeps_a_template_that_the_data_needs_and_names_a_prefix_that_differs(
    job, labelled, tmp_path, caplog
):
    data = [{"a": "w1", "b": "w2", "target": "w3"}]
    wording = {"task.template": "{a} . {b}", "task.prefix": "w9 . "}
    first = tiny_config(labelled, "seq2seq", wording, data=data)
    ml.Loop(first).export(tmp_path / "first")
    assert job(data, case="seq2seq", init=tmp_path / "first").fingerprints == task_job(first).fingerprints
    usual = job([{"input": "w1", "target": "w3"}], case="seq2seq", init=tmp_path / "first")
    usual.introduce()
    assert (usual.config.task.prefix, "--set 'task.prefix=w9 . '" in caplog.text) == ("", True)


SENTENCE = "w1a  w2 met w3.w4 [w5]"
SPANS = [(0, 7, "PER"), (12, 17, "ORG")]


def label_studio(spans):
    values = [{"start": a, "end": b, "text": SENTENCE[a:b], "labels": [label]} for a, b, label in spans]
    return {
        "id": 1,
        "data": {"text": SENTENCE},
        "annotations": [{"result": [{"value": each} for each in values]}],
    }


FORMS = {
    "doccano": lambda spans: {"text": SENTENCE, "label": spans},
    "doccano's relations": lambda spans: {
        "text": SENTENCE,
        "entities": [{"start_offset": a, "end_offset": b, "label": label} for a, b, label in spans],
    },
    "prodigy": lambda spans: (
        {"text": SENTENCE, "tokens": [{"text": "x"}], "answer": "accept"}
        | ({"spans": [{"start": a, "end": b, "label": label} for a, b, label in spans]} if spans else {})
    ),
    "label studio": label_studio,
    "in a cell": lambda spans: {"text": SENTENCE, "spans": str(spans)},
}


@pytest.mark.parametrize("form", FORMS)
def test_spans_become_tags(job, form):
    data = [FORMS[form]([]), FORMS[form](SPANS)]
    dataset = job(data, case="tag", eval_data=data).held_out["eval"].dataset
    assert dataset.records[1].words == ["w1a", "w2", "met", "w3", ".", "w4", "[", "w5", "]"]
    assert dataset.references == [
        ["O"] * 9,
        ["B-PER", "I-PER", "O", "B-ORG", "I-ORG", "I-ORG", "O", "O", "O"],
    ]


def test_spans_that_do_not_fit_the_words_are_counted(job, caplog):
    data = [FORMS["doccano"]([(1, 7, "PER"), (5, 7, "ORG")]), FORMS["prodigy"](SPANS) | {"answer": "reject"}]
    job(data, case="tag")
    for note in (
        "1 with a span that is widened",
        "1 with a span that is left out",
        "1 left out that the annotator",
    ):
        assert note in caplog.text
    shifted = json.loads(json.dumps(label_studio(SPANS)).replace('"start": 12', '"start": 13'))
    with pytest.raises(ml.InputError, match="wrong offset: 1"):
        job([shifted], case="tag")
    moved = job([shifted], {"data.wrong_offsets": "nearest"}, case="tag")
    assert moved.fingerprints == job([label_studio(SPANS)], case="tag").fingerprints


@pytest.mark.system
def test_entities_have_their_own_spelling_and_score_as_in_seqeval(job, train):
    data = [
        FORMS["doccano"](SPANS),
        {"text": "w7 w8", "label": [[0, 2, "PER"]]},
        {"text": "w7 w8", "label": []},
    ]
    result = train(data, {"train.steps": 30}, case="tag")
    for is_raw in (True, False):
        [said, _] = ml.predict(result, [SENTENCE, ""], devices=1, set={"task.raw_text": is_raw})
        found = [
            (each["start_char"], each["end_char"], each["type"], each["text"]) for each in said["entities"]
        ]
        assert found[: 1 + is_raw] == [(*span, SENTENCE[span[0] : span[1]]) for span in SPANS][: 1 + is_raw]
    true = job(data, case="tag", eval_data=data).held_out["eval"].dataset.references
    predicted = [each["prediction"] for each in ml.predict(result, data, devices=1)]
    for name, average in (("f1", "micro"), ("macro_f1", "macro")):
        assert result.scores["eval"][name] == pytest.approx(
            seqeval.metrics.f1_score(true, predicted, average=average)
        )
    assert result.scores["eval"]["f1"] < 1


def test_the_preview_shows_bytes_as_text(job, tmp_path):
    made = job(
        write_lines(tmp_path / "a.jsonl", [{"prompt": "d\xe9j\xe0 vu\nor", "completion": " not so"}]),
        case="completions",
    )
    [line] = preview(made.setup.features, made.train.dataset, made.tokenizer, count=1)
    assert line == "d\xe9j\xe0 vu\nor {not so<|endoftext|>}"
