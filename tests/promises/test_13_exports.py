"""Promise 13: an export carries on what a model's folder says, and a folder's adapter is not ignored."""

import json
import shlex
import shutil
import tracemalloc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from labelled import encoder_in, tiny_config
from peers import load, make, make_t5, torch, transformers

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.pretrained import shards, tensor_map
from meshloom.rundir.directory import Checkpoint

TEMPLATE = "{% for message in messages %}w1 {{ message.content }}\n{% endfor %}"
GENERATION = {"no_repeat_ngram_size": 2, "max_new_tokens": 9, "eos_token_id": [0, 7]}
PROMPT = torch.tensor([[5, 9, 5, 9, 5]])


def read(path):
    return json.loads(path.read_text())


def update(path, changes):
    path.write_text(json.dumps(read(path) | changes))


def chat_model(folder):
    make("GPT2", "LMHeadModel", folder, bos_token_id=3, pad_token_id=4)
    update(folder / "generation_config.json", GENERATION)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def assert_is_chat_model(folder):
    model = load("AutoModelForCausalLM", folder)
    assert {key: getattr(model.generation_config, key) for key in GENERATION} == GENERATION
    assert (model.config.bos_token_id, model.config.eos_token_id, model.config.pad_token_id) == (3, 0, 4)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    return model


def test_an_export_generates_as_its_model_does_with_the_same_ids_and_template(tmp_path):
    ml.export(chat_model(tmp_path / "in"), tmp_path / "out")
    before, after = (assert_is_chat_model(tmp_path / name).generate(PROMPT) for name in ("in", "out"))
    assert before.tolist() == after.tolist()


def test_an_end_token_that_only_the_config_names_is_kept(tmp_path):
    make("GPT2", "LMHeadModel", tmp_path / "in", eos_token_id=7)  # The tokenizer's is 0.
    (tmp_path / "in/generation_config.json").unlink()
    ml.export(tmp_path / "in", tmp_path / "out")
    model = load("AutoModelForCausalLM", tmp_path / "out")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 7


