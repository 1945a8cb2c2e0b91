"""`explain`, `plan` and `--mesh auto`."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import small_config
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.mesh.axes import parse_mesh
from meshloom.mesh.collectives import collectives
from meshloom.mesh.param import named_arrays
from meshloom.mesh.placement import as_params
from meshloom.mesh.tuning import TUNINGS
from meshloom.planning.search import with_planned_mesh
from meshloom.planning.sketch import sketch


def test_explain_counts_what_the_toy_must_hold_and_send(cli):
    flags = ["toy", "--mesh", "data=2,all=4", "--rules", "hidden_odd=all", "--microbatches", 4, "--batch", 32]
    report = json.loads(cli("explain", *flags, "--json")[1])
    weights = 2 * 16 * 128 + 2 * 128 * 128
    assert (report["parameters"], report["parameter_bytes_per_device"]) == (weights, weights)
    assert report["tensors"][1] == {
        "name": "dense.1",
        "shape": [128, 128],
        "dims": ["hidden_odd", "hidden_even"],
        "axes": ["all", None],
        "bytes_per_device": 128 * 128,
    }
    sent = {
        axis: [each for each in report["collectives"] if each["axis"] == axis] for axis in ("data", "all")
    }
    assert {(each["kind"], each["count"]) for each in sent["data"]} == {("all-reduce", 1)}
    assert sum(each["bytes"] for each in sent["data"]) == pytest.approx(weights, abs=16)
    # Each of 4 microbatches has 4 rows here. It sums hidden_even going forward and back, and then the output.
    assert sum(each["bytes"] for each in sent["all"]) == pytest.approx(4 * 4 * (2 * 128 + 16) * 4, abs=32)
    assert "Compiled by the cpu back end" in cli("explain", *flags)[1]


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("replica_groups={{0,1},{2,3},{4,5},{6,7}}", ("tensor",)),
        ("source_target_pairs={{0,2},{2,0}}", ("stage",)),
        ("replica_groups=[4,2]<=[2,4]T(1,0), use_global_device_ids=true", ("data",)),
        ("replica_groups=[2,4]<=[8], use_global_device_ids=true", ("stage", "tensor")),
        ("replica_groups=mesh['axis_0'=4,'axis_1'=2] {'axis_0'}, x", ("data", "stage")),
        ("replica_groups=mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}, x", ("data",)),
        ("replica_groups={}", ("data", "stage", "tensor")),
    ],
)
def test_a_collectives_axes_and_loops_are_read_from_each_of_xlas_notations(groups, axes):
    text = f"""%body (p: f32[]) -> f32[] {{
  %a = (bf16[3,5]{{1,0}}, f32[]) all-reduce(%x, %y), {groups}
}}
ENTRY %main () -> f32[] {{
  %w = f32[] while(%z), condition=%cond, body=%body, backend_config={{"known_trip_count":{{"n":"7"}}}}
}}"""
    found = collectives(text, parse_mesh("data=2,stage=2,tensor=2"))
    assert [(each.axes, each.bytes, times) for each, times in found.items()] == [(axes, 34, 7)]


@pytest.mark.parametrize("case", ["bert", "classify", "qa", "tag", "lm", "translate", "spans", "rag"])
def test_a_job_without_its_data_has_the_arrays_of_one_with_it(corpus, labelled, case):
    config = small_config(corpus) if case == "bert" else tiny_config(labelled, case)
    sketched, real = (work.usual_batches()[0].arrays for work in (sketch(config), task_job(config)))
    sketched, real = ({name: x.dtype for name, x in named_arrays(each).items()} for each in (sketched, real))
    assert sketched == real


@pytest.mark.parametrize(
    ("recipe", "size", "weights"),
    [
        ("lm", "xl", 1_557_611_200),
        ("t5_pretrain", "11b", 11_307_321_344),
        ("bert_pretrain", "base", 110_106_428),
    ],
)
def test_without_data_a_size_has_its_published_number_of_weights(recipe, size, weights):
    step = sketch(getattr(ml.recipes, recipe)(size=size))
    assert (
        sum(math.prod(p.shape) for p in as_params(step.layout, step.abstract_state().model).values())
        == weights
    )


def test_plan_ranks_what_fits_and_its_flags_say_so(cli):
    job = ["lm", "--size", "xl", "--hardware", "a100-40gb:8"]
    report = json.loads(cli("plan", *job, "--json", "--top", 100)[1])
    times = [each["step_seconds"] for each in report["layouts"]]
    assert times == sorted(times)
    assert times[0] > 6 * 1.5e9 * 512 * 1024 / (8 * 312e12)
    for each in report["layouts"]:
        sizes = parse_mesh(each["mesh"])
        assert (math.prod(sizes.values()), sizes["tensor"]) == (8, 1)  # There are 25 heads.
        assert 16 * 1.5e9 / 8 < each["peak_bytes_per_device"] <= report["usable_bytes_per_device"]
        assert (each["idle_seconds"] > 0) == (sizes["stage"] > 1)
        parts = sum(each[f"{part}_seconds"] for part in ("compute", "communication", "idle"))
        assert parts == pytest.approx(each["step_seconds"])
    best = report["layouts"][0]
    assert json.loads(cli("plan", *job, *best["flags"], "--json")[1])["layouts"] == [best]
    assert "estimates from published figures" in report["times"]


def test_plan_counts_the_activations_of_layers_that_this_machine_would_unroll(monkeypatch):
    config = ml.recipes.lm(size="small", batch=32, length=512, dtype="float32", devices=1)
    assert sketch(config).ctx.unroll
    [planned] = ml.plan(config, "h200:1")["layouts"]
    state = 3 * 124e6 * 4
    mlp = 32 * 512 * 12 * 3072 * 4  # The activation function's inputs.
    attention = 32 * 512 * 12 * 4 * 768 * 4  # Queries, keys, values and outputs.
    assert planned["peak_bytes_per_device"] > state + mlp + attention
    monkeypatch.setitem(TUNINGS, "cpu", replace(TUNINGS["cpu"], unrolled_layers=0))
    assert ml.plan(config, "h200:1")["layouts"] == [planned]


def test_plan_splits_experts_only_where_there_are_some():
    config = ml.recipes.lm(size="mixtral-8x7b", length=4096, batch=64)
    layouts = ml.plan(config, "h100:32", top=1000)["layouts"]
    assert {parse_mesh(each["mesh"])["expert"] for each in layouts} == {1, 2, 4, 8}
    assert all(each["peak_bytes_per_device"] > 16 * 46e9 / 32 for each in layouts)
    # The work follows the 12.9B active weights, and not all 46.7B.
    at_the_peak = 6 * 64 * 4096 / (32 * 989e12)
    assert 12.9e9 * at_the_peak < layouts[0]["compute_seconds"] < 46.7e9 * at_the_peak
    dense = ml.plan(ml.recipes.lm(size="llama-tiny"), "h100:4", top=1000)["layouts"]
    assert {parse_mesh(each["mesh"])["expert"] for each in dense} == {1}


@pytest.mark.system
def test_when_nothing_fits_plan_says_how_many_devices_would_do():
    config = ml.recipes.t5_pretrain(size="11b", optimizer="adamw")
    report = ml.plan(config, "v5e:2")
    assert (report["layouts"], report["devices_needed"] >= 16) == ([], True)  # 181 GB, at 16 on each.
    assert report["state_bytes"] == pytest.approx(12 * 11.3e9, rel=0.01)  # T5-11B's weights, and two moments.
    assert ml.plan(config, f"v5e:{report['devices_needed']}")["layouts"]
    with pytest.raises(ml.InputError, match=r"Unknown hardware 'h10'.*h100"):
        ml.plan(config, "h10:8")


def test_between_slices_plan_sends_only_data_and_at_the_networks_rate(cli):
    job = ["lm", "--size", "small", "--hardware", "tpu-v5e:32", "--json"]
    report = json.loads(cli("plan", *job, "--slices", 4, "--top", 1000)[1])
    assert {parse_mesh(each["mesh"])["data"] for each in report["layouts"]} == {4, 8, 16, 32}

    config = ml.recipes.lm(size="small", batch=32, mesh="data=32")
    (one,), (two,) = (ml.plan(config, "tpu-v5e:32", slices=slices)["layouts"] for slices in (1, 2))
    sent = one["communication_bytes"]
    # Each of a slice's 16 chips trades its share, and the ring inside the slice is a little shorter.
    slower = sent / 16 / 3.125e9 - 2 * sent * (1 / 16 - 1 / 32) / 90e9
    assert two["communication_seconds"] - one["communication_seconds"] == pytest.approx(slower)


def test_more_chips_than_a_pod_has_are_planned_as_slices(cli):
    job = ["lm", "--size", "tiny", "--batch", 1536, "--length", 64]
    output = cli("plan", *job, "--hardware", "tpu-v5e:768", "--mesh", "data=768")[1]
    assert "768 devices in 3 slices" in output
    assert "A step has 1,536 examples, at a length of 64." in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--slices 2", "describes --hardware"),
        ("--slices 2 --hardware h100:16", "Only TPUs"),
        ("--slices 3 --hardware v5e:16", "cannot be shared out"),
        ("--slices 0 --hardware v5e:16", "cannot be shared out"),
        ("--slices 1 --hardware v5e:512", "at most 256"),
        ("--slices 2 --hardware v5e:16 --mesh fsdp=16", "cannot span 2 TPU slices"),
    ],
)
def test_slices_that_cannot_be_are_refused(cli, flags, message):
    status, _, error = cli("plan", "lm", "--size", "tiny", *flags.split())
    assert (status, message in error) == (2, True), error


def test_an_auto_mesh_is_a_planned_one_of_the_devices_that_are_there(corpus):
    config = small_config(corpus, {"execution.mesh": "auto", "execution.devices": 2, "train.steps": 1})
    execution = with_planned_mesh(config).execution
    (best, *_) = ml.plan(config.override({"data.paths": (), "eval.data": ()}))["layouts"]
    assert (execution.mesh, execution.microbatches) == (best["mesh"], best["microbatches"])


def explained(mesh, **options):
    shape = {
        "model.layers": 8,
        "model.embed": 256,
        "model.heads": 4,
        "model.mlp": 1024,
        "model.positions": 4096,
    }
    config = ml.recipes.lm(size="tiny", mesh=mesh, set=shape, **options)
    return ml.explain(config), ml.plan(config)["layouts"][0]


@pytest.mark.exhaustive
def test_by_the_compilers_count_stages_hold_their_layers_and_sequence_its_part_of_the_activations():
    (whole, _), (split, _) = both = [
        explained(mesh, batch=1, length=4096) for mesh in ("data=1", "sequence=4")
    ]
    assert split["temporary_bytes_per_device"] <= 0.4 * whole["temporary_bytes_per_device"]
    assert {each["kind"] for each in split["collectives"]} >= {"all-to-all"}

    both.append(explained("stage=4", batch=16, length=256, microbatches=4))
    staged = both[-1][0]
    layers = sum(x["bytes_per_device"] for x in whole["tensors"] if "layer" in x["dims"])
    arguments = [x["peak_bytes_per_device"] - x["temporary_bytes_per_device"] for x in (whole, staged)]
    assert arguments[0] - arguments[1] >= 0.7 * 3 * layers  # With Adam's two moments.
    for compiled, planned in both:
        for key in ("peak_bytes_per_device", "communication_bytes"):
            np.testing.assert_allclose(planned[key], compiled[key], rtol=0.15, err_msg=key)


@pytest.mark.system
def test_plan_follows_the_compiler_where_key_value_heads_stay_whole():
    shape = {"model.layers": 8, "model.heads": 32, "model.kv_heads": 2, "model.vocab": 4096}
    config = ml.recipes.lm(size="llama-1b", mesh="sequence=2,tensor=4", batch=8, length=256, set=shape)
    compiled = ml.explain(config)
    (planned,) = ml.plan(config.override({"train.dtype": "float32"}), "h200")["layouts"]
    axes = {each["name"].removeprefix("body.stack.blocks."): each["axes"] for each in compiled["tensors"]}
    assert (axes["attention.query.weight"][2], axes["attention.key.weight"][2]) == ("tensor", None)
    for key in ("peak_bytes_per_device", "communication_bytes"):
        np.testing.assert_allclose(planned[key], compiled[key], rtol=0.15, err_msg=key)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mesh", "microbatches"), [("fsdp=2,expert=4", 2), ("data=2,stage=2,expert=2", 4)])
def test_plan_follows_the_compiler_on_the_expert_axis(mesh, microbatches):
    shape = {"model.layers": 8, "model.embed": 256, "model.vocab": 4096}
    options = {"batch": 64, "length": 256, "microbatches": microbatches, "dtype": "float32"}
    config = ml.recipes.lm(size="mixtral-tiny", mesh=mesh, set=shape, **options)
    compiled = ml.explain(config)
    (planned,) = ml.plan(config, "h200")["layouts"]
    axes = {each["name"].removeprefix("body.stack.blocks."): each["axes"] for each in compiled["tensors"]}
    assert (axes["mlp.up"][1], "expert" in axes["mlp.router"]) == ("expert", False)
    assert ("all-gather", "expert") in {(each["kind"], each["axis"]) for each in compiled["collectives"]}
    for key in ("peak_bytes_per_device", "communication_bytes"):
        np.testing.assert_allclose(planned[key], compiled[key], rtol=0.15, err_msg=key)
