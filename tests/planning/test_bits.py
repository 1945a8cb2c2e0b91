"""Fingerprints, `verify --exact`, `verify DIR` and `explain --exact`."""

import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import read_rows, small_config
from small_problems import Words, exact_config

import meshloom as ml
from meshloom.cli.main import main
from meshloom.mesh.param import named_arrays, with_arrays
from meshloom.training.exact import update
from meshloom.training.exact.fingerprint import as_text, hashes_of
from meshloom.training.exact.gradient import Gradient

TOY = ["toy", "--exact", "--set", "model.hidden_even=8", "--set", "model.hidden_odd=8", "--batch", "7"]


def numpy_fingerprint(x):
    def mix(bits, number):
        bits = (bits + (number + 1) * 0x9E3779B9) % 2**32
        bits = (bits ^ bits >> 16) * 0x7FEB352D % 2**32
        bits = (bits ^ bits >> 15) * 0x846CA68B % 2**32
        return bits ^ bits >> 16

    first = second = 0
    for index, bits in np.ndenumerate(x.view(np.uint32)):
        place = 0
        for each in index:
            place = mix(place, each)
        first += mix(place, int(bits))
        second += mix(mix(place, int(bits)), place)
    return f"{first % 2**32:08x}{second % 2**32:08x}"


def test_a_fingerprint_leaves_out_the_layout_and_its_padding_and_shows_one_bit():
    state = ml.Loop(exact_config("fsdp=2,tensor=2")).state
    padded = state.model["table"].value
    assert (padded.shape, padded.addressable_shards[0].data.shape) == ((12, 12), (6, 6))
    found = as_text(hashes_of(state))
    assert set(found) == set(named_arrays(state))
    assert found["model.table"] == numpy_fingerprint(np.asarray(padded)[:11])
    flipped = np.array(padded)
    flipped.view(np.uint32)[3, 4] ^= 1
    changed = as_text(hashes_of(with_arrays(state, {"model.table": flipped})))
    assert [path for path in found if changed[path] != found[path]] == ["model.table"]


def break_replica(monkeypatch, number, *, at_step):
    """It gets one weight's gradient slightly wrong."""
    sound = Gradient._in_second_pass

    def faulty(self, layout, state, *others):
        grads, metrics = sound(self, layout, state, *others)
        if layout.open()[0].id != number:
            return grads, metrics
        factor = jnp.where(state.step + 1 == at_step, 1.001, 1)
        return grads | {"up": optax.tree.scale(factor, grads["up"])}, metrics

    monkeypatch.setattr(Gradient, "_in_second_pass", faulty)


