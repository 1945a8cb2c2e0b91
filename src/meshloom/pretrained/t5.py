"""T5 as `transformers` stores it, and the original Transformer, which it lacks, under like names."""

from dataclasses import replace

from meshloom.models import t5, transformer
from meshloom.models.encoder_decoder import START
from meshloom.pretrained.family import Family


def _side(side: str, *attentions: tuple[str, str]) -> dict[str, str]:
    ours = f"{side}.stack.blocks"
    theirs = f"{side}.block.{{}}.layer"
    names = {
        f"{side}.bias.table": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        f"{side}.norm": f"{side}.final_layer_norm",
        f"{ours}.mlp.up": f"{theirs}.{len(attentions)}.DenseReluDense.wi",
        f"{ours}.mlp.gated": f"{theirs}.{len(attentions)}.DenseReluDense.wi_1",
        f"{ours}.mlp.down": f"{theirs}.{len(attentions)}.DenseReluDense.wo",
        f"{ours}.mlp_norm": f"{theirs}.{len(attentions)}.layer_norm",
    }
    for number, (attention, name) in enumerate(attentions):
        names[f"{ours}.{attention}_norm"] = f"{theirs}.{number}.layer_norm"
        for part in ("query", "key", "value", "out"):
            names[f"{ours}.{attention}.{part}"] = f"{theirs}.{number}.{name}.{part[0]}"
    return names


_SELF = ("attention", "SelfAttention")
_CROSS = ("cross", "EncDecAttention")
_BODY = {
    "words": "shared.weight",
    "target_words": "decoder.embed_tokens.weight",
    "output": "lm_head.weight",
    **_side("encoder", _SELF),
    **_side("decoder", _SELF, _CROSS),
}
_KEYS = {
    "layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "embed": "d_model",
    "heads": "num_heads",
    "mlp": "d_ff",
    "vocab": "vocab_size",
    "attention_dropout": "dropout_rate",
    "dropout": "dropout_rate",  # Of two settings with one key, the later is exported.
    "norm_epsilon": "layer_norm_epsilon",
    "init_std": "initializer_factor",
    "tie_output": "tie_word_embeddings",
}

T5 = Family(
    title="T5",
    prefix="",
    roots=("",),
    defaults=replace(t5.SIZES["small"], vocab=32_128, attention_dropout=0.1),
    keys={
        **_KEYS,
        "head": "d_kv",
        "buckets": "relative_attention_num_buckets",
        "max_distance": "relative_attention_max_distance",
    },
    fixed={"is_encoder_decoder": True, "decoder_start_token_id": START},
    body=_BODY,
    gated={path: f"{name}_0" for path, name in _BODY.items() if path.endswith("mlp.up")},
    heads={"none": {}, "seq2seq": {}},
    tied=dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), "shared.weight"),
)

TRANSFORMER = replace(
    T5,
    title="Transformer",
    defaults=replace(transformer.SIZES["base"], vocab=32_768),
    keys={
        **_KEYS,
        **{name: name for name in ("attention_dropout", "activation", "share_embeddings", "norm_first")},
    },
    tied={},
)
