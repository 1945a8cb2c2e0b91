"""Promise 15: with --exact, the same bits on any number of data-parallel devices, and after any resume."""

import json
import logging
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    column,
    exported,
    finish,
    losses,
    read_rows,
    share_on_fullest_device,
    small_config,
    small_flags,
    spawn,
)
from labelled import CASES, EXPERTS, tiny_config
from small_problems import WithOptax, Words, exact_config

import meshloom as ml
from meshloom.jobs import built_in_job, exact
from meshloom.jobs.task_job import open_job
from meshloom.mesh.param import named_arrays
from meshloom.training.exact import update

EXACT = {"train.exact": True, "train.exact_groups": 3}
TIMED = ("time", "tokens_per_second", "mfu", "peak_memory_bytes")


@pytest.fixture
def in_parts(monkeypatch):
    """As a large model is updated."""
    monkeypatch.setattr(update, "_LEAST_PART", 0)


def trained(config):
    """Every step's metrics, and the last state on the host."""
    loop = ml.Loop(config)
    return [step.metrics for step in loop], jax.tree.map(np.asarray, named_arrays(loop.state))


def assert_same_bits(actual, expected):
    assert actual[0] == expected[0]
    assert {path: x.tobytes() for path, x in actual[1].items()} == {
        path: x.tobytes() for path, x in expected[1].items()
    }


def assert_same_runs(actual, expected):
    for name in ("metrics", "eval"):
        ours, theirs = (
            [
                {key: x for key, x in row.items() if key not in TIMED}
                for row in read_rows(out / f"{name}.jsonl")
            ]
            for out in (actual, expected)
        )
        assert ours == theirs != []
    assert exported(actual) == exported(expected)


@pytest.fixture(scope="module")
def on_one_device():
    return trained(exact_config(steps=100, lr=0.02))


@pytest.mark.parametrize(
    "settings",
    [
        {"execution.mesh": "data=3", "execution.microbatches": 2},
        pytest.param({"execution.mesh": "data=2,fsdp=2"}, marks=pytest.mark.exhaustive),
        pytest.param({"execution.mesh": "data=7"}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda settings: settings["execution.mesh"],
)
def test_a_hundred_steps_have_the_same_bits(on_one_device, settings):
    assert_same_bits(trained(exact_config(steps=100, lr=0.02, settings=settings)), on_one_device)


def test_it_is_the_ordinary_run_up_to_rounding(on_one_device):
    metrics, _ = trained(exact_config(steps=100, lr=0.02, exact=False))
    for key in ("loss", "grad_norm", "words", "size"):
        np.testing.assert_allclose(column(on_one_device[0], key)[:20], column(metrics, key)[:20], rtol=1e-4)
    assert metrics != on_one_device[0]


@pytest.mark.system
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        ("muon", "float32"),
        ("adafactor", "bfloat16"),
        *(
            pytest.param(name, "float32", marks=pytest.mark.exhaustive)
            for name in ("adamw", "adam", "lamb", "sgd")
        ),
        pytest.param("adamw", "float16", marks=pytest.mark.exhaustive),
    ],
)
def test_each_optimizer_gives_the_same_bits_under_fsdp_and_the_ordinary_update(in_parts, optimizer, dtype):
    options = {"optimizer": optimizer, "lr": 0.01, "settings": {"optimizer.clip": 0.5}}
    if optimizer == "adafactor":
        options["settings"]["optimizer.min_factored_size"] = 8
    whole = trained(exact_config(dtype=dtype, **options))
    assert_same_bits(trained(exact_config("fsdp=2", dtype=dtype, **options)), whole)
    _, ours = whole if dtype == "float32" else trained(exact_config(**options))
    _, ordinary = trained(exact_config(exact=False, **options))
    for path, x in ordinary.items():
        np.testing.assert_allclose(ours[path], x, rtol=1e-3, atol=1e-5, err_msg=path)


@pytest.mark.system
def test_an_optimizer_of_the_users_sees_all_the_weights_at_once(in_parts):
    whole = trained(exact_config(problem=WithOptax()))
    assert_same_bits(trained(exact_config("fsdp=2", problem=WithOptax())), whole)
    _, ordinary = trained(exact_config(problem=WithOptax(), exact=False))
    for path, x in ordinary.items():
        np.testing.assert_allclose(whole[1][path], x, rtol=1e-3, atol=1e-7, err_msg=path)


