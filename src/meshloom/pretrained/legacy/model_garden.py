"""The BERT of TensorFlow's Model Garden, which is also TF-Hub's for TensorFlow 2.

Its variables go by their own names. The keys of a checkpoint are paths through Python objects, which
differ with each release and each model around the encoder.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from meshloom.errors import InputError, require
from meshloom.pretrained.tensors import Tensor

_WORDS = "bert.embeddings.word_embeddings.weight"
_POOLER = "bert.pooler.dense"
_LAYER = r"(?:transformer|encoder)/layer_(\d+)"
_OUR_LAYER = r"bert.encoder.layer.\1"
# The alternatives with `embedding_postprocessor`, `encoder` and `self_attention_output` are the older names.
_TABLES = {
    r"word_embeddings/embeddings": _WORDS,
    r"position_embedding/embeddings|embedding_postprocessor/position_embeddings": (
        "bert.embeddings.position_embeddings.weight"
    ),
    r"type_embeddings/embeddings|embedding_postprocessor/type_embeddings": (
        "bert.embeddings.token_type_embeddings.weight"
    ),
    r"cls/predictions/output_bias/bias": "cls.predictions.bias",
}
_LAYERS = {
    r"(?:embeddings|embedding_postprocessor)/layer_norm": "bert.embeddings.LayerNorm",
    rf"{_LAYER}/self_attention/(query|key|value)": rf"{_OUR_LAYER}.attention.self.\2",
    rf"{_LAYER}/self_attention(?:/attention)?_output": rf"{_OUR_LAYER}.attention.output.dense",
    rf"{_LAYER}/self_attention_layer_norm": rf"{_OUR_LAYER}.attention.output.LayerNorm",
    rf"{_LAYER}/(intermediate|output)": rf"{_OUR_LAYER}.\2.dense",
    rf"{_LAYER}/output_layer_norm": rf"{_OUR_LAYER}.output.LayerNorm",
    r"cls/predictions/transform/(dense|LayerNorm)": r"cls.predictions.transform.\1",
    r"next_sentence/logits": "cls.seq_relationship",
    r"sentence_prediction/logits": "classifier",
}
_PARTS = {"kernel": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
_HEADS_POOLER = r"(?:next_sentence|sentence_prediction)/pooler_dense"
_ANY_HEAD = r"predictions/transform/logits"


def rename_tensors(
    variables: Mapping[str, Tensor], *, attributes: Collection[str], source: str
) -> dict[str, Tensor]:
    """By the names that `transformers` gives them. A variable outside BERT and its heads keeps its own.

    `attributes` are the checkpoint's paths of two steps, such as classifier/kernel.
    """
    rules = _rules(variables, attributes)
    renamed: dict[str, Tensor] = {}
    for name, tensor in variables.items():
        ours = _rename(name, rules)
        require(
            ours or not re.search(rf"{_LAYER}/|embedding_projection/", name),
            f"{source}: has the variable {name}, which BERT lacks. Of the Model Garden's encoders, only the "
            "plain BERT is read.",
        )
        require(ours not in renamed, f"{source}: has {name} twice. Save one model by itself.")
        renamed[ours or name] = _reshaped(name, tensor) if ours else tensor
    require(
        _WORDS in renamed and "bert.encoder.layer.0.attention.self.query.weight" in renamed,
        f"{source}: has no variables with the names of the Model Garden's BERT, such as "
        "transformer/layer_0/self_attention/query/kernel. No other model of TensorFlow 2 is read.",
    )
    return renamed


def head_count(variables: Mapping[str, Tensor]) -> int | None:
    """Keras keeps the heads as a dimension of the attention's kernels."""
    shapes = (each.shape for name, each in variables.items() if name.endswith("self_attention/query/kernel"))
    return next((shape[1] for shape in shapes if len(shape) == 3), None)


def implied_sizes(tensors: Mapping[str, Tensor], *, source: str) -> dict[str, Any]:
    """The keys of a BERT's config.json that follow from its renamed tensors."""

    def shape(name: str) -> tuple[int, ...]:
        found = tensors.get(f"bert.{name}.weight")
        if found is None or len(found.shape) != 2:
            raise InputError(f"{source} is not a BERT, as it has no matrix for {name}.")
        return found.shape

    vocab, embed = shape("embeddings.word_embeddings")
    return {
        "vocab_size": vocab,
        "hidden_size": embed,
        "num_hidden_layers": sum(name.endswith(".attention.self.query.weight") for name in tensors),
        "intermediate_size": shape("encoder.layer.0.intermediate.dense")[0],
        "max_position_embeddings": shape("embeddings.position_embeddings")[0],
        "type_vocab_size": shape("embeddings.token_type_embeddings")[0],
    }


def _rules(names: Collection[str], attributes: Collection[str]) -> dict[str, str]:
    """Patterns for the ends of names, with those of the head that this model has."""

    def has(layer: str) -> bool:
        return any(re.search(rf"(^|/){layer}/kernel$", name) for name in names)

    layers = dict(_LAYERS)
    is_tagger = has(_ANY_HEAD) and "classifier/kernel" in attributes
    if has(_HEADS_POOLER):  # The encoder's own is then never used.
        layers[_HEADS_POOLER] = _POOLER
    elif not is_tagger:  # A classifier without a pooler is how a tagger is known.
        layers["pooler_transform"] = _POOLER
    # Several heads share one name, so the objects that hold them tell which it is.
    if has("cls/predictions/transform/dense"):
        layers[_ANY_HEAD] = "cls.seq_relationship"
    elif "span_labeling/layer_with_weights-0" in attributes:
        layers[_ANY_HEAD] = "qa_outputs"
    elif is_tagger or "classifier/layer_with_weights-0" in attributes:
        layers[_ANY_HEAD] = "classifier"
    parts = {f"{layer}/{part}": f"{layers[layer]}.{_PARTS[part]}" for layer in layers for part in _PARTS}
    rules = _TABLES | parts
    # What run_classifier.py puts on a model from TF-Hub. With other layers, it is someone's own head.
    if {name for name in names if not _rename(name, rules)} == {"output/kernel", "output/bias"}:
        rules |= {"output/kernel": "classifier.weight", "output/bias": "classifier.bias"}
    return rules


def _rename(name: str, rules: Mapping[str, str]) -> str | None:
    for pattern, ours in rules.items():
        if match := re.fullmatch(rf"(?:.*/)?(?:{pattern})", name):
            return match.expand(ours)
    return None


def _reshaped(name: str, tensor: Tensor) -> Tensor:
    """With the heads merged into one dimension, and a kernel's outputs first."""
    shape: tuple[int, ...] = tensor.shape
    if name.endswith("/bias"):
        shape = (math.prod(shape),)
    elif name.endswith("attention_output/kernel"):
        shape = (math.prod(shape[:-1]), shape[-1])
    elif name.endswith("/kernel"):
        shape = (shape[0], math.prod(shape[1:]))
    merged = Tensor(shape, lambda: tensor.read().reshape(shape))
    return merged.transposed() if name.endswith("/kernel") else merged
