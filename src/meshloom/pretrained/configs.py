"""A Hugging Face config.json, or Google's bert_config.json, to our settings and back."""

from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.models.config import SHAPE, Head, ModelConfig
from meshloom.models.family import Family, Json
from meshloom.models.registry import FAMILIES, family_of

_UNSUPPORTED: Json = {"pruned_heads": {}, "quantization_config": None, "per_layer_config": {}}
_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def read_model(stated: Json, *, source: Path | str) -> ModelConfig:
    changes = read_settings(stated, source=source)
    try:
        return settings.override(FAMILIES[changes["model.architecture"]].defaults, changes, prefix="model.")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def read_settings(stated: Json, *, source: Path | str) -> dict[str, Any]:
    """The `model.` settings that a config states."""
    stated = text_config(stated)
    family = _supported_family(stated, source=source)
    found = {name: stated[key] for name, key in family.config_keys.items() if key in stated}
    try:
        found |= family.read_config(stated)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    missing = [family.config_keys[name] for name in SHAPE if name not in found]
    require(not missing, f"{source}: lacks {', '.join(missing)}. Check that it is a config of {family.name}.")
    for name in found:
        if name.endswith("activation"):
            found[name] = _SAME_ACTIVATIONS.get(str(found[name]), found[name])
    return {f"model.{name}": value for name, value in found.items()} | {"model.architecture": family.name}


def read_labels(stated: Json, *, source: Path | str) -> tuple[str, ...]:
    names = stated.get("id2label") or {}
    require(
        isinstance(names, dict) and set(names) == set(map(str, range(len(names)))),
        f"{source}: id2label must number the labels from 0, without a gap. Repair it.",
    )
    return tuple(str(names[str(number)]) for number in range(len(names)))


def to_json(model: ModelConfig, head: Head) -> dict[str, Any]:
    family = family_of(model)
    stated = {
        "architectures": [family.classes[head.kind]],
        "model_type": family.name,
        **{key: value for key, value in family.fixed.items() if value is not None},
        **{key: getattr(model, name) for name, key in family.config_keys.items()},
        **family.write_config(model),
    }
    if head.labels:
        stated["id2label"] = dict(enumerate(head.labels))
        stated["label2id"] = {name: number for number, name in enumerate(head.labels)}
    if head.kind == "classify":
        classification = f"{'multi' if head.multi_label else 'single'}_label_classification"
        stated["problem_type"] = "regression" if head.is_regression else classification
    return stated


def text_config(stated: Json) -> Json:
    """Of a multimodal model, its language model's config. Any other is returned as it is."""
    text = stated.get("text_config")
    for family in FAMILIES.values():
        if family.multimodal_type == stated.get("model_type", "") and isinstance(text, dict):
            outer = {key: stated[key] for key in (*_UNSUPPORTED, "tie_word_embeddings") if key in stated}
            return text | outer | {"model_type": family.name}
    return stated


def _supported_family(stated: Json, *, source: Path | str) -> Family:
    """Refuses what would be another model than ours."""
    name = stated.get("model_type", "bert")  # Google's files name no type.
    require(
        isinstance(name, str) and name in FAMILIES,
        f"{source}: the architecture {name!r} is not supported. Use one of {', '.join(FAMILIES)}.",
    )
    supported = {**FAMILIES[name].fixed, **_UNSUPPORTED}
    if FAMILIES[name].defaults.structure != "encoder":
        supported["is_causal"] = True
    if "embedding_size" not in FAMILIES[name].config_keys.values():
        supported["embedding_size"] = stated.get("hidden_size")
    for key, value in supported.items():
        require(
            stated.get(key) in (None, value),
            f"{source}: {key} is {stated.get(key)!r}, and only {value!r} is supported.",
        )
    return FAMILIES[name]
