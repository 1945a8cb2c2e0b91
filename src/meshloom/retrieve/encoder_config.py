"""How an encoder expects to be used, as the files of sentence-transformers say."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from meshloom.errors import InputError, require
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object

Pooling = Literal["mean", "cls", "max"]
Role = Literal["question", "passage"]

_MODES: Mapping[str, Pooling] = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_PROMPTS = {"question": ("query",), "passage": ("passage", "document", "corpus")}
_E5_PREFIXES = {"question": "query: ", "passage": "passage: "}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    pooling: Pooling
    normalize: bool
    prefix: str
    length: int
    lowercase: bool


def read_encoder_config(
    name: str, role: Role, overrides: Mapping[str, Any], *, max_length: int
) -> EncoderConfig:
    """Without those files, mean pooling, as that library would use. `overrides` wins over them."""

    def stated(file: str) -> dict[str, Any]:
        path = model_file(name, file)
        return read_json_object(path) if path else {}

    modules = _modules(name)
    sbert_config = stated("sentence_bert_config.json")
    length = sbert_config.get("max_seq_length") or stated("tokenizer_config.json").get("model_max_length")
    prompts = stated("config_sentence_transformers.json").get("prompts")
    prefixes = [prompts.get(key) for key in _PROMPTS[role]] if isinstance(prompts, dict) else []
    # E5's prefixes are stated only in its model card.
    names = (name.rstrip("/").rpartition("/")[2], str(stated("config.json").get("_name_or_path")))
    is_e5 = any(re.search(r"(^|[/_-])e5[_-](small|base|large)", each, re.IGNORECASE) for each in names)
    default_prefix = _E5_PREFIXES[role] if is_e5 else ""
    reads_pooling = "Pooling" in modules and "pooling" not in overrides
    config = EncoderConfig(
        pooling=_pooling(stated(f"{modules['Pooling']}/config.json"), name) if reads_pooling else "mean",
        normalize="Normalize" in modules,
        prefix=str(next(filter(None, prefixes), default_prefix)),
        length=int(min(length, max_length)) if isinstance(length, int | float) else max_length,
        lowercase=sbert_config.get("do_lower_case") is True,
    )
    return replace(config, **overrides)


def _modules(name: str) -> dict[str, str]:
    """The folder of each kind of module."""
    path = model_file(name, "modules.json")
    if path is None:
        return {}
    try:
        modules = {each["type"].rpartition(".")[2]: each["path"] for each in json.loads(path.read_bytes())}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a list of modules ({error!r}). Copy the model again.") from None
    others = sorted(set(modules) - {"Transformer", "Pooling", "Normalize"})
    require(not others, f"{name}: its {', '.join(others)} module is not supported. Use another encoder.")
    return modules


def _pooling(stated: Mapping[str, Any], name: str) -> Pooling:
    flags = [key.removeprefix("pooling_mode_") for key, on in stated.items() if "_mode_" in key and on]
    named = stated.get("pooling_mode") or [_MODES.get(flag, flag) for flag in flags]
    modes: list[Any] = named if isinstance(named, list) else [named]
    require(
        len(modes) == 1 and modes[0] in _MODES.values() and stated.get("include_prompt", True),
        f"{name}: only pooling by mean, cls or max, over prefix and text, is supported. Use another encoder.",
    )
    return modes[0]