@pytest.mark.system
def test_each_replica_computes_its_own_groups_and_fsdp_splits_the_state():
    job = open_job(exact_config("fsdp=4"))
    trainer = job.trainer()
    rounds = trainer.feed([job.batches[0]]).rounds
    groups = [group["number"] for each in rounds for group in each.groups.values()]
    assert np.concatenate(groups).tolist() == list(range(23))
    assert [device.id for group in groups for device in group.devices()] == [0, 1, 2, 3] * 2
    state = next(trainer.steps(job.initial_state(), job.batches, until=1)).state
    assert share_on_fullest_device((state.model, state.optimizer_state)) < 0.26


def test_a_gradient_is_kept_however_small_it_is_beside_its_neighbours():
    config = exact_config("data=2", {"optimizer.epsilon": 1e-30}, problem=Words(rare_scale=1e-14), steps=1)
    moments = [
        trained(config.override(each))[1]["optimizer_state.0.mu.table"]
        for each in ({}, {"train.exact": False, "execution.mesh": "data=1"})
    ]
    assert 0 < np.abs(moments[0][0]).max() < 1e-12 * np.abs(moments[0]).max()
    np.testing.assert_allclose(moments[0][0], moments[1][0], rtol=1e-4)


@pytest.mark.system
@pytest.mark.parametrize(
    ("settings", "skipped"),
    [
        ({"train.inject_nan": 2, "train.skip": 3}, [False, True, True]),
        # Only the matrices decay, and so overflow. No part of the weights may change.
        ({"optimizer.weight_decay": 1e38, "optimizer.lr": 100, "optimizer.warmup": 0}, [True] * 3),
    ],
)
def test_a_step_that_is_not_finite_is_skipped_whole(in_parts, settings, skipped):
    loop = ml.Loop(exact_config("fsdp=2", settings, steps=3))
    states = [jax.tree.map(np.array, (loop.state.model, loop.state.optimizer_state))]
    for step, is_skipped in zip(loop, skipped, strict=True):
        states.append(jax.tree.map(np.array, (step.state.model, step.state.optimizer_state)))
        is_unchanged = jax.tree.all(jax.tree.map(np.array_equal, *states[-2:]))
        assert step.metrics["skipped"] == is_unchanged == is_skipped


@pytest.mark.system
@pytest.mark.parametrize(
    "case",
    [case if case == "embed" else pytest.param(case, marks=pytest.mark.exhaustive) for case in CASES],
)
def test_a_recipe_has_the_same_bits_across_a_resume_and_is_the_ordinary_run(labelled, tmp_path, case):
    settings = EXACT | {"train.steps": 6, "eval.data": labelled / CASES[case][1], "eval.every": 3}
    config = tiny_config(labelled, case, settings | {"optimizer.name": "sgd", "optimizer.lr": 0.02})
    unbroken = ml.run(config.override({"out": tmp_path / "unbroken"})).out
    ml.run(config.override({"out": tmp_path / "moved", "execution.mesh": "fsdp=2"}), stop_after=3)
    assert_same_runs(ml.resume(tmp_path / "moved", set={"execution.mesh": "data=1"}).out, unbroken)
    ordinary, _ = trained(config.override({"train.exact": False}))
    for key in ("loss", "grad_norm", "tokens", "examples"):
        ours = column(read_rows(unbroken / "metrics.jsonl"), key)
        np.testing.assert_allclose(ours, column(ordinary, key), rtol=1e-4)


@pytest.mark.system
def test_a_run_stops_early_at_the_same_step_with_the_same_best_weights(tmp_path):
    settings = {"eval.every": 2, "eval.patience": 2, "train.exact_groups": 2}
    elsewhere = {"execution.mesh": "data=2", "execution.steps_per_dispatch": 2, "out": tmp_path / "two"}
    config = exact_config(settings=settings, steps=60, lr=0.3, out=tmp_path / "one")
    one, two = (ml.run(config.override(each)) for each in ({}, elsewhere))
    assert one.scores["eval"]["step"] < one.metrics["step"] < 60
    assert_same_runs(two.out, one.out)


