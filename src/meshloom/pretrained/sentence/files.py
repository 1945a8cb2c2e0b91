"""The files with which sentence-transformers makes a model's token vectors into one for the text."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshloom.errors import InputError, require
from meshloom.storage.hub import model_file, read_stated

log = logging.getLogger(__name__)

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
_OLDER_CONFIGS = [
    f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "albert", "xlm-roberta")
]
_LIBRARY = "sentence_transformers."
_WITHOUT_WEIGHTS = ("Pooling", "Normalize", "Dropout", "LogitScore")
_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling")


class Module(NamedTuple):
    kind: str
    """The name of one of the library's classes, or else the whole dotted path of a class."""
    path: str


def read_modules(folder: str) -> list[Module]:
    file = model_file(folder, MODULES)
    if file is None:
        return []
    try:
        modules = [Module(_kind(each["type"]), each["path"]) for each in json.loads(file.read_bytes())]
        for module in modules:
            if not re.fullmatch(r"(\w[\w.-]*)?", module.path):
                raise ValueError(f"{module.path!r} is not a folder within the model's")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file}: not a list of modules ({error!r}). Copy the model again.") from None
    return modules


def _kind(class_path: str) -> str:
    return class_path.rpartition(".")[2] if class_path.startswith(_LIBRARY) else class_path


def read_transformer_config(folder: str) -> dict[str, Any]:
    """With the tokenizer's length where it states none, as that is where newer versions keep it."""
    found = (read_stated(folder, name) for name in (TRANSFORMER_CONFIG, *_OLDER_CONFIGS))
    stated = next(filter(None, found), {})
    length = stated.get("max_seq_length") or read_stated(folder, "tokenizer_config.json").get(
        "model_max_length"
    )
    return stated | {"max_seq_length": length}


def find_sentence_files(folder: str, *, max_length: int) -> dict[str, bytes]:
    """All of them or none, as a part would give other vectors without a word."""
    modules = read_modules(folder)
    if not modules:
        return {}
    names = [MODULES, MODEL_CONFIG]
    for module in modules:
        own = _files_of(module, folder)
        if own is None:
            log.warning(
                "%s: an export cannot keep its %s module, and so has none of sentence-transformers' files.",
                folder,
                module.kind,
            )
            return {}
        names += own
    files = {name: file.read_bytes() for name in names if (file := model_file(folder, name))}
    # The exported tokenizer has the model's length, so the one for embedding must be stated here.
    stated = read_transformer_config(folder)
    if isinstance(stated["max_seq_length"], int | float):
        stated["max_seq_length"] = int(min(stated["max_seq_length"], max_length))
    return files | {TRANSFORMER_CONFIG: json.dumps(stated, indent=2).encode()}


def _files_of(module: Module, folder: str) -> list[str] | None:
    """None for a module that we do not know, or whose weights are pickled."""
    if module == Module("Transformer", ""):
        return []
    if not module.path:
        return None
    config = f"{module.path}/config.json"
    weights = f"{module.path}/model.safetensors"
    if module.kind in _WITHOUT_WEIGHTS:
        return [config]
    if module.kind in _WITH_WEIGHTS and model_file(folder, weights):
        return [config, weights]
    return None


def only_transformer(task: str, *, output: str, name: str) -> dict[str, Any]:
    """The keys of a Transformer module that would change its result, each with the value that we support."""
    return {
        "transformer_task": task,
        "module_output_name": name,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "tokenizer_name_or_path": None,
        "query_expansion": None,
        **{f"{part}_args": {} for part in ("model", "tokenizer", "config")},
        **{f"{part}_kwargs": {} for part in ("model", "processor", "config", "processing")},
    }


def require_only(supported: Mapping[str, Any], stated: Mapping[str, Any], *, source: str) -> None:
    for key, value in supported.items():
        require(
            stated.get(key) in (None, value),
            f"{source}: {key} is {stated.get(key)!r}, and only {value!r} is supported. Use another model.",
        )
