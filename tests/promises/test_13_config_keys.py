"""Promise 13: each key of config.json means what it does to `transformers`, or is refused by name."""

import dataclasses
import json

import numpy as np
import pytest
from logits import head_logits
from peers import load, make_from_json, their_logits, transformers

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.models.registry import FAMILIES

IDS = [0, *((7 * n) % 90 + 3 for n in range(38)), 2]  # Longer than any window here.
SHAPE = {"vocab_size": 96, "num_hidden_layers": 4, "hidden_size": 16, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 24, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
IDS_ONLY = {key: SHAPE[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
DECODER = SHAPE | {"num_key_value_heads": 2}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
SHAPES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "albert", "modernbert"], SHAPE),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"], DECODER),
    "mixtral": DECODER,
    "qwen3_moe": DECODER | {"moe_intermediate_size": 12},
    "distilbert": IDS_ONLY | {"n_layers": 2, "dim": 16, "n_heads": 2, "hidden_dim": 24},
    "gpt2": IDS_ONLY | {"n_layer": 2, "n_embd": 16, "n_head": 2},
    "t5": IDS_ONLY
    | {"num_layers": 2, "d_model": 16, "num_heads": 2, "d_ff": 24, "decoder_start_token_id": 0},
    "bart": IDS_ONLY | BART | {"encoder_attention_heads": 2, "decoder_attention_heads": 2},
}

S, F = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 3.0}
BERT = {"hidden_act": "relu", "layer_norm_eps": 0.1, "max_position_embeddings": 50, "type_vocab_size": 3}
BERT |= {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3, "initializer_range": 0.1}
LLAMA = {"head_dim": 16, "rms_norm_eps": 0.1, "max_position_embeddings": 64, "initializer_range": 0.1}
LLAMA |= {"attention_dropout": 0.3}
UNTIED = LLAMA | {"hidden_act": "gelu", "tie_word_embeddings": True}
GEMMA = LLAMA | {"hidden_activation": "relu", "tie_word_embeddings": False, "attention_bias": True}
GEMMA |= {"sliding_window": 5, "query_pre_attn_scalar": 7, "final_logit_softcapping": 2.0}
SPARSE = UNTIED | {"num_experts_per_tok": 3, "output_router_logits": True, "router_aux_loss_coef": 0.3}
SPARSE |= {"sliding_window": 6, "rope_parameters": LINEAR | {"rope_theta": 50.0}}
MODERN = {"hidden_activation": "relu", "classifier_activation": "silu", "norm_eps": 0.1, "local_attention": 7}
MODERN |= dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
MODERN |= dict.fromkeys(["embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"], 0.2)
MODERN |= {"max_position_embeddings": 64, "initializer_range": 0.1}

