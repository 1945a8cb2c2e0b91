"""Promise 13 for adapters: ours in PEFT, and PEFT's here."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from labelled import tiny_config
from logits import head_logits
from peers import load, make, make_t5, their_logits, torch, transformers

import meshloom as ml

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = [5, 17, 9, 40, 33, 8, 21, 2]
LARGE_STEPS = {"train.steps": 2, "optimizer.lr": 0.05, "optimizer.warmup": 0, "lora.rank": 3}
CLASSIFIER = "ForSequenceClassification"
slow = pytest.mark.exhaustive


def make_base(family, head, folder):
    if family == "T5":
        return make_t5(folder, version=head)
    return make(family, head, folder, **{"tie_word_embeddings": True} if family == "Llama" else {})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("family", "head", "case", "settings"),
    [
        ("GPT2", "LMHeadModel", "completions", {"lora.rslora": True, "lora.alpha": 5}),
        (
            "Llama",
            "ForCausalLM",
            "completions",
            {"lora.targets": "q_proj,layers.1.mlp", "lora.full": "lm_head"},
        ),
        pytest.param("Roberta", "ForMaskedLM", "regression", {}, marks=slow),
        pytest.param("T5", "1.0", "seq2seq", {"lora.full": "shared"}, marks=slow),
        pytest.param("T5", "1.1", "seq2seq", {}, marks=pytest.mark.system),
        pytest.param("Bert", "ForMaskedLM", "classify", {"lora.full": "layer.1.output"}, marks=slow),
        pytest.param("Bert", "ForMaskedLM", "tag", {"train.freeze": "layer.0"}, marks=slow),
        pytest.param("DistilBert", "ForMaskedLM", "classify", {}, marks=slow),
        pytest.param("Albert", "ForMaskedLM", "classify", {}, marks=slow),
        pytest.param("ModernBert", "ForMaskedLM", "classify", {}, marks=slow),
        pytest.param("Bart", "ForConditionalGeneration", "seq2seq", {"data.target_length": 16}, marks=slow),
        pytest.param("Bart", "ForConditionalGeneration", "classify", {}, marks=slow),
        pytest.param("Qwen2", "ForCausalLM", "completions", {"lora.full": "norm"}, marks=slow),
        pytest.param("Qwen3", "ForCausalLM", "classify", {}, marks=slow),
        pytest.param("Mistral", "ForCausalLM", "completions", {}, marks=slow),
        pytest.param("Gemma3", "ForCausalLM", "completions", {}, marks=slow),
        pytest.param("Mixtral", "ForCausalLM", "completions", {}, marks=slow),
        pytest.param("Qwen3Moe", "ForCausalLM", "completions", {"lora.full": "norm"}, marks=slow),
    ],
)
def test_our_adapter_in_peft_and_the_merged_export_give_the_trained_models_logits(
    labelled, tmp_path, family, head, case, settings
):
    make_base(family, head, tmp_path / "base")
    chosen = LARGE_STEPS | settings | {"out": tmp_path / "run"}
    result = ml.run(tiny_config(labelled, case, chosen, init=tmp_path / "base"))
    out = result.out
    stated = json.loads((out / "export/config.json").read_text())
    [name] = stated["architectures"]
    merged = their_logits(load(name, out / "export"), IDS)

    labels = {"num_labels": len(stated["id2label"])} if "id2label" in stated else {}
    base = getattr(transformers, name).from_pretrained(tmp_path / "base", **labels).eval()
    base.config.pad_token_id = stated.get("pad_token_id")
    untrained = their_logits(base, IDS)
    assert_close(their_logits(peft.PeftModel.from_pretrained(base, out / "adapter").eval(), IDS), merged)
    assert np.abs(merged - untrained).max() > 0.02
    assert_close(head_logits(out / "adapter", IDS), merged)
    assert_close(head_logits(out, IDS, model=result.state.model), head_logits(out, IDS))
    assert case == "regression" or np.allclose(head_logits(out, IDS), merged, atol=2e-4, rtol=2e-4)


def make_adapter(folder, family="Llama", head="ForCausalLM", *, model_class=None, **options):
    """Gives PEFT's logits."""
    base = make_base(family, head, folder / "base")
    model_class = getattr(transformers, model_class) if model_class else type(base)
    labels = {"num_labels": 3} if options.get("task_type") == "SEQ_CLS" else {}
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model_class.from_pretrained(folder / "base", **labels), config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "adapter")
    return their_logits(model, IDS)