@pytest.mark.system
def test_verify_compares_bits_and_finds_a_device_that_computes_wrongly(monkeypatch):
    config = exact_config(settings={"train.exact_groups": 2}, dtype="bfloat16")
    break_replica(monkeypatch, 1, at_step=3)
    report = ml.verify(config, ["data=2"], steps=4)
    assert (report["same"], report["reference"], report["first_difference"]) == (
        False,
        "data=1",
        "model.up at step 3",
    )
    assert report["layouts"][0]["tensors"] == [
        "model.up",
        "optimizer_state.0.mu.up",
        "optimizer_state.0.nu.up",
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """It went back from step 4 to 2, changed its rate and its length there, and lost that checkpoint."""
    settings = {"train.exact_groups": 2, "train.fingerprint_steps": True, "checkpoint.keep": 9}
    out = tmp_path_factory.mktemp("exact")
    ml.run(exact_config(settings=settings, out=out, checkpoint_every=1, steps=4))
    ml.resume(f"{out}@2", set={"optimizer.lr": 0.01, "train.steps": 5}, problem=Words())
    for step in (2, 3, 4):
        shutil.rmtree(out / f"checkpoints/{step}")
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_checkpoints_and_steps_log_their_fingerprints(finished):
    rows = read_rows(finished / "metrics.jsonl")
    assert len({row["fingerprint"] for row in rows}) == 5
    assert [row["step"] for row in read_rows(finished / "fingerprints.jsonl")] == [1, 2, 3, 4, 5]
    record = json.loads((finished / "checkpoints/5/checkpoint.json").read_text())
    *_, event = (each for each in read_rows(finished / "events.jsonl") if each["event"] == "fingerprint")
    assert record["metrics"]["fingerprint"] == event["fingerprint"] == rows[-1]["fingerprint"]


def test_a_replay_takes_each_step_with_the_settings_that_it_had_and_writes_nothing(finished):
    files = {path: path.stat().st_mtime_ns for path in finished.rglob("*")}
    report = ml.replay(finished, problem=Words())
    assert (report["same"], report["from"], report["to"]) == (True, 1, 5)
    assert report["fingerprint"] == read_rows(finished / "metrics.jsonl")[-1]["fingerprint"]
    assert files == {path: path.stat().st_mtime_ns for path in finished.rglob("*")}


@pytest.mark.system
@pytest.mark.parametrize(
    ("has_every_step", "first", "tensors_step"), [(True, "model.up at step 3", 3), (False, " at step 3", 5)]
)
def test_a_replay_names_the_first_step_and_tensor_that_differ(
    copy, monkeypatch, has_every_step, first, tensors_step
):
    if not has_every_step:
        (copy / "fingerprints.jsonl").unlink()
    break_replica(monkeypatch, 1, at_step=3)
    report = ml.replay(copy, problem=Words(), set={"execution.mesh": "fsdp=2"})
    assert not report["same"]
    assert report["first_difference"].endswith(first)
    assert (report["first_step"], report["tensors_step"]) == (3, tensors_step)


def test_a_replay_refuses_another_model_and_a_run_that_has_lost_its_events(copy):
    with pytest.raises(ml.InputError, match=r"model.rare_scale is 2.0 here and 1.0 there"):
        ml.replay(copy, problem=Words(rare_scale=2.0))
    (copy / "events.jsonl").unlink()
    with pytest.raises(ml.InputError, match="lacks the start that took step 5"):
        ml.replay(copy, problem=Words())


@pytest.mark.exhaustive
def test_a_replay_needs_only_the_training_data_wherever_that_is(corpus, tmp_path):
    train, held_out = (shutil.copy(corpus.text, tmp_path / name) for name in ("train.txt", "held-out.txt"))
    settings = {"data.paths": train, "eval.data": held_out, "eval.patience": 1, "out": tmp_path / "run"}
    ml.run(small_config(corpus, settings | {"train.exact": True, "train.steps": 2}))
    train.unlink()
    held_out.unlink()
    assert main(["verify", str(tmp_path / "run"), "--data", str(corpus.text)]) == 0


@pytest.mark.system
def test_the_commands(tmp_path, capsys):
    def meshloom(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    status, text = meshloom("verify", *TOY, "--mesh", "data=1", "--mesh", "data=2")
    assert (status, "the same bits, up to step 5. Groups in a step: 7." in text) == (0, True), text
    assert meshloom("train", *TOY, "--mesh", "data=2", "--steps", 3, "--out", tmp_path)[0] == 0
    status, text = meshloom("verify", tmp_path)
    assert (status, "follows from the run's start, bit for bit" in text) == (0, True), text

    log = tmp_path / "metrics.jsonl"
    rows = read_rows(log)
    rows[1]["loss"] = float(np.nextafter(np.float32(rows[1]["loss"]), np.float32(0)))
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, text = meshloom("verify", tmp_path)
    assert (status, "the loss at step 2" in text) == (1, True), text

    ordinary = ["--set", "train.exact=false", "--set", "checkpoint.dtype=bfloat16"]
    assert meshloom("resume", tmp_path, "--steps", 4, "--mesh", "data=1", *ordinary)[0] == 0
    for arguments, message in [
        ([tmp_path], "Step 4 of the run"),
        ([f"{tmp_path}@3", "--lr", 1], "Leave out --lr"),
        ([f"{tmp_path}@3", "--set", "execution.remat=full"], "the run's own execution.remat"),
        ([f"{tmp_path}@3", "--mesh", "tensor=2"], "Change only data and fsdp"),
        ([tmp_path / "nothing"], "is not a run"),
        (["nothing"], "Nor is there such a run"),
    ]:
        status, text = meshloom("verify", *arguments)
        assert (status, message in text) == (2, True), text


@pytest.mark.system
def test_explain_shows_what_fsdp_saves_and_what_replicas_send(monkeypatch):
    monkeypatch.setattr(update, "_LEAST_PART", 0)
    config = ml.recipes.lm(size="tiny", exact=True, batch=4, length=8, set={"train.exact_groups": 4})
    config = replace(config, model=replace(config.model, vocab=512))
    data, fsdp = (ml.explain(config.override({"execution.mesh": f"{axis}=4"})) for axis in ("data", "fsdp"))
    weights = data["parameter_bytes_per_device"]
    assert fsdp["parameter_bytes_per_device"] < 0.26 * weights
    assert fsdp["peak_bytes_per_device"] < data["peak_bytes_per_device"] - weights
    assert {(each["kind"], each["bytes"]) for each in data["collectives"]} == {
        ("all-to-all", weights),
        ("all-gather", weights),
    }