# Each is a type, a head, and keys away from their defaults. With none, the defaults themselves are compared.
VARIANTS = [
    ("bert", "masked-lm", BERT | {"classifier_dropout": 0.4}),
    ("roberta", "masked-lm", BERT | {"classifier_dropout": 0.4}),
    ("xlm-roberta", "classify", BERT | {"classifier_dropout": 0.4}),
    (
        "distilbert",
        "masked-lm",
        {"activation": "relu", "max_position_embeddings": 50, "sinusoidal_pos_embds": True}
        | {"dropout": 0.2, "attention_dropout": 0.3, "seq_classif_dropout": 0.4, "initializer_range": 0.1},
    ),
    ("albert", "classify", {}),
    ("albert", "masked-lm", BERT | {"embedding_size": 8, "classifier_dropout_prob": 0.4}),
    ("modernbert", "classify", {}),
    (
        "modernbert",
        "classify",
        MODERN
        | {"classifier_pooling": "mean", "global_attn_every_n_layers": 2, "rope_scaling": LINEAR}
        | {"global_rope_theta": 50.0, "local_rope_theta": 7.0},
    ),
    (
        "modernbert",
        "masked-lm",
        {"local_attention": 8, "decoder_bias": False, "layer_types": [F, S, S, S]}
        | {"rope_parameters": {F: {"rope_theta": 9.0}, S: {"rope_theta": 70.0}}},
    ),
    (
        "gpt2",
        "lm",
        {"n_positions": 50, "n_inner": 20, "activation_function": "relu", "layer_norm_epsilon": 0.1}
        | {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.3, "initializer_range": 0.1},
    ),
    (
        "llama",
        "lm",
        UNTIED
        | {"attention_bias": True, "mlp_bias": True}
        | {
            "rope_parameters": YARN
            | {"rope_theta": 50.0, "beta_fast": 2, "beta_slow": 0.3, "truncate": False}
        },
    ),
    ("mistral", "lm", {}),
    (
        "mistral",
        "lm",
        UNTIED
        | {"sliding_window": 6, "rope_parameters": YARN | {"rope_theta": 50.0, "attention_factor": 1.5}},
    ),
    ("qwen2", "lm", {"sliding_window": 6, "max_window_layers": 1}),  # Which do nothing by themselves.
    (
        "qwen2",
        "lm",
        UNTIED
        | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1, "rope_theta": 50.0}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    ),
    (
        "qwen2",
        "classify",
        {"use_sliding_window": True, "sliding_window": 3, "layer_types": [S, F, F, S]}
        | {"rope_parameters": LINEAR | {"rope_theta": 50.0}},
    ),
    ("qwen3", "lm", {}),
    (
        "qwen3",
        "lm",
        UNTIED
        | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 3}
        | {"layer_types": [F, S, F, S]}
        | {"rope_parameters": YARN | {"rope_theta": 50.0, "mscale": 3.0, "mscale_all_dim": 0.5}},
    ),
    ("mixtral", "lm", SPARSE | {"num_local_experts": 5}),
    (
        "qwen3_moe",
        "lm",
        SPARSE
        | {"num_experts": 5, "norm_topk_prob": True, "attention_bias": True}
        | {"use_sliding_window": True, "max_window_layers": 3},  # Which this type does not read.
    ),
    ("gemma2", "lm", {"sliding_window": 6}),
    (
        "gemma2",
        "lm",
        GEMMA
        | {"attn_logit_softcapping": 0.5, "layer_types": [F, S, S, S]}
        | {"rope_parameters": LINEAR | {"rope_theta": 50.0}},
    ),
    ("gemma3_text", "lm", {"sliding_window": 6, "num_hidden_layers": 7}),
    (
        "gemma3_text",
        "classify",
        {"sliding_window": 6, "sliding_window_pattern": 2, "head_dim": 8}
        | {"rope_theta": 50.0, "rope_local_base_freq": 7.0, "rope_scaling": LINEAR},
    ),
    (
        "gemma3_text",
        "lm",
        GEMMA
        | {"layer_types": [F, S, S, F]}
        | {
            "rope_parameters": {
                F: YARN | {"rope_theta": 9.0},
                S: {"rope_type": "default", "rope_theta": 70.0},
            }
        },
    ),
    (
        "t5",
        "seq2seq",
        {"d_kv": 6, "num_decoder_layers": 1, "feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.1}
        | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
        | {"dropout_rate": 0.2, "initializer_factor": 0.5},
    ),
    ("bart", "classify", {}),
    (
        "bart",
        "seq2seq",
        {"scale_embedding": True, "activation_function": "relu", "max_position_embeddings": 50}
        | {"decoder_start_token_id": 5, "init_std": 0.1, "classifier_dropout": 0.4}
        | {"dropout": 0.2, "attention_dropout": 0.3, "activation_dropout": 0.4},
    ),
]

# CI has no time for these.
RARE_VARIANTS = [
    ("mixtral", "lm", {"router_aux_loss_coef": 0.3}),
    ("qwen3_moe", "classify", {"num_local_experts": 12, "sliding_window": 6}),
]

