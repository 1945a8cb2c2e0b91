"""Promises 6 and 12 for encoder-decoders and beam search, against `transformers` and PyTorch."""

import os
from dataclasses import replace

import jax
import numpy as np
import old_layouts
import peers
import pytest
import safetensors.numpy
from helpers import to_tensors
from labelled import text, tiny_config
from logits import pair_logits
from peers import torch, transformers

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.nn.positions import bucket_table
from meshloom.training.step import gradient

SOURCE = [(7 * n) % 120 + 3 for n in range(140)]
TARGET = [9, 4, 77, 4, 100, 1]  # Past one block of queries.
PROMPTS = [text(n, 4) for n in range(9)]


@pytest.fixture(scope="module", params=["1.0", "1.1"])
def t5(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    return folder, peers.make_t5(folder, version=request.param)


def their_logits(model):
    with torch.no_grad():
        return model(torch.tensor([SOURCE]), labels=torch.tensor([TARGET])).logits[0].numpy()


def test_logits_agree_on_import_on_export_and_from_t5x(t5, tmp_path, caplog):
    folder, model = t5
    ours = pair_logits(folder, SOURCE, TARGET)
    np.testing.assert_allclose(ours, their_logits(model), atol=1e-4)
    ml.export(folder, tmp_path / "export")
    exported = peers.load("AutoModelForSeq2SeqLM", tmp_path / "export")
    np.testing.assert_allclose(their_logits(exported), their_logits(model), atol=1e-5)
    np.testing.assert_array_equal(pair_logits(old_layouts.write_t5x(model, tmp_path), SOURCE, TARGET), ours)
    assert "Not used" not in caplog.text

    next(tmp_path.glob("checkpoint_7/*query*/1.0")).unlink()
    with pytest.raises(ml.InputError, match="chunks are missing"):
        pair_logits(tmp_path / "checkpoint_7", SOURCE, TARGET)


@pytest.mark.exhaustive
@pytest.mark.parametrize("t5", ["1.1"], indirect=True)  # benchmarks/t5_agreement.py has 1.0 too.
def test_a_checkpoint_of_mesh_tensorflow_gives_the_same_logits(t5, tmp_path):
    if not (python := os.environ.get("MESHLOOM_TEST_TF_PYTHON")):
        pytest.skip("needs MESHLOOM_TEST_TF_PYTHON, a Python with the tf extra")
    export = old_layouts.through_mesh_tensorflow(t5[1], tmp_path / "mesh", python)
    np.testing.assert_allclose(pair_logits(export, SOURCE, TARGET), their_logits(t5[1]), atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "farthest"), [(32, 128), (8, 128), (64, 512)])
def test_every_distance_has_the_same_bucket(count, farthest, causal):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    theirs = bucket(torch.arange(-farthest, farthest + 1), not causal, count, farthest)
    assert bucket_table(count, farthest, causal=causal).tolist() == theirs.tolist()


