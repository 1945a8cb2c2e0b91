"""How an encoder expects to be used, as the files of sentence-transformers say."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from meshloom.errors import InputError, require
from meshloom.pretrained.sentence_files import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    Module,
    read_modules,
    read_transformer_config,
)
from meshloom.storage.hub import read_stated

Pooling = Literal["mean", "cls", "max"]
Role = Literal["question", "passage"]

_MODES: Mapping[str, Pooling] = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_PROMPTS = {"question": ("query",), "passage": ("document", "passage", "corpus")}
_LENGTHS = {"question": "query_length", "passage": "document_length"}
_E5_PREFIXES = {"question": "query: ", "passage": "passage: "}

# For each file, the keys that would change a vector, with the one value that we support.
_ONLY_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "tokenizer_name_or_path": None,
    "query_expansion": None,
    **{f"{name}_args": {} for name in ("model", "tokenizer", "config")},
    **{f"{name}_kwargs": {} for name in ("model", "processor", "config", "processing")},
}
_ONLY_NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ONLY_MODEL = {"model_type": "SentenceTransformer"}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    pooling: Pooling
    normalize: bool
    prefix: str
    length: int
    lowercase: bool
    dimensions: int | None = None
    """How many of a vector's first numbers are kept, before it is normalised."""

    def stored(self) -> dict[str, Any]:
        """Without what is unset, so that a new field leaves the fingerprints of older indexes alone."""
        return {key: value for key, value in asdict(self).items() if value is not None}


def read_encoder_config(
    name: str, role: Role, overrides: Mapping[str, Any], *, max_length: int
) -> EncoderConfig:
    """Without those files, mean pooling, as that library would use. `overrides` wins over them.

    With all that an index stores, the files are not read.
    """
    if {"pooling", "normalize", "prefix", "length", "lowercase"} <= set(overrides):
        return EncoderConfig(**overrides)
    modules = _module_paths(name)
    transformer = read_transformer_config(name)
    model = read_stated(name, MODEL_CONFIG)
    _require_only(_ONLY_TRANSFORMER, transformer, source=f"{name}/{TRANSFORMER_CONFIG}")
    _require_only(_ONLY_MODEL, model, source=f"{name}/{MODEL_CONFIG}")
    dimensions = model.get("truncate_dim")
    require(
        dimensions is None or (isinstance(dimensions, int) and dimensions > 0),
        f"{name}/{MODEL_CONFIG}: truncate_dim is {dimensions!r}. Make it 1 or more, or remove it.",
    )
    length = transformer.get(_LENGTHS[role]) or transformer["max_seq_length"]
    chosen = {
        "length": int(min(length, max_length)) if isinstance(length, int | float) else max_length,
        "lowercase": transformer.get("do_lower_case") is True,
        "dimensions": dimensions,
        **overrides,
    }
    if "prefix" not in chosen:
        chosen["prefix"] = _prompt(model, role, name=name) or _e5_prefix(name, role)
    if "pooling" not in chosen:
        chosen["pooling"] = _pooling(name, modules["Pooling"], prefix=chosen["prefix"]) if modules else "mean"
    if "normalize" not in chosen:
        chosen["normalize"] = bool(modules) and _normalizes(name, model, modules)
    return EncoderConfig(**chosen)


def _module_paths(name: str) -> dict[str, str]:
    """The folder of each kind of module."""
    modules = [module for module in read_modules(name) if module.kind != "Dropout"]
    if not modules:
        return {}
    kinds = [module.kind for module in modules]
    usual = ["Transformer", "Pooling", "Normalize"]
    others = sorted(set(kinds) - set(usual))
    require(not others, f"{name}: its {', '.join(others)} module is not supported. Use another encoder.")
    require(
        kinds in (usual[:2], usual) and modules[0] == Module("Transformer", ""),
        f"{name}/{MODULES}: only a Transformer in the folder itself, then Pooling, and then perhaps "
        "Normalize are supported. Use another encoder.",
    )
    return {module.kind: module.path for module in modules}


def _require_only(supported: Mapping[str, Any], stated: Mapping[str, Any], *, source: str) -> None:
    for key, value in supported.items():
        require(
            stated.get(key) in (None, value),
            f"{source}: {key} is {stated.get(key)!r}, and only {value!r} is supported. Use another encoder.",
        )


def _prompt(model: Mapping[str, Any], role: Role, *, name: str) -> str:
    """That of `encode_query` or `encode_document`, or for a model with neither, the default of `encode`."""
    prompts = model.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(each, str | None) for each in prompts.values()):
        raise InputError(f"{name}/{MODEL_CONFIG}: prompts must give a text for each name. Repair it.")
    default = model.get("default_prompt_name")
    require(
        default is None or default in list(prompts),
        f"{name}/{MODEL_CONFIG}: default_prompt_name is {default!r}, which is not in prompts. Repair it.",
    )
    has_roles = any(prompts.get(key) for keys in _PROMPTS.values() for key in keys)
    keys = _PROMPTS[role] if has_roles else (default,)
    return next(filter(None, map(prompts.get, keys)), "")


def _e5_prefix(name: str, role: Role) -> str:
    """E5's prefixes are stated only in its model card."""
    names = (name.rstrip("/").rpartition("/")[2], str(read_stated(name, "config.json").get("_name_or_path")))
    is_e5 = any(re.search(r"(^|[/_-])e5[_-](small|base|large)", each, re.IGNORECASE) for each in names)
    return _E5_PREFIXES[role] if is_e5 else ""


def _pooling(name: str, path: str, *, prefix: str) -> Pooling:
    source = f"{name}/{path}/config.json"
    stated = read_stated(name, f"{path}/config.json")
    require(stated, f"{source}: missing or empty. Copy the model again, or choose with --pooling.")
    flags = [key.removeprefix("pooling_mode_") for key, on in stated.items() if "_mode_" in key and on]
    named = stated.get("pooling_mode") or [_MODES.get(flag, flag) for flag in flags] or "mean"
    modes: list[Any] = named if isinstance(named, list) else [named]
    require(
        len(modes) == 1 and modes[0] in _MODES.values(),
        f"{source}: pooling_mode is {' and '.join(map(str, modes))}, and only one of mean, cls and max is "
        "supported. Use another encoder.",
    )
    if prefix:
        _require_only({"include_prompt": True}, stated, source=source)
    return modes[0]


def _normalizes(name: str, model: Mapping[str, Any], modules: Mapping[str, str]) -> bool:
    """Whether vectors need a length of 1 for their inner products to rank as the model's similarity does."""
    has_module = "Normalize" in modules
    if has_module:
        config = f"{modules['Normalize']}/config.json"
        _require_only(_ONLY_NORMALIZE, read_stated(name, config), source=f"{name}/{config}")
    similarity = model.get("similarity_fn_name") or "cosine"
    is_cut = bool(model.get("truncate_dim"))  # After the module, and so to a length of less than 1.
    if similarity == "cosine":
        return True
    if similarity == "dot" and not has_module:
        return False
    require(
        similarity in ("dot", "euclidean") and has_module and not is_cut,
        f"{name}/{MODEL_CONFIG}: similarity_fn_name is {similarity!r}{' with truncate_dim' * is_cut}, which "
        "an index's inner products cannot follow. Choose cosine with --normalize yes, or dot with no.",
    )
    return True
