"""BERT as `transformers` and Google's original code store it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from meshloom.data.files import write_whole
from meshloom.data.jsonio import read_json_object
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.mesh.param import LAYER, Param, named_params
from meshloom.models.bert import BertConfig, PretrainingBert

CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "embed": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
    "vocab": "vocab_size",
    "positions": "max_position_embeddings",
    "types": "type_vocab_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "norm_epsilon": "layer_norm_eps",
    "init_std": "initializer_range",
}
# Options that would make it another model, with the only value that is supported.
_FIXED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}

_TABLES = {
    "encoder.words": "bert.embeddings.word_embeddings.weight",
    "encoder.positions": "bert.embeddings.position_embeddings.weight",
    "encoder.types": "bert.embeddings.token_type_embeddings.weight",
    "word_bias": "cls.predictions.bias",
}
_LAYERS = {
    "encoder.norm": "bert.embeddings.LayerNorm",
    "encoder.stack.blocks.attention.query": "bert.encoder.layer.{}.attention.self.query",
    "encoder.stack.blocks.attention.key": "bert.encoder.layer.{}.attention.self.key",
    "encoder.stack.blocks.attention.value": "bert.encoder.layer.{}.attention.self.value",
    "encoder.stack.blocks.attention.out": "bert.encoder.layer.{}.attention.output.dense",
    "encoder.stack.blocks.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
    "encoder.stack.blocks.mlp.up": "bert.encoder.layer.{}.intermediate.dense",
    "encoder.stack.blocks.mlp.down": "bert.encoder.layer.{}.output.dense",
    "encoder.stack.blocks.mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
    "pooler": "bert.pooler.dense",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "next_sentence": "cls.seq_relationship",
}


def read_config(path: Path) -> dict[str, Any]:
    """The fields of BertConfig that a bert_config.json sets."""
    config = read_json_object(path)
    for key, supported in {**_FIXED, "embedding_size": config.get("hidden_size")}.items():
        require(
            config.get(key, supported) == supported,
            f"{path}: {key} is {config.get(key)!r}, and only {supported!r} is supported. Remove it.",
        )
    missing = [
        CONFIG_KEYS[name] for name in ("layers", "embed", "heads", "mlp") if CONFIG_KEYS[name] not in config
    ]
    require(not missing, f"{path}: lacks {', '.join(missing)}. Check that it is a BERT config.")
    return {name: config[key] for name, key in CONFIG_KEYS.items() if key in config}


def to_tensors(model: PretrainingBert, fetch: Callable[[Param], np.ndarray]) -> dict[str, np.ndarray]:
    """A model, or its gradient, in float32 and in the names and shapes of BertForPreTraining."""
    tensors = {}
    for path, param in named_params(model).items():
        owner, _, part = path.rpartition(".")
        name = _TABLES.get(path) or f"{_LAYERS[owner]}.{'bias' if part == 'bias' else 'weight'}"
        layers = fetch(param).reshape(param.sizes.get(LAYER, 1), *map(param.count, param.sides))
        for number, value in enumerate(layers):
            # torch.nn.Linear holds outputs by inputs.
            tensors[name.format(number)] = np.ascontiguousarray(value.T if part == "weight" else value, "f4")
    return tensors


def export(tensors: dict[str, np.ndarray], config: BertConfig, tokenizer: Tokenizer, folder: Path) -> None:
    described = {
        "architectures": ["BertForPreTraining"],
        **_FIXED,
        **{key: getattr(config, name) for name, key in CONFIG_KEYS.items()},
        "pad_token_id": tokenizer.ids.get(tokenizer.specials.get("pad", "")),
    }
    write_whole(folder / "model.safetensors", safetensors.numpy.save(tensors, metadata={"format": "pt"}))
    write_whole(folder / "config.json", json.dumps(described, indent=2) + "\n")
    tokenizer.save(folder, max_length=config.positions)
