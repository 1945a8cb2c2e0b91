"""Models that are not ours: the toy, other libraries', rules, `partition`, and what `verify` catches."""

import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import exported, losses, share_on_fullest_device
from jax.sharding import PartitionSpec as P
from small_problems import Words, exact_config

import meshloom as ml
from meshloom.tasks import toy

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.system
def test_the_toy_learns_on_axes_of_the_users_own_and_resumes_on_others(tmp_path, cli):
    whole = ml.run(ml.recipes.toy(steps=300, mesh="data=1", out=tmp_path / "whole"))
    split = ml.recipes.toy(steps=300, mesh="all=8", rules="hidden_odd=all", out=tmp_path / "split")
    state = ml.run(split, stop_after=10).state
    assert share_on_fullest_device(state.model) == 1 / 8
    status, _, told = cli("resume", split.out, "--mesh", "x=2,y=2", "--rules", "batch=x,hidden_even=y")
    assert status == 0, told
    np.testing.assert_allclose(losses(Path(split.out)), losses(whole.out), rtol=1e-4)
    assert whole.metrics["loss"] < losses(whole.out)[0] / 10
    weights = safetensors.numpy.load_file(Path(split.out) / "export/model.safetensors")
    np.testing.assert_allclose(weights["dense.1"], whole.state.model["dense"][1].value, atol=1e-5)
    assert len(Path(toy.__file__).read_text().splitlines()) < 80


@dataclass(frozen=True)
class WithEmptyWeight(Words):
    def init(self, key):
        return super().init(key) | {"empty": ml.Param(jnp.zeros((0, 12)), ("prefix", "embed"))}


def test_a_weight_without_elements_is_saved_resumed_and_exported(tmp_path):
    config = exact_config(problem=WithEmptyWeight(), exact=False, steps=2, out=tmp_path / "whole")
    whole = ml.run(config).out
    paused = ml.run(config.override({"out": tmp_path / "paused"}), stop_after=1).out
    ml.resume(paused, problem=WithEmptyWeight())
    assert exported(paused) == exported(whole)
    assert safetensors.numpy.load(exported(paused))["empty"].shape == (0, 12)


def test_the_toy_learns_with_adafactor_in_bfloat16():
    config = ml.recipes.toy(steps=200, optimizer="adafactor", dtype="bfloat16", mesh="all=2", rules="io=all")
    first, *_, last = (step.metrics["loss"] for step in ml.Loop(config))
    assert last < first / 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh all=8", "Unknown mesh axis 'all'"),
        ("--mesh all=8 --rules hiden_odd=all", "Did you mean 'hidden_odd'"),
        ("--mesh data=2 --rules hidden_odd=all", "the axis 'all', which the mesh lacks"),
        (
            "--mesh all=2 --rules hidden_odd=all,hidden_even=all",
            "two dimensions of dense.1 (hidden_odd hidden_even)",
        ),
        ("--mesh all=3 --rules hidden_odd=all", "does not divide its size of 128"),
        ("--mesh all=2 --rules hidden_odd:all", "not understood"),
        ("--mesh data=3", "a multiple of 3"),
        ("--data text.txt", "data.paths would do nothing"),
    ],
)
def test_rules_that_cannot_work_are_refused(cli, tmp_path, flags, message):
    status, _, told = cli("train", "toy", "--out", tmp_path, *flags.split())
    assert (status, message in told) == (2, True), told