@pytest.mark.system
def test_the_reference_of_dpo_does_not_depend_on_the_length_of_the_run(labelled, monkeypatch):
    monkeypatch.setattr(built_in_job, "_REFERENCE_STEPS", 2)

    def reference(settings):
        job = open_job(tiny_config(labelled, "dpo", EXACT | {"train.batch": 8} | settings))
        job.prepare()
        return job.train.dataset.examples.reference

    short, long = reference({"train.steps": 1}), reference({"train.steps": 20, "eval.batch": 5})
    is_known = ~np.isnan(short[:, 0])
    assert (is_known.sum(), np.isnan(long).sum()) == (16, 0)
    np.testing.assert_array_equal(short[is_known], long[is_known])


@dataclass(frozen=True)
class Centred(Words):
    def loss(self, model, batch, ctx):
        x = model["table"].value[batch["word"]]
        return ml.Loss(jnp.square(x - x.mean(axis=0, keepdims=True)).sum(), jnp.float32(len(x)))


@pytest.mark.parametrize("problem", [Words(), Centred()], ids=["alone", "coupled"])
def test_a_loss_of_the_users_that_groups_would_change_gets_a_warning(problem, caplog):
    ml.Loop(exact_config(problem=problem))
    assert ("COUPLES ROWS" in caplog.text) == isinstance(problem, Centred)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("recipe", "size", "optimizer"),
    [
        ("bert-pretrain", "tiny", "lamb"),
        ("lm", "tiny", "muon"),
        ("t5-pretrain", "tiny", "adafactor"),
        ("lm", "mixtral-tiny", "adamw"),
    ],
)
def test_threads_change_no_bit_of_a_run_that_is_large_enough_to_be_shared_out(
    tmp_path, recipe, size, optimizer
):
    flags = f"--size {size} --exact --optimizer {optimizer} --steps 3 --batch 8"
    flags += " --length 256 --set model.positions=256"
    for threads in (1, 2, 21):
        env = {"PJRT_NPROC": str(threads), "XLA_FLAGS": "", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        status, output = finish(
            spawn("train", recipe, *flags.split(), "--out", tmp_path / str(threads), env=env)
        )
        assert status == 0, output
        assert_same_runs(tmp_path / str(threads), tmp_path / "1")


@pytest.mark.exhaustive
@pytest.mark.parametrize("replica", ["tensor=2", "sequence=2", "stage=2"])
def test_replicas_of_several_devices_have_the_same_bits(in_parts, corpus, replica):
    settings = EXACT | {"train.steps": 4, "train.freeze": "layer.0", "train.dtype": "bfloat16"}
    meshes = (replica, f"data=2,fsdp=2,{replica}")
    one, four = (trained(small_config(corpus, settings | {"execution.mesh": mesh})) for mesh in meshes)
    assert_same_bits(four, one)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mesh", "alone", "dtype"),
    [
        ("data=3", "data=1", "float32"),
        ("fsdp=2,expert=2", "expert=2", "float32"),
        ("data=2,expert=2", "expert=2", "bfloat16"),
        ("data=2,expert=2,tensor=2", "expert=2,tensor=2", "float32"),
    ],
)
def test_experts_have_the_same_bits_for_a_hundred_steps(labelled, mesh, alone, dtype):
    config = tiny_config(
        labelled, "completions", EXACT | {"train.steps": 100, "train.dtype": dtype}, set=EXPERTS
    )
    expected = trained(config.override({"execution.mesh": alone}))
    assert_same_bits(trained(config.override({"execution.mesh": mesh})), expected)
    if dtype == "float32":
        ordinary, _ = trained(config.override({"train.exact": False}))
        for key in ("loss", "balance_loss", "router_z_loss", "grad_norm", "tokens"):
            np.testing.assert_allclose(column(expected[0], key)[:8], column(ordinary, key)[:8], rtol=1e-4)


@pytest.mark.exhaustive
def test_experts_in_two_processes_have_the_bits_of_one(labelled, tmp_path):
    settings = EXACT | {
        "train.steps": 6,
        "eval.data": labelled / "prompts.jsonl",
        "execution.mesh": "expert=2",
    }
    config = tiny_config(labelled, "completions", settings, set=EXPERTS)
    unbroken = ml.run(config.override({"out": tmp_path / "unbroken"})).out
    ml.run(config.override({"out": tmp_path / "moved"}), stop_after=3)
    status, output = finish(spawn("launch", "-n", 2, "--", "resume", tmp_path / "moved"))
    assert status == 0, output
    assert_same_runs(tmp_path / "moved", unbroken)


