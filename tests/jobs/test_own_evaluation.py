"""Held-out scores, the best checkpoint and early stopping, for a model of one's own."""

import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import scipy.special
from helpers import free_port, read_rows, status_of

import meshloom as ml


def examples(count, *, seed, slope):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, 4), np.float32)
    weight = np.float32(1 + np.arange(count) % 3)  # Unequal, so that a mean of means would show.
    return {"x": x, "y": slope * x.sum(axis=1), "weight": weight}


@dataclass(frozen=True)
class Line:
    """It learns a slope of 2, and so passes the held-out slope of 1 on its way."""

    def init(self, key):
        return {"slope": ml.Param(jnp.zeros(4), ("mlp",))}

    def optimizer(self):
        return optax.sgd(0.05)

    def batch(self, step, *, size, seed):
        return examples(size, seed=step, slope=2)

    def eval_data(self):
        return {"near": examples(37, seed=1000, slope=1), "far": examples(3, seed=1001, slope=5)}

    def loss(self, model, batch, ctx):
        errors = batch["x"] @ ctx.weight(model["slope"]) - batch["y"]
        errors += 0.01 * ctx.is_training
        return {
            "squared": ml.Loss((errors**2 * batch["weight"]).sum(), batch["weight"].sum()),
            "close": ml.Mean((abs(errors) < 1).sum(), jnp.int32(len(errors))),
            "nothing": ml.Mean(jnp.zeros(()), jnp.zeros(())),
        }


def in_numpy(slope, data):
    errors = data["x"] @ np.float64(slope) - data["y"]
    loss = np.average(errors**2, weights=data["weight"])
    return {"loss": loss, "squared": loss, "close": np.mean(abs(errors) < 1)}


def with_eval_data(data):
    return type("Other", (Line,), {"eval_data": data and (lambda self: data())})()


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "data=1", "set": {"eval.batch": 37}},
        {"mesh": "data=2,fsdp=2,tensor=2", "microbatches": 2, "set": {"eval.batch": 13}},
    ],
)
def test_each_row_counts_once_whatever_the_mesh_and_the_batch(options):
    loop = ml.Loop(ml.recipe(Line(), steps=3, batch=16, **options))
    slope = list(loop)[-1].state.model["slope"].value
    scores = loop.evaluate()
    assert list(scores) == ["near", "far"]
    for name, data in Line().eval_data().items():
        assert scores[name].pop("nothing") is None
        assert scores[name] == pytest.approx(in_numpy(slope, data), rel=1e-5)


@pytest.mark.parametrize("mesh", ["data=4", pytest.param("data=1", marks=pytest.mark.exhaustive)])
def test_a_loss_that_couples_rows_sees_the_same_batches_on_any_mesh(mesh):
    class Contrastive(Line):
        def loss(self, model, batch, ctx):
            similarities = batch["x"] @ batch["x"].T
            return ml.Loss(-jnp.trace(jax.nn.log_softmax(similarities)), jnp.float32(len(similarities)))

    scores = ml.Loop(ml.recipe(Contrastive(), mesh=mesh, set={"eval.batch": 10})).evaluate()
    batches = np.split(Line().eval_data()["near"]["x"], [10, 20, 30])
    total = sum(-np.trace(scipy.special.log_softmax(x @ x.T, axis=1)) for x in batches)
    assert scores["near"]["loss"] == pytest.approx(total / 37, rel=1e-5)


def test_a_run_stops_early_across_a_resume_and_exports_its_best(tmp_path):
    settings = {"eval.patience": 3, "checkpoint.keep": 1, "eval.at_start": True, "checkpoint.best": "squared"}
    config = ml.recipe(Line(), steps=100, batch=16, eval_every=2, mesh="data=2", out=tmp_path, set=settings)
    slopes = {step.number: np.array(step.state.model["slope"].value) for step in ml.Loop(config)}
    expected = {n: in_numpy(slopes[n], Line().eval_data()["near"])["loss"] for n in range(2, 101, 2)}
    best = min(expected, key=expected.get)
    assert 2 < best < 50

    assert ml.run(config, stop_after=best + 3).status == "paused"
    result = ml.resume(tmp_path, problem=Line(), set={"execution.mesh": "data=4"})
    status = status_of(tmp_path)
    assert (status["status"], status["step"], status["exported_step"]) == ("finished", best + 6, best)
    assert result.scores["near"]["loss"] == pytest.approx(expected[best], rel=1e-3)
    exported = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")
    np.testing.assert_allclose(exported["slope"], slopes[best], rtol=1e-5)
    rows = read_rows(tmp_path / "eval.jsonl")
    assert [row["step"] for row in rows if row["dataset"] == "far"] == list(range(0, best + 7, 2))
    assert "near" in ml.report([tmp_path]).read_text()