def test_older_places_for_settings_and_templates_are_exported_in_todays(tmp_path):
    make("GPT2", "LMHeadModel", tmp_path / "in")
    (tmp_path / "in/generation_config.json").unlink()
    pipelines = {"text-generation": {"max_length": 50}}
    update(tmp_path / "in/config.json", GENERATION | {"task_specific_params": pipelines})
    named = {"default": TEMPLATE, "tool_use": "w2"}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    update(tmp_path / "in/tokenizer_config.json", {"chat_template": listed})
    ml.export(tmp_path / "in", tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json").items() >= GENERATION.items()
    assert read(tmp_path / "out/config.json")["task_specific_params"] == pipelines
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == named
    assert open_pretrained(str(tmp_path / "out")).kept_files["additional_chat_templates/tool_use.jinja"]
    update(tmp_path / "in/tokenizer_config.json", {"chat_template": [{"name": "../a", "template": "b"}]})
    with pytest.raises(ml.InputError, match=r"chat_template in tokenizer_config\.json must be"):
        ml.export(tmp_path / "in", tmp_path / "other")


def test_an_encoder_decoders_export_does_not_stop_after_20_tokens(tmp_path):
    make_t5(tmp_path / "in", version="1.0")
    ml.export(tmp_path / "in", tmp_path / "out")
    model = load("AutoModelForSeq2SeqLM", tmp_path / "out")
    assert model.generate(PROMPT, min_new_tokens=25, forced_eos_token_id=None).shape[1] > 25


@pytest.mark.system
def test_a_resumed_run_keeps_its_models_files_and_so_does_a_run_from_that(labelled, tmp_path):
    folder = chat_model(tmp_path / "in")
    ml.run(tiny_config(labelled, "lm", {"train.steps": 2}, init=folder, out=tmp_path / "run"), stop_after=1)
    shutil.rmtree(folder)
    ml.resume(tmp_path / "run")
    ml.export(tmp_path / "run@2", tmp_path / "out")
    ml.run(tiny_config(labelled, "lm", {"train.steps": 2}, init=tmp_path / "run", out=tmp_path / "next"))
    for export in ("run/export", "out", "next/export"):
        assert_is_chat_model(tmp_path / export)


@pytest.mark.system
def test_the_cards_command_repeats_the_run(labelled, tmp_path, cli, monkeypatch):
    held_out = f"dev={labelled / 'pairs.csv'}"
    settings = {"train.steps": 2, "optimizer.lr": 0.01, "eval.data": [held_out]}
    result = ml.run(
        tiny_config(labelled, "classify", settings, init=encoder_in(labelled), out=tmp_path / "a")
    )
    card = (result.out / "export/README.md").read_text()
    assert f"\n    {encoder_in(labelled)}\n" in card
    assert f'data.paths = ["{labelled / "pairs.csv"}"]' in card
    assert "optimizer.lr = 0.01\n" in card
    assert f"| dev | 2 | accuracy | {result.scores['dev']['accuracy']:.6g} |" in card
    for source in (result.out, result.out / "export"):
        ml.export(source, tmp_path / "out")
        assert (tmp_path / "out/README.md").read_text() == card
        shutil.rmtree(tmp_path / "out")

    monkeypatch.chdir(result.out / "export")
    assert cli(*shlex.split(card.splitlines()[-1])[1:], "--devices", 1)[0] == 0
    first, second = (result.out / "export" / name / "model.safetensors" for name in (".", "run/export"))
    assert first.read_bytes() == second.read_bytes()

    ml.resume(result.out, set={"train.steps": 3})
    assert "step 2: train.steps from 2 to 3" in (result.out / "export/README.md").read_text()


@pytest.mark.exhaustive
def test_a_loops_export_has_a_card_too(labelled, tmp_path):
    settings = {"train.steps": 2, "eval.data": [f"dev={labelled / 'pairs.csv'}"]}
    loop = ml.Loop(tiny_config(labelled, "classify", settings, init=encoder_in(labelled)))
    next(iter(loop))
    accuracy = loop.evaluate()["dev"]["accuracy"]
    loop.export(tmp_path)
    assert f"| dev | 1 | accuracy | {accuracy:.6g} |" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(("family", "head"), [("GPT2", "LMHeadModel"), ("Llama", "ForCausalLM")])
def test_bfloat16_shards_hold_the_weights_as_torch_rounds_them(tmp_path, cli, family, head):
    expected = make(family, head, tmp_path / "in").bfloat16().state_dict()
    out = tmp_path / "out"
    assert cli("export", tmp_path / "in", "--out", out, "--dtype", "bfloat16", "--shard-mb", 0.009)[0] == 0
    index = read(out / "model.safetensors.index.json")
    files = {path.name: safetensors.numpy.load_file(path) for path in out.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in files for name in files[file]}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in files.values()]
    assert (len(sizes) > 1, max(sizes) <= 9000, sum(sizes)) == (True, True, index["metadata"]["total_size"])
    torch.testing.assert_close(load(family + head, out).state_dict(), expected, rtol=0, atol=0)


def test_an_export_holds_one_shard_at_a_time(tmp_path):
    make("Llama", "ForCausalLM", tmp_path / "in", num_hidden_layers=16, intermediate_size=4096)
    ml.export(tmp_path / "in", tmp_path / "whole", dtype="bfloat16")
    tracemalloc.start()
    ml.export(tmp_path / "in", tmp_path / "shards", dtype="bfloat16", shard_mb=0.6)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "whole/model.safetensors").stat().st_size / 4  # Less than one stack.