@pytest.mark.system
@pytest.mark.parametrize(
    ("mesh", "alone"),
    [
        ("fsdp=2", "data=1"),
        pytest.param("data=4", "data=1", marks=pytest.mark.exhaustive),
        pytest.param("tensor=2", "tensor=2", marks=pytest.mark.exhaustive),
        pytest.param("data=2,tensor=2", "tensor=2", marks=pytest.mark.exhaustive),
        pytest.param("stage=2,fsdp=2", "stage=2", marks=pytest.mark.exhaustive),
    ],
)
def test_two_processes_have_the_bits_of_one(corpus, tmp_path, mesh, alone):
    settings = EXACT | {"train.steps": 4, "train.dtype": "bfloat16", "eval.data": corpus.text}
    settings |= {"train.exact_groups": 2 if mesh == "data=4" else 3}  # The second process then has no group.
    flags = small_flags(corpus, settings | {"execution.mesh": mesh})
    launched = spawn("launch", "-n", 2, "--", "train", *flags, "--out", tmp_path / "two")
    one = ml.run(small_config(corpus, settings | {"execution.mesh": alone, "out": tmp_path / "one"}))
    status, output = finish(launched)
    assert status == 0, output
    assert_same_runs(tmp_path / "two", one.out)


def test_no_group_depends_on_the_mesh_or_on_the_length_of_the_run(corpus):
    def groups(settings):
        batch = open_job(small_config(corpus, EXACT | settings)).batches[1]
        return [batch.read(number) for number in range(batch.count)]

    others = {"execution.mesh": "data=2,fsdp=2", "execution.microbatches": 4, "train.steps": 10**6}
    for ours, theirs in zip(groups({"train.steps": 2}), groups(others), strict=True):
        assert ours.max_fills == theirs.max_fills
        jax.tree.map(np.testing.assert_array_equal, ours.arrays, theirs.arrays)


@pytest.fixture
def paused(tmp_path):
    return ml.run(exact_config(out=tmp_path, settings={"train.exact_groups": 2}), stop_after=2).out


def test_a_resume_that_would_change_the_bits_is_refused_unless_exactness_is_given_up(paused):
    for settings, cause in [
        ({"execution.mesh": "tensor=2"}, "a replica is tensor=2 here and one device there"),
        ({"execution.remat": "full"}, "execution.remat is full here and none there"),
        ({"train.exact_groups": 4}, "train.exact_groups is 4 here and 2 there"),
    ]:
        with pytest.raises(ml.InputError, match=f"{cause}.*--set train.exact=false"):
            ml.resume(paused, set=settings, problem=Words())
    with pytest.raises(ml.InputError, match="exact is False here and True there"):
        ml.run(exact_config(out=paused, exact=False))
    ml.resume(paused, set={"execution.mesh": "tensor=2", "train.exact": False}, problem=Words())
    assert len(losses(paused)) == 6
    assert "exactness" not in json.loads((paused / "config.json").read_text())


def test_a_resume_on_another_kind_of_machine_says_so(paused, monkeypatch, caplog):
    recorded = json.loads((paused / "config.json").read_text())["exactness"]["conditions"]
    assert recorded["jax"] == jax.__version__
    monkeypatch.setattr(exact, "_cpu_kind", lambda: "another")
    with caplog.at_level(logging.WARNING):
        ml.resume(paused, problem=Words(), stop_after=2)
    assert f"processor is another here, and was {recorded['processor']}" in caplog.text
    starts = [event for event in read_rows(paused / "events.jsonl") if "exactness" in event]
    assert [event["exactness"]["conditions"]["processor"] for event in starts] == [
        recorded["processor"],
        "another",
    ]


@pytest.mark.parametrize(
    "settings",
    [{"checkpoint.dtype": "bfloat16"}, {"train.fused_dropout": True}, {"execution.compile": False}],
)
def test_settings_that_lose_bits_are_refused(corpus, settings):
    with pytest.raises(ml.InputError, match=next(iter(settings))):
        small_config(corpus, EXACT | settings)