@pytest.mark.parametrize("library", ["plain_jax", "flax", "equinox"])
def test_another_librarys_model_is_split_verified_saved_and_resumed(library, tmp_path):
    problem = runpy.run_path(str(EXAMPLES / f"in_{library}.py"))["Regression"]()
    config = ml.recipe(problem, steps=60, batch=64, mesh="fsdp=2,tensor=2", out=tmp_path)
    with jax.numpy_rank_promotion("allow"):
        state = ml.run(config, stop_after=3).state
        assert max(map(share_on_fullest_device, (state.model, state.optimizer_state))) < 0.35
        ml.resume(tmp_path, problem=problem, set={"execution.mesh": "data=2", "execution.microbatches": 2})
        expected = [step.metrics["loss"] for step in ml.Loop(config.override({"execution.mesh": "data=1"}))]
    np.testing.assert_allclose(losses(tmp_path)[:20], expected[:20], rtol=1e-4)
    assert losses(tmp_path)[-1] < expected[0] / 3
    with pytest.raises(ml.InputError, match=r"model.width is 32 here and 64 there"):
        ml.run(config.override({"model.width": 32}))


def plain(key):
    return {"large": jnp.zeros((1024, 1024)), "small": jnp.zeros(6)}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"lrage": "embed mlp"}, "'lrage' matches no weight.*large, small"),
        ({"l": "embed mlp"}, r"names 2 dimensions, but small has the shape \(6,\)"),
        ({"large": "_ tensr"}, "Did you mean 'tensor'"),
        ({"small": "vocab"}, "does not divide its size of 6 in small"),
        ({"(": "_"}, "not a regular expression"),
    ],
)
def test_patterns_that_cannot_work_are_refused(paths, message):
    with pytest.raises(ml.InputError, match=message):
        ml.init(plain, optax.sgd(1), ml.Layout("tensor=4"), paths=paths)


def test_a_large_weight_that_is_left_whole_is_pointed_out(caplog):
    ml.init(plain, optax.sgd(1), ml.Layout("tensor=2"), paths={"large": "_ tensor"})
    assert not caplog.messages
    ml.init(plain, optax.sgd(1), ml.Layout("tensor=2"), paths={"small": "mlp"})
    assert [message.partition(",")[0] for message in caplog.messages] == ["large"]
    ml.init(lambda key: {"w": jnp.zeros(2), "head": {"w": jnp.zeros(2)}}, optax.sgd(1), ml.Layout("tensor=2"))
    assert "tensor splits neither" in caplog.messages[-1]
    with pytest.raises(ml.InputError, match="activation is not an array of floats"):
        ml.init(lambda key: {"activation": jax.nn.relu}, optax.sgd(1))


@dataclass(frozen=True)
class ByHand:
    """Written with `shard_map`, where the compiler no longer keeps the user from a fault."""

    fault: str = ""

    def init(self, key):
        return dict(zip(("first", "second"), jax.random.normal(key, (2, 4, 4)), strict=True))

    def optimizer(self):
        return optax.adam(0.1)

    def batch(self, step, *, size, seed):
        x = np.random.default_rng(step).standard_normal((size, 4), np.float32)
        return {"x": x, "number": np.arange(size), "weight": np.float32(np.arange(size) % 7 < 4)}

    def loss(self, model, batch, ctx):
        def on_device(model, batch):
            keys = ctx.keys(batch["number"])
            second = model["second"]
            if self.fault == "dropout keyed by device":
                keys = ctx.keys(jnp.arange(len(keys)) + 100 * jax.lax.axis_index("data"))
            if self.fault == "missing reduction":  # Only the first device's gradient counts.
                second = jnp.where(jax.lax.axis_index("data") == 0, second, jax.lax.stop_gradient(second))
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, (4,)))(keys)
            errors = jnp.square((batch["x"] @ model["first"] * kept) @ second).sum(axis=1)
            total = (errors * batch["weight"]).sum()
            weight = batch["weight"].sum()
            if self.fault == "mean of means":
                total = total / weight
                weight = jnp.ones_like(weight)
            return ml.Loss(jax.lax.psum(total, "data"), jax.lax.psum(weight, "data"))

        split = jax.shard_map(
            on_device, mesh=ctx.layout.device_mesh, in_specs=(P(), P("data")), out_specs=P()
        )
        return split(model, batch)


