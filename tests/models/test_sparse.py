"""Mixtral, Qwen3's mixture of experts and a Llama with experts: against `transformers`, and in a run."""

import functools
import json
import math
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import column, read_rows, to_tensors
from labelled import EXPERTS, tiny_config
from logits import decoder_logits, load_model
from peers import load, make, their_logits, torch, transformers

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.task_job import task_job
from meshloom.mesh.param import named_params
from meshloom.models.config import Head
from meshloom.planning.sketch import sketch
from meshloom.pretrained import tensor_map
from meshloom.reporting.history import History
from meshloom.rundir.tensorboard import scalars_of
from meshloom.training.metrics import report
from meshloom.training.step import gradient

IDS = [(7 * n) % 120 + 5 for n in range(30)]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
rare = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def stored_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


@pytest.mark.parametrize(
    ("family", "changes", "mesh", "microbatches"),
    [
        ("Mixtral", BALANCED, "data=1", 1),
        rare("Mixtral", {"router_aux_loss_coef": 0.5}, "data=1", 1),
        rare("Qwen3Moe", BALANCED, "expert=4", 4),
        rare("Qwen3Moe", BALANCED | {"norm_topk_prob": True}, "data=2,expert=2,tensor=2", 1),
    ],
)
def test_the_losses_and_every_gradient_agree(family, changes, mesh, microbatches, labelled, tmp_path):
    theirs = make(family, "ForCausalLM", tmp_path / "in", **changes)
    settings = {"train.batch": 41, "data.length": 64, "execution.mesh": mesh}
    settings |= {"execution.microbatches": microbatches}
    job = task_job(tiny_config(labelled, "completions", settings, init=tmp_path / "in"))
    step = jax.jit(functools.partial(gradient, loss=job.loss, ctx=job.ctx))
    grads, metrics = step(job.initial_state().model, job.batches[0].arrays)
    metrics = report(jax.device_get(metrics))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "in")
    ids, mask = (torch.zeros((41, 64), dtype=torch.long) for _ in range(2))
    labels = torch.full((41, 64), -100)
    for row, record in enumerate(read_rows(labelled / "prompts.jsonl")):
        prompt = tokenizer.encode(record["prompt"])
        tokens = [*prompt, *tokenizer.encode(record["completion"], add_special_tokens=False), 0]
        ids[row, : len(tokens)] = torch.tensor(tokens)
        labels[row, len(prompt) : len(tokens)] = ids[row, len(prompt) : len(tokens)]
        mask[row, : len(tokens)] = 1
    assert metrics["tokens"] == mask.sum()
    output = theirs(ids, attention_mask=mask, labels=labels)
    output.loss.backward()

    if output.aux_loss is None:
        assert "balance_loss" not in metrics
    else:
        assert metrics["balance_loss"] == pytest.approx(output.aux_loss.item(), abs=1e-5)
    total = metrics["loss"] + 0.5 * metrics.get("balance_loss", 0)
    assert total == pytest.approx(output.loss.item(), abs=1e-5)
    for parameter in theirs.parameters():  # Saving gives the gradients the names that the files have.
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    expected = stored_tensors(tmp_path / "gradients")
    ours = to_tensors(job.config.model, grads, "lm", job.layout)
    assert ours.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(ours[name], expected[name], atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_experts_that_a_file_stacks_are_exported_one_by_one(family, tmp_path):
    theirs = make(family, "ForCausalLM", tmp_path / "released")
    stacked = shutil.copytree(tmp_path / "released", tmp_path / "stacked")
    theirs.save_pretrained(stacked, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in stored_tensors(stacked)
    ml.export(stacked, tmp_path / "out")
    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "released"))


