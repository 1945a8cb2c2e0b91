"""T5 as T5X and Mesh TensorFlow store it: its tensors' names, and the config that their shapes imply."""

import re
from collections.abc import Mapping
from typing import Any

from meshloom.errors import require
from meshloom.pretrained.tensors import Tensor

_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"
_T5X = {
    r"^token_embedder/embedding": "shared",
    r"^decoder/logits_dense": "lm_head",
    r"/relpos_bias/rel_embedding": f".{_BIAS}",
    r"/(en|de)coder_norm": ".final_layer_norm",
    r"/layers_(\d+)": r".block.\1.layer",
    r"/pre_(self_)?attention_layer_norm": ".0.layer_norm",
    r"/pre_cross_attention_layer_norm": ".1.layer_norm",
    r"/(self_)?attention": ".0.SelfAttention",
    r"/encoder_decoder_attention": ".1.EncDecAttention",
    r"/(?=query|key|value|out)(\w)\w+": r".\1",
    r"^(encoder.*)/(pre_)?mlp": r"\1.1/mlp",
    r"^(decoder.*)/(pre_)?mlp": r"\1.2/mlp",
    r"/mlp_layer_norm": ".layer_norm",
    r"/mlp/": ".DenseReluDense.",
}
_MESH_TENSORFLOW = {
    r"^shared/embedding": "shared",
    r"^decoder/logits": "lm_head",
    r"^(\w+)/(rms|final_layer)_norm": r"\1.final_layer_norm",
    r"/(block|layer)_0*(\d+)": r".\1.\2",
    r"/rms_norm": ".layer_norm",
}


def rename_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As `transformers` names them and lays them out."""
    is_mesh_tensorflow = "shared/embedding" in tensors
    found = {}
    for name, tensor in tensors.items():
        if re.search(r"_slot_\w+$|^global_step$", name):  # The optimizer's state.
            continue
        name = re.sub(r"/(kernel|scale)$", "", name)
        for pattern, replacement in (_MESH_TENSORFLOW if is_mesh_tensorflow else _T5X).items():
            name = re.sub(pattern, replacement, name)
        found[f"{name.replace('/', '.')}.weight"] = tensor if name == "shared" else tensor.transposed()
    return found


def implied_config(tensors: Mapping[str, Tensor], *, source: str) -> dict[str, Any]:
    """What has no shape, such as the dropout, is as in every released T5."""

    def shape(name: str) -> tuple[int, ...]:
        found = tensors.get(f"{name}.weight")
        require(
            found and len(found.shape) == 2 and min(found.shape) > 0,
            f"{source} is not a checkpoint of T5, as it has no matrix for {name}. For a BERT, put its "
            "bert_config.json beside it.",
        )
        return tensors[f"{name}.weight"].shape

    def layers(side: str) -> int:
        return len({name.split(".")[2] for name in tensors if name.startswith(f"{side}.block.")})

    vocab, embed = shape("shared")
    buckets, heads = shape(f"encoder.{_BIAS}")
    return {
        "model_type": "t5",
        "vocab_size": vocab,
        "d_model": embed,
        "d_ff": shape("encoder.block.0.layer.1.DenseReluDense.wo")[1],
        "d_kv": shape("encoder.block.0.layer.0.SelfAttention.q")[0] // heads,
        "num_heads": heads,
        "num_layers": layers("encoder"),
        "num_decoder_layers": layers("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if any(".wi_1." in name for name in tensors) else "relu",
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