@pytest.mark.parametrize(
    ("fault", "tensors", "losses_agree"),
    [
        ("", [], True),
        ("mean of means", ["first", "second"], False),
        ("missing reduction", ["second"], True),
        ("dropout keyed by device", ["first", "second"], False),
    ],
)
def test_verify_names_the_tensors_that_a_planted_fault_changes(fault, tensors, losses_agree):
    report = ml.verify(ml.recipe(ByHand(fault), batch=16, set={"optimizer.clip": 0.1}), ["data=4"], steps=1)
    assert (report["same"], report["first_difference"]) == (not fault, next(iter(tensors), None))
    assert list(report["layouts"][0]["tensors"]) == tensors
    assert (report["max_loss_difference"] < 1e-5) == losses_agree


@dataclass(frozen=True)
class Words:
    per_microbatch: bool

    def init(self, key):
        return ml.Param(jax.random.normal(key, (4, 7)), ("embed", "vocab"))

    batch = ByHand.batch

    def loss(self, model, batch, ctx):
        def on_device(words, batch):
            total = (jax.nn.logsumexp(batch["x"] @ words, axis=1) * batch["weight"]).sum()
            return jax.lax.psum((total, batch["weight"].sum()), rows)

        rows = ctx.layout.axes_of("batch")
        split = jax.shard_map(on_device, mesh=ctx.layout.device_mesh, in_specs=(P(), P(rows)), out_specs=P())
        total, weight = split(model.value, batch)
        return ml.Loss(total / weight, jnp.ones(())) if self.per_microbatch else ml.Loss(total, weight)


@pytest.mark.parametrize("per_microbatch", [False, True])
def test_a_users_loss_sees_no_padding_and_verify_checks_its_microbatches(per_microbatch):
    config = ml.recipe(Words(per_microbatch), batch=16, microbatches=2)
    report = ml.verify(config, ["data=2,tensor=2"], steps=1)
    assert report["same"] != per_microbatch
    assert report["first_difference"] == ("the model" if per_microbatch else None)
    with pytest.raises(ml.InputError, match="only one layout"):
        ml.verify(ml.recipe(Words(per_microbatch)), ["data=1"])


def test_the_command_exits_1_for_a_gradient_that_clipping_would_hide(cli, monkeypatch):
    flags = [
        "toy",
        "--mesh",
        "data=1",
        "--mesh",
        "all=2",
        "--rules",
        "hidden_odd=all",
        "--set",
        "optimizer.clip=0.01",
    ]
    status, out, _ = cli("verify", *flags, "--json")
    assert (status, json.loads(out)["same"], json.loads(out)["steps"]) == (0, True, 5)

    def scaled_twice(self, model, batch, ctx, right=toy.Toy.loss):
        loss = right(self, model, batch, ctx)
        factor = ctx.layout.ways("hidden_odd")
        return ml.Loss(factor * loss.total - jax.lax.stop_gradient((factor - 1) * loss.total), loss.weight)

    monkeypatch.setattr(toy.Toy, "loss", scaled_twice)
    status, out, _ = cli("verify", *flags)
    assert (status, out.splitlines()[-1]) == (1, "These are not the same run. They first differ in dense.0.")


