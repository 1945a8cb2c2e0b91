"""Promise 6: import and export keep every tensor, and name any that is missing, unused or misshapen."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy
from helpers import share_on_fullest_device
from labelled import tiny_config
from peers import LM_HEADS, MORE_SHAPES, SHAPES, load, make, torch, transformers

import meshloom as ml
from meshloom.jobs.task_job import task_job

HEADS = ["Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
CLASSES = [(f, h) for f in SHAPES for h in (*HEADS, LM_HEADS.get(f, "ForMaskedLM"))]
CLASSES.remove(("Llama", "ForQuestionAnswering"))
_OF_DECODER = ["ForCausalLM", "ForSequenceClassification", "ForTokenClassification"]
_MORE_HEADS = {
    "Albert": [*HEADS, "ForMaskedLM"],
    "ModernBert": [*HEADS, "ForMaskedLM"],
    "Gemma3": ["ForCausalLM"],
    "Bart": ["ForConditionalGeneration", "ForSequenceClassification"],
}
CLASSES += [(family, head) for family in MORE_SHAPES for head in _MORE_HEADS.get(family, _OF_DECODER)]
LABELS = ["no", "yes", "maybe"]


def assert_same_tensors(actual, expected):
    actual = actual.state_dict()
    expected = expected.state_dict()
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(actual[name], value.float()), name


def rewrite(folder, change):
    file = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(file.read_bytes())), file)


def reconfigure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("family", "head"), [*CLASSES, ("Bert", "ForPreTraining")])
def test_a_round_trip_keeps_every_tensor_and_label(family, head, tmp_path, caplog):
    theirs = make(family, head, tmp_path / "in", labels=LABELS if "Classif" in head else None)
    ml.export(tmp_path / "in", tmp_path / "out")
    back = load("GPT2LMHeadModel" if family + head == "GPT2Model" else family + head, tmp_path / "out")
    assert_same_tensors(back.transformer if family + head == "GPT2Model" else back, theirs)
    assert back.config.id2label == theirs.config.id2label
    assert not [record for record in caplog.records if record.name.startswith("meshloom")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e4m3fn"])
def test_shards_of_any_float_type_are_read(dtype, tmp_path):
    theirs = make("GPT2", "LMHeadModel", tmp_path / "whole").to(getattr(torch, dtype))
    theirs.save_pretrained(tmp_path / "in", max_shard_size="4KB")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1
    ml.export(tmp_path / "in", tmp_path / "out")
    assert_same_tensors(load("GPT2LMHeadModel", tmp_path / "out"), theirs)


def test_old_names_buffers_and_repeated_tied_tensors_are_read(tmp_path):
    theirs = make("Bert", "ForMaskedLM", tmp_path / "in")

    def aged(tensors):
        tensors["cls.predictions.decoder.weight"] = tensors.pop("bert.embeddings.word_embeddings.weight")
        tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"].copy()
        tensors["bert.embeddings.position_ids"] = np.arange(64)[None]
        return {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
            for k, v in tensors.items()
        }

    rewrite(tmp_path / "in", aged)
    ml.export(tmp_path / "in", tmp_path / "out")
    assert_same_tensors(load("BertForMaskedLM", tmp_path / "out"), theirs)


def test_of_two_biases_that_should_be_one_the_one_that_transformers_uses_is_kept(tmp_path, caplog):
    make("Albert", "ForMaskedLM", tmp_path / "in")
    rewrite(tmp_path / "in", lambda t: t | {"predictions.decoder.bias": t["predictions.bias"] + 1})
    ml.export(tmp_path / "in", tmp_path / "out")
    before, after = (load("AlbertForMaskedLM", tmp_path / name).predictions.decoder for name in ("in", "out"))
    assert_same_tensors(after, before)
    assert "predictions.decoder.bias is used" in caplog.text


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_an_encoder_only_export_is_the_body_and_loads_whole(family, tmp_path, cli):
    theirs = make(family, "ForQuestionAnswering", tmp_path / "in").base_model
    status, _, notices = cli("export", tmp_path / "in", "--out", tmp_path / "out", "--encoder-only")
    assert (status, "qa_outputs.weight" in notices) == (0, True)
    assert ("Starting fresh" in notices) == (family != "DistilBert")
    back = load("AutoModel", tmp_path / "out")
    back.pooler = None
    assert_same_tensors(back, theirs)


def test_weights_arrive_split_and_only_the_head_is_fresh(labelled, tmp_path, caplog):
    theirs = make("Bert", "ForPreTraining", tmp_path / "in")
    job = task_job(
        tiny_config(labelled, "classify", {"execution.mesh": "fsdp=2,tensor=2"}, init=tmp_path / "in")
    )
    model = job.initial_state().model
    assert model.body.words.padding == 1
    assert share_on_fullest_device(model) < 0.4
    assert "fresh, from random weights: classifier.weight, classifier.bias." in caplog.text
    assert "cls.seq_relationship.weight" in caplog.text
    job.export(model, tmp_path / "out")
    assert_same_tensors(load("BertForSequenceClassification", tmp_path / "out").bert, theirs.bert)


DENSE = "transformer.h.1.mlp.c_fc.weight"
FAULTS = {
    "missing": (lambda f: rewrite(f, lambda t: {k: v for k, v in t.items() if k != DENSE}), f"lacks {DENSE}"),
    "misshapen": (
        lambda f: rewrite(f, lambda t: t | {DENSE: t[DENSE].T.copy()}),
        rf"{DENSE} has the shape \(64, 16\), where the model needs \(16, 64\)",
    ),
    "quantised": (lambda f: rewrite(f, lambda t: t | {DENSE: t[DENSE].astype("i1")}), f"{DENSE} is I8"),
    "untied": (
        lambda f: rewrite(f, lambda t: t | {"lm_head.weight": t["transformer.wte.weight"] + 1}),
        "lm_head.weight differs from transformer.wte.weight",
    ),
    "cut short": (
        lambda f: (f / "model.safetensors").write_bytes(b"\x10" + bytes(20)),
        "not a whole safetensors",
    ),
    "pickled": (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never opened"),
    "architecture": (lambda f: reconfigure(f, model_type="mamba"), "architecture 'mamba' is not supported"),
    "option": (lambda f: reconfigure(f, scale_attn_weights=False), "scale_attn_weights is False"),
    "activation": (lambda f: reconfigure(f, activation_function="mish"), "'mish'"),
    "TF-Hub": (lambda f: (f / "model.safetensors").rename(f / "tfhub_module.pb"), "google-bert/bert-base"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_refused_by_name(damage, message, tmp_path):
    make("GPT2", "LMHeadModel", tmp_path / "in")
    damage(tmp_path / "in")
    with pytest.raises(ml.InputError, match=message):
        ml.export(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_head_that_the_config_promises_must_be_there_to_be_scored(labelled, tmp_path):
    make("Bert", "Model", tmp_path)
    with pytest.raises(ml.InputError, match="Fine-tune it first"):
        ml.evaluate(tmp_path, labelled / "pairs.csv")
    reconfigure(tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(ml.InputError, match=r"lacks classifier\.weight, classifier\.bias"):
        ml.predict(tmp_path, labelled / "pairs.csv")


def test_a_tensorflow_checkpoint_names_its_extra(shared, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ml.InputError, match=r"pip install 'meshloom\[tf\]'"):
        ml.export(shared / "checkpoints/tf_bert_tiny", tmp_path / "out")


@pytest.mark.parametrize("family", ["Roberta", "GPT2"])
def test_a_tokenizer_in_its_two_old_files_is_the_one_that_transformers_reads(family, tmp_path):
    make(family, "Model", tmp_path / "in")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "in").backend_tokenizer.model.save(
        str(tmp_path / "in")
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "in" / name).unlink()
    ml.export(tmp_path / "in", tmp_path / "out")
    before, after = (transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("in", "out"))
    assert after("w1 w2\n é", "w3")["input_ids"] == before("w1 w2\n é", "w3")["input_ids"]