ANY_ENCODER = {"tie_word_embeddings": False}
ANY_BERT = ANY_ENCODER | {"is_decoder": True, "add_cross_attention": True}
REFUSED = {
    "bert": ANY_BERT | {"position_embedding_type": "relative_key", "embedding_size": 8},
    "roberta": ANY_BERT | {"pad_token_id": 0},
    "xlm-roberta": ANY_BERT | {"pad_token_id": 0},
    "distilbert": ANY_ENCODER | {"pruned_heads": {"0": [1]}},
    "albert": ANY_ENCODER | {"num_hidden_groups": 2, "inner_group_num": 2},
    "modernbert": ANY_ENCODER
    | {"sliding_window": 4, "layer_types": [S, F, S, F], "rope_parameters": {S: LINEAR}},
    "gpt2": ANY_ENCODER
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "add_cross_attention": True},
    "llama": {"quantization_config": {"bits": 4}, "per_layer_config": {"1": {"intermediate_size": 8}}},
    "mistral": {"layer_types": [S, F, S, F], "is_causal": False},
    "qwen2": {"layer_types": [S, F, S, F], "rope_scaling": {"type": "longrope"}},
    "qwen3": {"layer_types": [F, F], "partial_rotary_factor": 0.5},
    "mixtral": {"router_jitter_noise": 0.01, "layer_types": [S, F, S, F]},
    "qwen3_moe": {"decoder_sparse_step": 2, "mlp_only_layers": [0], "layer_types": [S, F, S, F]},
    "gemma2": {"use_bidirectional_attention": True, "layer_types": ["chunked_attention"] * 4},
    "gemma3_text": {"use_bidirectional_attention": True, "attn_logit_softcapping": 50.0}
    | {"rope_parameters": {S: LINEAR}, "sliding_window_pattern": 0},
    "t5": {"is_encoder_decoder": False, "decoder_start_token_id": 3},
    "bart": ANY_ENCODER
    | {"encoder_layerdrop": 0.1, "decoder_layerdrop": 0.1, "is_encoder_decoder": False}
    | {"decoder_attention_heads": 4, "decoder_ffn_dim": 8},
}

# Keys that change no logit of a head that we have.
ELSEWHERE = {
    *("use_cache", "pretraining_tp", "reorder_and_upcast_attn", "deterministic_flash_attn"),  # Only speed.
    *("sparse_prediction", "sparse_pred_ignore_index"),
    *("cls_token_id", "sep_token_id", "forced_eos_token_id"),  # Of the tokenizer, and of generation.
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),  # Of other heads.
    "summary_first_dropout",
    "initializer_cutoff_factor",  # Of weights that are drawn, which are not those of `transformers` anyway.
}
ELSEWHERE_FOR = {
    "t5": {"classifier_dropout", "is_decoder", "tie_word_embeddings"},  # The last is in test_12.
    "bart": {"is_decoder"},  # Only BartForCausalLM reads it.
    "distilbert": {"qa_dropout"},
}


def stated(model_type, changes):
    return {"model_type": model_type, **SHAPES[model_type], **changes}


@pytest.mark.parametrize("model_type", SHAPES)
def test_no_key_that_transformers_declares_is_left_out_here(model_type):
    theirs = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    theirs -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    varied = {key for each, _, changes in VARIANTS if each == model_type for key in changes}
    known = {
        *SHAPES[model_type],
        *varied,
        *REFUSED[model_type],
        *ELSEWHERE,
        *ELSEWHERE_FOR.get(model_type, ()),
    }
    assert theirs - known == set()
    assert set(SHAPES) == set(FAMILIES) - {"transformer"}  # Which `transformers` lacks.


@pytest.mark.system
@pytest.mark.parametrize(
    ("model_type", "head", "changes"),
    [*VARIANTS, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in RARE_VARIANTS)],
)
def test_logits_agree_on_import_and_the_export_is_the_same_model(model_type, head, changes, tmp_path, caplog):
    theirs = make_from_json(stated(model_type, changes), head, tmp_path / "in")
    expected = their_logits(theirs, IDS)
    np.testing.assert_allclose(head_logits(tmp_path / "in", IDS), expected, atol=1e-4)

    ml.export(tmp_path / "in", tmp_path / "out")
    back = load(type(theirs).__name__, tmp_path / "out", attn_implementation="eager")
    np.testing.assert_allclose(their_logits(back, IDS), expected, atol=1e-5)
    for key in changes:
        if "drop" in key or "init" in key or "router" in key:
            assert getattr(back.config, key) == changes[key], key
    assert not [record for record in caplog.records if record.name.startswith("meshloom")]


@pytest.mark.parametrize(
    ("model_type", "key"), [(model_type, key) for model_type, keys in REFUSED.items() for key in keys]
)
def test_what_would_be_another_model_is_refused_by_name(model_type, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stated(model_type, {key: REFUSED[model_type][key]})))
    with pytest.raises(ml.InputError, match=f"{tmp_path}: .*{key}"):
        open_pretrained(str(tmp_path))