UNEVEN = {"rank_pattern": {"k_proj": 1}, "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 7}}


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, **UNEVEN},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "use_dora": True},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"family": "GPT2", "head": "LMHeadModel", "bias": "all", "use_dora": True},
        {"family": "Bert", "head": "Model", "model_class": f"Bert{CLASSIFIER}", "task_type": "SEQ_CLS"},
        pytest.param({"family": "Mixtral", "target_modules": ["q_proj", "v_proj"]}, marks=slow),
        pytest.param({"family": "T5", "head": "1.0", "task_type": "SEQ_2_SEQ_LM"}, marks=slow),
    ],
    ids=str,
)
def test_an_adapter_of_peft_gives_its_logits_here_and_in_an_export(tmp_path, options):
    expected = make_adapter(tmp_path, **options)
    assert_close(head_logits(tmp_path / "adapter", IDS), expected)
    ml.export(tmp_path / "adapter", tmp_path / "merged")
    [name] = json.loads((tmp_path / "merged/config.json").read_text())["architectures"]
    assert_close(their_logits(load(name, tmp_path / "merged"), IDS), expected)  # Its head is not tied again.


@slow
def test_an_adapter_of_stacked_experts_is_refused_by_name(tmp_path):
    make_adapter(tmp_path, "Mixtral", target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(ml.InputError, match=r"target_parameters .*merge_and_unload"):
        head_logits(tmp_path / "adapter", IDS)


def test_a_run_goes_on_with_an_adapter_and_gives_one_for_the_same_base(labelled, tmp_path):
    expected = make_adapter(tmp_path, target_modules=["q_proj", "k_proj", "lm_head"], **UNEVEN)
    standing_still = {"train.steps": 1, "optimizer.lr": 0, "lora.rank": 4, "out": tmp_path / "run"}
    config = tiny_config(labelled, "completions", standing_still, init=tmp_path / "adapter")
    out = ml.run(config).out

    stated = json.loads((out / "adapter/adapter_config.json").read_text())
    assert stated["base_model_name_or_path"] == str(tmp_path / "base")
    assert (stated["r"], stated["lora_alpha"], stated["target_modules"]) == (4, 3, ["k_proj", "q_proj"])
    assert_close(their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), IDS), expected)
    factors = safetensors.numpy.load_file(out / "adapter/adapter_model.safetensors")
    assert all(a.any(axis=1).all() for name, a in factors.items() if "lora_A" in name), "a rank cannot learn"

    for changes, problem in [
        ({"lora.rank": 1}, "Give --lora 2 or more"),
        ({"lora.targets": "q_proj"}, "k_proj"),
    ]:
        with pytest.raises(ml.InputError, match=problem):
            ml.run(config.override(changes | {"out": tmp_path / "other"}))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"a_key_of_the_future": True}, "a_key_of_the_future"),
        ({"lora_alpha": "large"}, "lora_alpha .* must be a number"),
        ({"base_model_name_or_path": None}, "does not say what its base is"),
        ({"base_model_name_or_path": "./gone"}, "base cannot be opened"),
    ],
)
def test_what_an_adapter_asks_for_and_is_not_done_is_refused_by_name(tmp_path, changes, problem):
    make_adapter(tmp_path)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ml.InputError, match=problem):
        ml.load(tmp_path / "adapter")


def test_an_adapter_beside_a_whole_model_is_applied_to_that(tmp_path):
    expected = make_adapter(tmp_path)
    both = shutil.copytree(
        tmp_path / "adapter", (tmp_path / "base").rename(tmp_path / "both"), dirs_exist_ok=True
    )
    assert_close(head_logits(both, IDS), expected)


def test_an_adapter_that_unties_what_cannot_be_untied_is_refused(tmp_path):
    make_adapter(tmp_path, "GPT2", "LMHeadModel", modules_to_save=["lm_head"])
    with pytest.raises(ml.InputError, match=r"makes lm_head\.weight differ"):
        ml.load(tmp_path / "adapter")
