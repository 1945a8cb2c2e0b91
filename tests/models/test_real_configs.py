"""The makers' own configs: as sizes, and shrunk, with random weights, against `transformers`."""

import json

import numpy as np
import pytest
from logits import head_logits
from peers import load, make_from_json, their_logits, torch, transformers

import meshloom as ml
from meshloom.planning.sketch import sketch

IDS = [(7 * n) % 90 + 3 for n in range(150)]  # Past one block of queries.
SIZES = {
    "mistral-nemo": "mistral-nemo-instruct-2407",
    "qwen2-7b": "qwen2.5-7b-instruct",
    "qwen3-0.6b": "qwen3-0.6b",
    "mixtral-8x7b": "mixtral-8x7b-v0.1",
    "qwen3_moe-30b-a3b": "qwen3-30b-a3b",
    "gemma2-2b": "gemma-2-2b",
    "gemma3-1b": "gemma-3-1b-it",
    "gemma3-27b": "gemma-3-27b",
}


def shrunk(stated):
    """With its own heads, positions and constants. The window is shorter than the input."""
    heads = stated["num_attention_heads"]
    small = {"hidden_size": 4 * heads, "intermediate_size": 24, "vocab_size": 128, "num_hidden_layers": 7}
    small |= {"bos_token_id": 2, "eos_token_id": 1}
    if "moe_intermediate_size" in stated:
        small["moe_intermediate_size"] = 8
    if "head_dim" in stated:
        small["head_dim"] = 16
    if stated.get("sliding_window"):
        small["sliding_window"] = 20
    if "layer_types" in stated:
        small["layer_types"] = stated["layer_types"][:7]
    return stated | small


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("size", "folder"), SIZES.items())
def test_a_size_is_its_makers_config(shared, size, folder):
    ours, theirs = (
        sketch(ml.recipes.lm(size=each)).config.model for each in (size, shared / "models" / folder)
    )
    assert ours == theirs


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "folder", [*list(SIZES.values())[:-1], "mistral-7b-v0.1-shrunk", "llama-3.2-1b-shrunk"]
)
def test_logits_agree_on_input_longer_than_the_window(shared, folder, tmp_path):
    theirs = make_from_json(shrunk(config_in(shared / "models" / folder)), "lm", tmp_path, noise=0.1)
    np.testing.assert_allclose(head_logits(tmp_path, IDS), their_logits(theirs, IDS), atol=1e-4)


@pytest.mark.system
def test_of_a_multimodal_gemma_the_text_model_loads_and_the_rest_is_named(shared, tmp_path, caplog):
    stated = config_in(shared / "models/gemma-3-27b")
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    stated |= {
        "text_config": shrunk(stated["text_config"]),
        "vision_config": stated["vision_config"] | vision,
    }
    theirs = make_from_json(stated, "lm", tmp_path / "in", noise=0.1)
    assert isinstance(theirs, transformers.Gemma3ForConditionalGeneration)
    expected = their_logits(theirs, IDS)
    np.testing.assert_allclose(head_logits(tmp_path / "in", IDS), expected, atol=1e-4)
    assert "vision_tower" in caplog.text
    ml.export(tmp_path / "in", tmp_path / "out")
    back = load("AutoModelForCausalLM", tmp_path / "out", attn_implementation="eager", dtype=torch.float32)
    np.testing.assert_allclose(their_logits(back, IDS), expected, atol=1e-5)
