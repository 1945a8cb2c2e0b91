"""Promises 1, 2, 4, 5 and 6 for each recipe that has a head, from one run of each."""

import json
import shutil

import numpy as np
import pytest
from helpers import column, exported, finish, losses, read_rows, share_on_fullest_device, spawn
from labelled import CASES, RECORDS, tiny_config

import meshloom as ml

# Adam would hide a wrongly scaled gradient, and so would clipping.
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.momentum": 0.5, "optimizer.clip": None}
SPLIT = {"execution.mesh": "data=2,fsdp=2,tensor=2", "execution.microbatches": 2, "execution.packing": False}


# One is in `make test`. Compiling the rest as well would take it past ten minutes.
# CI has time for few: `dpo` stands for `chat`, `embed` for `rerank`, and `classify` for `qa` and `tag`.
EXHAUSTIVE = [
    "qa",
    "rag",
    "regression",
    "completions",
    "spans",
    "seq2seq",
    "cosent",
    "listwise",
    "chat",
    "rerank",
    "tag",
]
MARKS = {"classify": [], **dict.fromkeys(EXHAUSTIVE, pytest.mark.exhaustive)}
PARAMS = [pytest.param(name, marks=MARKS.get(name, pytest.mark.system)) for name in CASES]


def about(scores):
    return {name: pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for name, x in scores.items()}


@pytest.fixture(scope="module", params=PARAMS)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def data(labelled, case):
    return labelled / CASES[case][1]


@pytest.fixture(scope="module")
def plain(labelled, case, data, tmp_path_factory):
    settings = {"eval.data": data, "checkpoint.every": 7, "out": tmp_path_factory.mktemp(case)}
    return ml.run(tiny_config(labelled, case, SGD | settings))


def test_layout_packing_and_a_resume_elsewhere_do_not_change_the_run(labelled, case, plain, tmp_path):
    settings = {"out": tmp_path}
    state = ml.run(tiny_config(labelled, case, SGD | SPLIT | settings), stop_after=9).state
    assert share_on_fullest_device((state.model, state.optimizer_state)) < 0.35
    ml.resume(
        tmp_path, set={"execution.mesh": "data=1", "execution.microbatches": 1, "execution.packing": True}
    )

    actual, expected = (read_rows(out / "metrics.jsonl") for out in (tmp_path, plain.out))
    assert actual[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert actual[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-4)
    np.testing.assert_allclose(losses(tmp_path), losses(plain.out), rtol=1e-4)
    np.testing.assert_array_equal(column(actual, "tokens"), column(expected, "tokens"))
    assert set(column(actual, "examples")) == {13}
    assert actual[0]["fill"] < expected[0]["fill"] or case in ("lm", "spans"), "nothing was packed"
    if case == "rag":
        assert actual[-1]["average_loss"] == pytest.approx(expected[-1]["average_loss"], rel=1e-4)


def test_a_resume_is_bit_identical(plain, tmp_path):
    copy = shutil.copytree(plain.out, tmp_path / "copy")
    ml.resume(f"{copy}@7")
    np.testing.assert_array_equal(losses(copy), losses(plain.out))
    assert exported(copy) == exported(plain.out)


def test_the_export_scores_as_the_run_did_on_any_mesh_and_batch(case, data, plain):
    settings = (
        {"task.reference": plain.out / "base"} if case == "dpo" else {}
    )  # It began from random weights.
    scores = ml.evaluate(plain.out / "export", data, mesh="data=2,tensor=2", batch=7, set=settings)
    expected = {key: value for key, value in plain.scores["eval"].items() if key not in ("step", "dataset")}
    assert scores == about(expected)
    assert scores["queries" if case == "listwise" else "examples"] == RECORDS or case in ("lm", "spans")


def test_an_example_is_predicted_the_same_alone_and_packed(case, data, plain):
    if case in ("lm", "spans"):
        data = data.with_name("prompts.jsonl")
    options = {"max_new_tokens": 4, "devices": 1}
    together, alone = (ml.predict(plain.out, data, batch=batch, **options) for batch in (13, 1))
    assert len(together) == RECORDS
    is_numeric = case == "regression" or CASES[case][0] in ("embed", "rerank")
    for a, b in zip(together, alone, strict=True):
        assert a["prediction"] == (
            pytest.approx(b["prediction"], abs=1e-5) if is_numeric else b["prediction"]
        )
        assert a.get("passages") == b.get("passages")
        assert a.get("score") == pytest.approx(b.get("score"), abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["qa", "translate"], indirect=True)
def test_two_processes_score_and_predict_as_one_does(case, data, plain):
    """`qa` gathers logits, and `translate` searches with beams."""
    for command, function in (("eval", ml.evaluate), ("predict", ml.predict)):
        out = plain.out / f"{command}.json"
        flags = ["--data", data, "--devices", 4, "--batch", 7, "--out", out]
        status, output = finish(spawn("launch", "-n", 2, "--", command, plain.out, *flags))
        assert status == 0, output
        expected = function(plain.out, data, devices=1)
        if command == "eval":
            assert json.loads(out.read_text()) == about(expected)
        else:
            assert [row["prediction"] for row in read_rows(out)] == [row["prediction"] for row in expected]