def test_partition_splits_inputs_and_outputs_works_under_transformations_and_compiles_once():
    layout = ml.Layout("x=2,y=4", rules="batch=x,wide=y")
    traces = []

    def function(weights, x):
        traces.append(None)

        def layer(x, matrix):
            return layout.constrain(jnp.tanh(x @ matrix), "batch wide"), None

        hidden = jax.lax.scan(layer, x, weights["stack"])[0]
        return {"hidden": hidden, "sums": (hidden.sum(axis=0), (hidden @ weights["last"]).sum(axis=0))}

    inputs = ({"stack": "_ _ wide", "last": ""}, "batch")
    outputs = {"hidden": None, "sums": "x"}
    split = ml.partition(function, layout, inputs=inputs, outputs=outputs)
    random = np.random.default_rng(0)
    stack, x = random.standard_normal((2, 3, 8, 8), np.float32) / 3
    weights = {"stack": stack, "last": x[2]}
    results = [split(weights, each) for each in (x[0], jnp.asarray(x[1]))]
    assert len(traces) == 1
    assert [a.addressable_shards[0].data.shape for a in jax.tree.leaves(results[0])] == [(4, 2), (4,), (4,)]

    expected = np.tanh(np.tanh(np.tanh(x @ stack[0]) @ stack[1]) @ stack[2])
    np.testing.assert_allclose(jax.vmap(split, in_axes=(None, 0))(weights, x)["hidden"], expected, atol=1e-5)
    gradient = jax.grad(lambda w: split(w, x[0])["sums"][1].sum())(weights)["last"]
    np.testing.assert_allclose(gradient, np.outer(expected[0].sum(axis=0), np.ones(8)), atol=1e-5)


@pytest.mark.parametrize(
    ("mesh", "rows", "named", "product", "result"),
    [
        ("data=2", 3, "inputs", "2,7", (3, 7)),
        ("data=2", 3, "outputs", "2,7", (3, 7)),
        ("data=4", 1, "inputs outputs", "1,7", (1, 7)),
        ("data=2,fsdp=2,tensor=2", 6, "inputs outputs", "2,4", (3, 7)),
    ],
)
def test_partition_splits_the_work_on_sizes_that_do_not_divide(mesh, rows, named, product, result):
    def function(weights, x):
        return jax.nn.softmax(x @ weights, axis=(0, 1))  # Any padding would take a share.

    names = {"inputs": ("_ mlp", "batch"), "outputs": "batch"}
    split = ml.partition(function, ml.Layout(mesh), **{side: names[side] for side in named.split()})
    random = np.random.default_rng(0)
    weights = random.standard_normal((16, 7), np.float32) / 4
    x = random.standard_normal((rows, 16), np.float32)
    shares = split(weights, x)
    np.testing.assert_allclose(shares, np.exp(x @ weights) / np.exp(x @ weights).sum(), rtol=1e-5)
    assert shares.addressable_shards[0].data.shape == result
    # The compiled program is that of one device.
    program = jax.jit(split).lower(weights, x).compile().as_text()
    assert re.findall(r"f32\[([\d,]+)\]\S* dot\(", program) == [product]


def test_partition_sends_each_device_only_its_rows_and_takes_keys_and_gradients(monkeypatch):
    def function(x, keys):
        return x * jax.vmap(jax.random.normal)(keys)[:, None] / len(x)

    split = ml.partition(function, ml.Layout("data=2"), inputs="batch", outputs="batch")
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    keys = jax.random.split(jax.random.key(0), 3)
    gradient = jax.grad(lambda x: split(x, keys).sum())(x)
    np.testing.assert_allclose(gradient, function(np.ones_like(x), keys), rtol=1e-6)

    sent = []
    monkeypatch.setattr(
        jax, "device_put", lambda *given, put=jax.device_put: sent.append(put(*given)) or sent[-1]
    )
    np.testing.assert_allclose(split(x, keys), function(x, keys), rtol=1e-6)
    first, second = (shard.data for shard in sent[0].addressable_shards)
    assert (first.tolist(), second[0].tolist(), len(second)) == (x[:2].tolist(), x[2].tolist(), 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (({"a": "_ _ _"},), r"inputs.0.a has the shape \(6, 8\), too few dimensions"),
        ("mlp heads", "one axis for two dimensions"),
        ("bacth", "Did you mean 'batch'"),
        (("", ""), "does not have the structure"),
    ],
)
def test_partition_says_what_is_wrong_with_its_names(inputs, message):
    with pytest.raises(ml.InputError, match=message):
        ml.partition(lambda tree: tree, ml.Layout("tensor=4"), inputs=inputs)({"a": np.zeros((6, 8))})