@pytest.mark.parametrize("t5", ["1.1"], indirect=True)
def test_the_gradient_of_a_packed_batch_with_smoothing_and_z_loss(t5, labelled):
    folder, model = t5
    settings = {"model.dropout": 0, "model.attention_dropout": 0, "execution.mesh": "tensor=2"}
    job = task_job(tiny_config(labelled, "translate", settings, init=folder))
    ctx = replace(job.ctx, step_bits=jax.numpy.uint32(0))
    batch = job.batches[0].arrays
    assert batch.target.segment_ids.max() > 1
    grads, metrics = jax.jit(
        lambda m: gradient(m, jax.tree.map(jax.numpy.asarray, batch), loss=job.loss, ctx=ctx)
    )(job.initial_state().model)

    rows = jax.tree.map(lambda x: torch.tensor(x[0].astype(int)), batch)
    total = 0
    for row, segment in {(row, int(n)) for row, ids in enumerate(rows.source.segment_ids) for n in ids if n}:
        source = rows.source.ids[row][rows.source.segment_ids[row] == segment]
        target = rows.labels[row][rows.target.segment_ids[row] == segment]
        logits = model(source[None], labels=target[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1, reduction="sum")
        total += 1e-2 * logits.logsumexp(-1).square().sum()
    (total / (rows.target.segment_ids > 0).sum()).backward()
    assert metrics["loss"].total == pytest.approx(total.item(), rel=1e-5)
    ours = to_tensors(job.config.model, grads, "seq2seq", job.layout)
    assert set(ours) == set(dict(model.named_parameters()))
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(
            ours[name], weight.grad, atol=1e-4 * weight.grad.abs().max().item(), err_msg=name
        )


def assert_generated_alike(model, folder, *, beams, penalty, mesh, most):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours = ml.generate(folder, PROMPTS, beams=beams, length_penalty=penalty, max_new_tokens=most, mesh=mesh)
    options = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
    for prompt, generated in zip(PROMPTS, ours, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        theirs = model.generate(ids, max_new_tokens=most, pad_token_id=0, **options)[0].tolist()
        assert generated["ids"] == theirs[1 if model.config.is_encoder_decoder else ids.shape[1] :]
    return {len(each["ids"]) for each in ours}


@pytest.mark.parametrize(
    ("t5", "beams", "mesh"), [("1.0", 1, "data=1"), ("1.1", 4, "data=2,tensor=2")], indirect=["t5"]
)
def test_t5_generates_what_generate_does(t5, beams, mesh, monkeypatch):
    monkeypatch.setattr("meshloom.decode.generator._FIRST_CAPACITY", 6)
    lengths = assert_generated_alike(t5[1], t5[0], beams=beams, penalty=0.8, mesh=mesh, most=12)
    assert max(lengths) > 6, "the cache never grew"
    assert len(lengths) > 2 or beams == 1, "no beam ended early"


@pytest.mark.parametrize(("family", "mesh"), [("GPT2", "data=1"), ("Llama", "sequence=2,tensor=4")])
def test_a_decoders_beams_are_those_of_generate(family, mesh, tmp_path):
    model = peers.make(family, peers.LM_HEADS[family], tmp_path)
    assert_generated_alike(model, tmp_path, beams=3, penalty=1.0, mesh=mesh, most=7)


@pytest.mark.parametrize("first", [True, False])
def test_the_original_transformer_is_pytorch_s(labelled, tmp_path, first):
    shape = {
        "model.layers": 1,
        "model.positions": 200,
        "model.norm_first": first,
        "model.share_embeddings": first,
    }
    job = task_job(tiny_config(labelled, "translate", shape))
    job.export(job.initial_state().model, tmp_path)
    stored = safetensors.numpy.load_file(file := tmp_path / "model.safetensors")
    torch.manual_seed(0)
    stored = {name: torch.tensor(value) + 0.1 * torch.randn(value.shape) for name, value in stored.items()}
    safetensors.numpy.save_file({name: value.numpy() for name, value in stored.items()}, file)

    def run(side, layer, table, ids, *memory, **masks):
        def of(name, part):
            return stored[f"{side}.block.0.layer.{name}.{part}"]

        attentions = [
            ("self_attn", "0.SelfAttention"),
            *[("multihead_attn", "1.EncDecAttention")] * len(memory),
        ]
        weights = {}
        mlp = f"{len(attentions)}.DenseReluDense"
        for part in ("weight", "bias"):
            for theirs, ours in attentions:
                weights[f"{theirs}.in_proj_{part}"] = torch.cat([of(f"{ours}.{x}", part) for x in "qkv"])
                weights[f"{theirs}.out_proj.{part}"] = of(f"{ours}.o", part)
            weights |= {
                f"norm{n + 1}.{part}": of(f"{n}.layer_norm", part) for n in range(len(attentions) + 1)
            }
            weights |= {f"linear1.{part}": of(f"{mlp}.wi", part), f"linear2.{part}": of(f"{mlp}.wo", part)}
        layer = layer(32, 4, 64, layer_norm_eps=1e-6, norm_first=first).eval()
        layer.load_state_dict(weights)
        angles = torch.arange(len(ids))[:, None] / 10_000 ** (torch.arange(16) / 16)
        x = layer(stored[table][ids] * 32**0.5 + torch.cat([angles.sin(), angles.cos()], 1), *memory, **masks)
        last = [stored.get(f"{side}.final_layer_norm.{part}") for part in ("weight", "bias")]
        return torch.nn.functional.layer_norm(x, [32], *last, eps=1e-6) if first else x

    memory = run("encoder", torch.nn.TransformerEncoderLayer, "shared.weight", SOURCE)
    table = "shared.weight" if first else "decoder.embed_tokens.weight"
    future = torch.ones(6, 6).triu(1).bool()
    x = run("decoder", torch.nn.TransformerDecoderLayer, table, [0, *TARGET[:-1]], memory, tgt_mask=future)
    np.testing.assert_allclose(
        pair_logits(tmp_path, SOURCE, TARGET), (x @ stored["lm_head.weight"].T).detach(), atol=1e-4
    )