@pytest.mark.system
def test_two_processes_count_each_row_once_and_stop_at_the_same_step(tmp_path):
    program = """
import runpy, sys, meshloom as ml
Line = runpy.run_path(sys.argv[2])["Line"]
ml.run(ml.recipe(Line(), steps=100, batch=16, mesh="data=2", out=sys.argv[1], set={"eval.patience": 1}))
"""
    command = [sys.executable, "-c", program, tmp_path, __file__]
    job = os.environ | {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}",
        "JAX_NUM_PROCESSES": "2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with subprocess.Popen(command, env=job | {"JAX_PROCESS_ID": "1"}) as second:
        subprocess.run(command, env=job | {"JAX_PROCESS_ID": "0"}, check=True, timeout=240)
    status = status_of(tmp_path)
    assert (second.returncode, status["step"]) == (0, status["exported_step"] + 5)
    slope = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")["slope"]
    near, far = [row for row in read_rows(tmp_path / "eval.jsonl") if row["step"] == status["exported_step"]]
    for row in (near, far):
        expected = in_numpy(slope, Line().eval_data()[row["dataset"]])
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_one_dataset_is_scored_twenty_times_or_until_a_metric_reaches_its_target(tmp_path):
    problem = with_eval_data(lambda: examples(50, seed=1000, slope=2))
    settings = {"eval.stop_at": "close=0.9", "checkpoint.best": "eval/close"}
    rows = []
    ml.run(ml.recipe(problem, steps=80, devices=1, out=tmp_path, set=settings), on_eval=rows.append)
    assert [row["step"] for row in rows] == list(range(4, status_of(tmp_path)["step"] + 1, 4))
    assert rows[-2]["close"] < 0.9 <= rows[-1]["close"]


def test_a_term_of_the_loss_reaches_its_target_from_above(tmp_path):
    config = ml.recipe(Line(), steps=40, devices=1, out=tmp_path, set={"eval.stop_at": "far/squared=30"})
    rows = []
    ml.run(config, on_eval=rows.append)
    *before, last = [row["squared"] for row in rows if row["dataset"] == "far"]
    assert min(before) > 30 >= last


def test_max_examples_scores_a_sample_from_all_over_the_data():
    def numbered():
        return {"x": np.zeros((20, 4)), "y": np.sqrt(2.0 ** np.arange(20)), "weight": np.ones(20)}

    config = ml.recipe(with_eval_data(numbered), devices=1, set={"eval.max_examples": 5})
    chosen = round(ml.Loop(config).evaluate()["eval"]["loss"] * 5)  # A bit for each row.
    assert (chosen.bit_count(), chosen > 0b11111) == (5, True)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (None, {"eval.patience": 2}, r"eval.patience needs held-out data. Give Other a method eval_data\(\)"),
        (Line().eval_data, {"eval.data": "dev.csv"}, "eval.data would do nothing"),
        (Line().eval_data, {"checkpoint.best": "clos"}, "Did you mean 'close'"),
        (Line().eval_data, {"eval.stop_at": "nearr/loss=1"}, "Did you mean 'near/loss'"),
        (lambda: {"x": np.zeros((5, 4))}, {}, r"must give arrays as a batch has them, .*'x': \(32, 4\)"),
        (dict, {}, "must give arrays as a batch has them"),
        (lambda: examples(0, seed=0, slope=1), {}, "one or more"),
        (lambda: examples(5, seed=0, slope=1) | {"y": np.zeros(4)}, {}, r"y has the shape \(4,\)"),
        (lambda: {"a/b": examples(5, seed=0, slope=1)}, {}, "calls a dataset 'a/b'"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_before_the_first_step(data, settings, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Loop(ml.recipe(with_eval_data(data), devices=1, set=settings))


def test_rows_that_the_loss_cannot_take_fail_before_the_first_step():
    problem = with_eval_data(lambda: examples(5, seed=0, slope=1) | {"x": np.zeros((5, 3))})
    with pytest.raises(TypeError, match="dot_general") as caught:
        ml.Loop(ml.recipe(problem, devices=1))
    assert "dataset eval" in caught.value.__notes__[-1]


def test_a_loss_whose_rows_must_divide_is_told_so_before_the_first_step():
    class ByHand(Line):
        def loss(self, model, batch, ctx):
            rows = jax.P(ctx.layout.axes_of("batch"))
            split = jax.shard_map(jnp.square, mesh=ctx.layout.device_mesh, in_specs=rows, out_specs=rows)
            return super().loss(model, batch | {"x": split(batch["x"])}, ctx)

    with pytest.raises(ValueError, match="shard_map") as caught:
        ml.Loop(ml.recipe(ByHand(), mesh="data=2"))
    assert "5 rows of the held-out dataset near. If it needs a multiple of 2" in caught.value.__notes__[-1]


def test_without_held_out_data_a_notice_says_that_there_is_no_best(caplog):
    ml.Loop(ml.recipe(with_eval_data(None), devices=1, set={"checkpoint.export": "best"}))
    assert "The last step is exported" in caplog.text


def test_the_rows_are_split_over_the_devices():
    shardings = []

    class Watched(Line):
        def loss(self, model, batch, ctx):
            jax.debug.inspect_array_sharding(batch["x"], callback=shardings.append)
            return super().loss(model, batch, ctx)

    ml.Loop(ml.recipe(Watched(), mesh="data=4")).evaluate()
    assert {sharding.shard_shape((8, 4)) for sharding in shardings} == {(2, 4)}