@pytest.mark.exhaustive
def test_the_host_holds_only_a_few_of_a_large_layers_experts_at_a_time(tmp_path, monkeypatch):
    make("Mixtral", "ForCausalLM", tmp_path, intermediate_size=4096, num_local_experts=16)
    model = load_model(tmp_path)
    path = "body.stack.blocks.mlp.up"
    layer_bytes = named_params(model)[path].value.nbytes // 2
    monkeypatch.setattr(tensor_map, "_LARGE_STACK", layer_bytes // 5)
    # A CPU device would share its memory with NumPy. An accelerator's array is copied.
    to_host = tensor_map.to_host
    monkeypatch.setattr(tensor_map, "to_host", lambda *both: to_host(*both).copy())
    config = open_pretrained(str(tmp_path)).model
    layout = ml.Layout("data=1")
    assert_same_tensors(to_tensors(config, model, "lm", layout), stored_tensors(tmp_path))

    slices = {path: tensor_map.tensor_map(config, model, "lm")[path]}
    tracemalloc.start()
    for _ in tensor_map.each_tensor(slices, named_params(model).get, layout, dtype=np.dtype("f4")):
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.6 * layer_bytes


@pytest.fixture(scope="module")
def trained(labelled, tmp_path_factory):
    """A Llama with experts, whose first layer's are frozen: its first weights, and its run."""
    settings = {"train.steps": 3, "train.freeze": "layers.0.*.experts", "optimizer.lr": 0.01}
    settings |= {"execution.packing": False, "out": tmp_path_factory.mktemp("sparse") / "run"}
    config = tiny_config(labelled, "lm", settings, set=EXPERTS)
    job = task_job(config)
    first = to_tensors(job.config.model, job.initial_state().model, "lm", job.layout)
    return first, ml.run(config).out


@pytest.mark.exhaustive
def test_a_llama_with_experts_is_exported_as_a_mixtral_that_generates(trained):
    _, out = trained
    theirs = load("AutoModelForCausalLM", out / "export")
    assert (type(theirs).__name__, theirs.config.router_aux_loss_coef) == ("MixtralForCausalLM", 1.0)
    np.testing.assert_allclose(their_logits(theirs, IDS), decoder_logits(out, IDS), atol=1e-4)
    assert theirs.generate(torch.tensor([IDS[:4]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 7)


@pytest.mark.exhaustive
def test_only_the_frozen_layers_experts_stay_as_they_were(trained):
    first, out = trained
    same = {name for name, x in stored_tensors(out / "export").items() if np.array_equal(x, first[name])}
    assert same == {name for name in first if name.startswith("model.layers.0.block_sparse_moe.experts.")}
    assert len(same) == 4 * 3


@pytest.mark.exhaustive
def test_each_layers_load_is_logged_and_is_in_the_report(trained, cli):
    _, out = trained
    rows = read_rows(out / "metrics.jsonl")
    loads = column(rows, "expert_load")
    assert loads.shape == (3, 2, 4)
    np.testing.assert_allclose(loads.sum(axis=-1), 1, atol=1e-4)
    busiest = [scalars_of(row)["train/max_expert_load"] for row in rows]
    np.testing.assert_allclose(busiest, 4 * loads.max(axis=(1, 2)), atol=1e-4)
    assert {"Balance loss", "Router z-loss", "Load of the busiest expert"} <= set(
        History.read(str(out)).curves
    )
    page = ml.report(out).read_text()
    for layer in 4 * loads.mean(axis=0):
        assert all(f'title="Expert {number}: {share:.2f}"' in page for number, share in enumerate(layer))
    assert cli("status", out)[0] == 0


@pytest.mark.parametrize(
    ("size", "weights", "active"),
    [("mixtral-8x7b", 46_702_792_704, 12.9e9), ("qwen3_moe-30b-a3b", 30_532_122_624, 3.35e9)],
)
def test_a_size_has_its_published_weights_and_flops_count_the_active_ones(size, weights, active):
    model = sketch(ml.recipes.lm(size=size)).config.model
    assert sum(math.prod(x.shape) for x in jax.tree.leaves(model.abstract(Head("lm")))) == weights
    in_layers = model.flops_per_token(length=0) / 2
    assert in_layers + 2 * model.vocab * model.embed == pytest.approx(active, rel=0.002)


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        ("llama-tiny", {"model.experts": 0}, "model.experts is 0"),
        ("llama-tiny", {"model.experts": 1}, "model.active_experts is 2, and model.experts only 1"),
        ("llama-tiny", {"model.experts": 4, "model.mlp_bias": True}, "Mixtral, which has no biases"),
        ("llama-tiny", {"model.balance_loss": 0.5}, "would do nothing. Set model.experts too"),
        ("mistral-tiny", {"model.experts": 4}, "no setting model.experts.*: llama, mixtral, qwen3_moe"),
        ("mixtral-tiny", {"model.experts": None}, "use the architecture mistral"),
        ("mixtral-tiny", {"model.balance_loss": -1}, "model.balance_loss is -1"),
        ("mixtral-tiny", {"train.freeze": "experts.3"}, "only some of a layer's experts"),
        ("mixtral-tiny", {"lora.rank": 2, "lora.targets": "q_proj,w1"}, "lora.targets: 'w1' matches"),
        ("qwen3_moe-tiny", {"lora.rank": 2, "lora.full": "gate"}, "experts and their router stay frozen"),
        ("qwen3_moe-tiny", {"model.window_pattern": "SF"}, "in every layer or in none"),
        ("qwen3-30b-a3b", {}, "Choose from .*qwen3_moe-30b-a3b"),
    ],
)
def test_what_cannot_be_is_refused(size, settings, message):
    with pytest.raises(ml.InputError, match=message):
        sketch(ml.recipes.lm(size=size, set=settings))


@pytest.mark.parametrize(
    ("stated", "coefficient"), [({}, 0), ({"output_router_logits": True}, 0.001), (BALANCED, 0.5)]
)
def test_the_balance_loss_is_on_only_where_transformers_adds_it(stated, coefficient, tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 8, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", **shape, **stated}))
    assert open_pretrained(str(tmp_path)).model.balance_loss == coefficient


def test_a_pretrained_model_keeps_its_experts_and_says_if_nothing_balances_them(tmp_path, caplog):
    make("Llama", "ForCausalLM", tmp_path / "dense")
    with pytest.raises(ml.InputError, match=r"model.experts is 8, but .*dense has none"):
        ml.recipes.lm(init=tmp_path / "dense", set={"model.experts": 8})
    make("Mixtral", "ForCausalLM", tmp_path / "sparse")
    ml.recipes.lm(init=tmp_path / "sparse", set={"model.balance_loss": 0})
    assert "no balance loss" not in caplog.text
    ml.recipes.lm(init=tmp_path / "sparse")
    assert caplog.text.count("no balance loss") == 1
    with pytest.raises(ml.InputError, match=r"is a mixtral, but model.architecture is llama"):
        ml.recipes.lm(init=tmp_path / "sparse", set={"model.architecture": "llama", "model.experts": 4})
    assert ml.recipes.lm(size=tmp_path / "sparse").model.balance_loss == 0.01


def test_a_router_that_the_task_cannot_train_gets_a_notice(caplog):
    one = {"model.active_experts": 1}
    ml.recipes.lm(size="qwen3_moe-tiny", set=one | {"model.normalize_top_k": False})
    assert "does not train the router" not in caplog.text
    ml.recipes.lm(size="mixtral-tiny", set=one)
    assert "does not train the router" in caplog.text


def test_a_users_own_dimension_named_expert_is_no_stack():
    assert ml.Param(np.zeros((3, 4)), ("embed", "expert")).sides == (("embed",), ("expert",))
