"""Llama's own settings, against `transformers`. The promises' tests have what it shares with the others."""

import json
import math

import jax
import numpy as np
import pytest
from logits import decoder_logits
from peers import load, make, torch

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.models.config import Head
from meshloom.planning.sketch import sketch

IDS = [(7 * n) % 250 + 2 for n in range(150)]  # Past one block of queries.
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 100,
}
VARIANTS = {
    "3.2": {
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA_3 | {"rope_theta": 500.0},
    },
    "with biases and one key-value head": {
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4},
    },
}


def their_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def reconfigure(folder, *, without=(), **changes):
    stated = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in stated.items() if k not in without}))


@pytest.mark.optimised
@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_logits_agree_on_import_and_on_export_in_either_spelling_of_rope(changes, tmp_path):
    theirs = make("Llama", "ForCausalLM", tmp_path / "in", max_position_embeddings=800, **changes)
    np.testing.assert_allclose(decoder_logits(tmp_path / "in", IDS), their_logits(theirs), atol=1e-4)
    for number, spelling in enumerate([["rope_parameters"], ["rope_theta", "rope_scaling"]]):
        ml.export(tmp_path / "in", out := tmp_path / str(number))
        reconfigure(out, without=spelling)
        np.testing.assert_allclose(
            their_logits(load("AutoModelForCausalLM", out)), their_logits(theirs), atol=1e-5
        )
        assert open_pretrained(str(out)).model == open_pretrained(str(tmp_path / "in")).model


def test_a_config_of_the_first_llama_takes_the_defaults_of_transformers(tmp_path):
    make("Llama", "ForCausalLM", tmp_path, num_key_value_heads=4)
    newer = ["num_key_value_heads", "head_dim", "rope_parameters", "attention_bias", "mlp_bias"]
    reconfigure(tmp_path, without=[*newer, "tie_word_embeddings", "rms_norm_eps", "max_position_embeddings"])
    expected = their_logits(load("LlamaForCausalLM", tmp_path))
    np.testing.assert_allclose(decoder_logits(tmp_path, IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling is of the type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters is of the type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor, high_freq_factor"),
        ({"rope_scaling": "linear"}, "must be a JSON object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"num_key_value_heads": 3}, "kv_heads is 3, which does not divide"),
        ({"head_dim": 5}, "need an even one"),
        ({"is_causal": False}, "is_causal is False"),
    ],
)
def test_what_would_be_another_model_is_refused_by_name(changes, message, tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape, **changes}))
    with pytest.raises(ml.InputError, match=f"{tmp_path}: .*{message}"):
        open_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("size", "weights"),
    [
        ("135m", 134_515_008),
        ("360m", 361_821_120),
        ("1b", 1_235_814_400),
        ("3b", 3_212_749_824),
        ("8b", 8_030_261_248),
        ("70b", 70_553_706_496),
    ],
)
def test_each_size_has_its_published_number_of_weights(size, weights):
    model = sketch(ml.recipes.lm(size=f"llama-{size}")).config.model
    assert sum(math.prod(x.shape) for x in jax.tree.leaves(model.abstract(Head("lm")))) == weights


@pytest.mark.parametrize(("size", "folder"), [("8b", "llama-3.1-8b"), ("70b", "llama-3.1-70b-instruct")])
def test_the_large_sizes_are_metas_configs(shared, size, folder):
    ours, theirs = (
        sketch(ml.recipes.lm(size=each)).config.model
        for each in (f"llama-{size}", shared / "models" / folder)
    )
    assert ours == theirs


def test_a_size_may_also_follow_the_architecture():
    assert ml.recipes.lm(size="tiny", set={"model.architecture": "llama"}) == ml.recipes.lm(size="llama-tiny")


def test_a_folder_with_the_name_of_a_size_is_still_that_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make("Llama", "ForCausalLM", tmp_path / "llama-tiny")
    assert ml.recipes.lm(size="llama-tiny") == ml.recipes.lm(size="./llama-tiny")


@pytest.mark.parametrize(
    ("recipe", "size", "message"),
    [
        ("lm", "llama-7b", "Choose from llama-tiny, llama-135m"),
        ("lm", "llama-3.1-8b", "Choose from llama-tiny"),
        ("lm", "HuggingFaceTB/SmolLM2-135M", "use --init"),
        ("qa", "llama-tiny", "qa is not for a llama"),
    ],
)
def test_a_wrong_size_says_what_there_is(recipe, size, message):
    with pytest.raises(ml.InputError, match=message):
        getattr(ml.recipes, recipe)(size=size)
