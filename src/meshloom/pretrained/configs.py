"""A Hugging Face config.json, or Google's bert_config.json, to our settings and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.models.heads import Head, ModelConfig
from meshloom.models.shape import SHAPE
from meshloom.models.t5 import T5Config
from meshloom.pretrained.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from meshloom.pretrained.family import CLASSES, Family
from meshloom.pretrained.gpt2 import GPT2
from meshloom.pretrained.t5 import T5, TRANSFORMER

FAMILIES: Mapping[str, Family] = {
    family.defaults.architecture: family
    for family in (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, GPT2, T5, TRANSFORMER)
}
_UNSUPPORTED: dict[str, Any] = {"pruned_heads": {}, "quantization_config": None}
_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def family_of(described: Mapping[str, Any], *, source: Path | str) -> Family:
    """Refuses what would be another model than ours. Google's files name no type, and are BERT's."""
    name = described.get("model_type", "bert")
    require(
        isinstance(name, str) and name in FAMILIES,
        f"{source}: the architecture {name!r} is not supported. Use one of {', '.join(FAMILIES)}.",
    )
    family = FAMILIES[name]
    for key, supported in {
        **family.fixed,
        **_UNSUPPORTED,
        "embedding_size": described.get("hidden_size"),
    }.items():
        require(
            described.get(key) in (None, supported),
            f"{source}: {key} is {described.get(key)!r}, and only {supported!r} is supported.",
        )
    return family


def stated_settings(described: Mapping[str, Any], *, source: Path | str) -> dict[str, Any]:
    """The `model.` settings that a config states."""
    family = family_of(described, source=source)
    stated = {name: described[key] for name, key in family.keys.items() if key in described}
    if family is GPT2 and stated.get("mlp") is None and isinstance(stated.get("embed"), int):
        stated["mlp"] = 4 * stated["embed"]
    if family is T5:
        stated |= _t5_settings(described)
    if stated.get("decoder_layers", 0) == stated.get("layers"):
        stated["decoder_layers"] = None  # So that one setting changes both.
    missing = [family.keys[name] for name in SHAPE if name not in stated]
    require(not missing, f"{source}: lacks {', '.join(missing)}. Check that it is a {family.title} config.")
    if "activation" in stated:
        stated["activation"] = _SAME_ACTIVATIONS.get(str(stated["activation"]), stated["activation"])
    stated["architecture"] = family.defaults.architecture
    return {f"model.{name}": value for name, value in stated.items()}


def _t5_settings(described: Mapping[str, Any]) -> dict[str, Any]:
    kind = str(described.get("feed_forward_proj", "relu"))
    # Version 5 of `transformers` calls every T5 tied, and marks the others by an unscaled output.
    untied = False in (described.get("tie_word_embeddings"), described.get("scale_decoder_outputs"))
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return {"gated": kind.startswith("gated-"), "activation": activation, "tie_output": not untied}


def read_model(described: Mapping[str, Any], *, source: Path | str) -> ModelConfig:
    family = family_of(described, source=source)
    stated = stated_settings(described, source=source)
    if family is GPT2 and stated.get("model.embedding_dropout") == stated.get("model.dropout"):
        stated["model.embedding_dropout"] = None  # So that one setting changes both.
    try:
        return settings.override(family.defaults, stated, prefix="model.")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def read_labels(described: Mapping[str, Any], *, source: Path | str) -> tuple[str, ...]:
    names = described.get("id2label") or {}
    require(
        isinstance(names, dict) and set(names) == set(map(str, range(len(names)))),
        f"{source}: id2label must number the labels from 0, without a gap. Repair it.",
    )
    return tuple(str(names[str(number)]) for number in range(len(names)))


def describe(model: ModelConfig, head: Head) -> dict[str, Any]:
    def unset(key: str) -> float:
        return model.layers if key == family.keys.get("decoder_layers") else model.dropout

    family = FAMILIES[model.architecture]
    values = {key: getattr(model, name) for name, key in family.keys.items()}
    described = {
        "architectures": [family.title + CLASSES[head.kind]],
        "model_type": model.architecture,
        **family.fixed,
        **{key: unset(key) if value is None else value for key, value in values.items()},
    }
    if isinstance(model, T5Config):
        kind = f"gated-{model.activation.removesuffix('_new')}" if model.gated else model.activation
        described["feed_forward_proj"] = kind
    if head.labels:
        described["id2label"] = dict(enumerate(head.labels))
        described["label2id"] = {name: number for number, name in enumerate(head.labels)}
    if head.kind == "classify":
        described["problem_type"] = "single_label_classification" if head.labels[1:] else "regression"
    return described