@pytest.mark.system
def test_a_runs_shards_are_its_export_rounded_and_are_read_a_weight_at_a_time(
    unbroken, tmp_path, monkeypatch
):
    read_weights = Checkpoint.read
    weights = []

    def reading(self, like, layout):
        assert not any(each() is not None for each in weights)
        restored = read_weights(self, like, layout)
        (param,) = restored["model"].values()
        weights.append(weakref.ref(param))
        return restored

    monkeypatch.setattr(Checkpoint, "read", reading)
    monkeypatch.setattr(tensor_map, "_LARGE_STACK", 2000)
    ml.export(unbroken, tmp_path, dtype="bfloat16", shard_mb=0.005)
    assert weights
    assert (tmp_path / "model.safetensors.index.json").is_file()
    expected = load("AutoModelForPreTraining", unbroken / "export").bfloat16().state_dict()
    torch.testing.assert_close(
        load("AutoModelForPreTraining", tmp_path).state_dict(), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_file_has_the_bytes_that_safetensors_writes(tmp_path, dtype):
    tensors = {"b": np.arange(6).reshape(2, 3).astype(dtype), "a.weight": np.ones(5, dtype)}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    shards.write_shards(tmp_path, tensors.items(), shapes=shapes, dtype=np.dtype(dtype), shard_mb=1)
    assert (tmp_path / "model.safetensors").read_bytes() == safetensors.numpy.save(tensors, {"format": "pt"})


def test_shards_replace_the_whole_file_of_an_earlier_export(tmp_path):
    tensors = {name: np.ones(300, np.float32) for name in "ab"}
    options = {"shapes": dict.fromkeys(tensors, (300,)), "dtype": np.dtype("float32")}
    for limit in (1, 0.002):
        shards.write_shards(tmp_path, tensors.items(), shard_mb=limit, **options)
    names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names, "model.safetensors.index.json"]


@pytest.mark.parametrize("beside_weights", [True, False])
def test_an_adapter_is_never_ignored(labelled, tmp_path, cli, beside_weights):
    folder = tmp_path / "adapter"
    shutil.copytree(encoder_in(labelled), folder) if beside_weights else folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    for command in (
        ["export", folder, "--out", tmp_path / "out"],
        ["predict", folder, "--data", labelled / "pairs.csv"],
        ["train", "classify", "--init", folder, "--data", labelled / "pairs.csv", "--out", tmp_path / "out"],
        ["index", labelled / "passages.jsonl", "--encoder", folder, "--out", tmp_path / "out"],
    ):
        status, _, error = cli(*command)
        assert (status, "has no adapter_model.safetensors" in error) == (2, True)


def test_the_length_that_an_export_states_for_transformers_yields_to_a_target_length(tmp_path):
    make_t5(tmp_path / "in", version="1.1")
    ml.export(tmp_path / "in", out := tmp_path / "out")
    assert load("AutoModelForSeq2SeqLM", out).generation_config.max_new_tokens == 256
    assert "max_new_tokens" not in open_pretrained(str(out)).generation
    ml.export(out, chosen := tmp_path / "chosen")
    update(chosen / "generation_config.json", {"max_new_tokens": 30})
    assert open_pretrained(str(chosen)).generation["max_new_tokens"] == 30


@pytest.mark.system
def test_a_bart_classifier_from_scratch_predicts_the_same_in_transformers(labelled, tmp_path):
    config = tiny_config(labelled, "classify", {"train.steps": 1}, set={"model.architecture": "bart"})
    export = ml.run(config.override({"out": tmp_path / "run", "eval.data": ()})).out / "export"
    texts = {"premise": "w1 w2 w3", "hypothesis": "w4 w5"}
    inputs = transformers.AutoTokenizer.from_pretrained(export)(*texts.values(), return_tensors="pt")
    expected = load("AutoModelForSequenceClassification", export)(**inputs).logits.softmax(-1).max().item()
    (file := tmp_path / "texts.jsonl").write_text(json.dumps(texts))
    assert ml.predict(export, file, devices=1)[0]["score"] == pytest.approx(expected, abs=1e-5)
