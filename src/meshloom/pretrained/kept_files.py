"""The files of a model that say how it is used. A run keeps a copy, and an export carries them on."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshloom.errors import InputError
from meshloom.pretrained.generation import GENERATION
from meshloom.pretrained.sentence.files import MODEL_CONFIG, MODULES, TRANSFORMER_CONFIG, find_sentence_files
from meshloom.storage.files import write_atomically
from meshloom.storage.hub import model_file, read_stated
from meshloom.storage.paths import children

KeptFiles = Mapping[str, bytes]
"""By their paths in a model folder."""

CONFIG = "config.json"
"""Among the kept files, it has only `_CONFIG_KEYS`. The rest follows from the model's settings."""

_CONFIG_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "sep_token_id",
    "output_router_logits",  # With the next, whether `transformers` trains with a balance loss.
    "router_aux_loss_coef",
    "task_specific_params",  # The prefixes and lengths of pipelines.
    "sentence_transformers",  # This and the next give a cross-encoder's activation.
    "sbert_ce_default_activation_function",
)
_CHAT_TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"


def find_kept_files(
    folder: str, *, config: Mapping[str, Any], generation: Mapping[str, Any], max_length: int
) -> dict[str, bytes]:
    files = find_chat_templates(folder) | find_sentence_files(folder, max_length=max_length)
    if own := {key: config[key] for key in _CONFIG_KEYS if config.get(key) is not None}:
        files[CONFIG] = json_bytes(own)
    if generation:
        files[GENERATION] = json_bytes(generation)
    return files


def find_chat_templates(folder: str) -> dict[str, bytes]:
    """As files, which win over the older form in tokenizer_config.json: a text, or a list of named ones."""
    if file := model_file(folder, _CHAT_TEMPLATE):
        more = [each for each in children(file.parent / _MORE_TEMPLATES) if each.suffix == ".jinja"]
        files = {f"{_MORE_TEMPLATES}/{each.name}": each.read_bytes() for each in more}
        return {_CHAT_TEMPLATE: file.read_bytes()} | files
    stated = read_stated(folder, "tokenizer_config.json").get("chat_template") or []
    files = {}
    for each in stated if isinstance(stated, list) else [{"name": "default", "template": stated}]:
        name, template = (each.get("name"), each.get("template")) if isinstance(each, dict) else (None, None)
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) and isinstance(template, str)):
            raise InputError(
                f"{folder}: chat_template in tokenizer_config.json must be a text, or a list of templates "
                "with plain names. Repair or remove it."
            )
        files[_template_path(name)] = template.encode(errors="replace")
    return files


def chat_templates(files: KeptFiles) -> dict[str, str]:
    """By name."""
    names = {
        path: "default" if path == _CHAT_TEMPLATE else Path(path).stem for path in files if _is_template(path)
    }
    return {name: files[path].decode(errors="replace") for path, name in names.items()}


def with_chat_templates(files: KeptFiles, templates: Mapping[str, str]) -> dict[str, bytes]:
    """In place of its own."""
    others = {path: content for path, content in files.items() if not _is_template(path)}
    return others | {_template_path(name): text.encode(errors="replace") for name, text in templates.items()}


def without_sentence_files(files: KeptFiles) -> dict[str, bytes]:
    """Nor chat templates, which sentence-transformers would put each text through."""
    return {
        path: content
        for path, content in files.items()
        if path not in (MODULES, MODEL_CONFIG, TRANSFORMER_CONFIG)
        and "/" not in path
        and not _is_template(path)
    }


def _template_path(name: str) -> str:
    return _CHAT_TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}/{name}.jinja"


def _is_template(path: str) -> bool:
    return path.endswith(".jinja")


def kept_generation(files: KeptFiles) -> dict[str, Any]:
    return json.loads(files.get(GENERATION, b"{}"))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_files(folder: Path, files: KeptFiles) -> None:
    for name, content in files.items():
        write_atomically(folder / name, content)


def read_files(folder: Path) -> dict[str, bytes]:
    """What `write_files` wrote."""
    files: dict[str, bytes] = {}
    for child in children(folder):
        if child.is_dir():
            files |= {f"{child.name}/{name}": content for name, content in read_files(child).items()}
        elif not child.name.startswith("."):
            files[child.name] = child.read_bytes()
    return files
