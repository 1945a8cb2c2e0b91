"""What sentence-transformers' CrossEncoder reads of a classifier, besides what `transformers` does."""

import json
from typing import Any, Literal

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.pretrained.kept_files import CONFIG, KeptFiles, json_bytes, without_sentence_files
from meshloom.pretrained.sentence_files import MODEL_CONFIG

Activation = Literal["sigmoid", "identity"]

_CLASSES = {"sigmoid": "torch.nn.modules.activation.Sigmoid", "identity": "torch.nn.modules.linear.Identity"}
_OLDEST_KEY = "sbert_ce_default_activation_function"


def is_cross_encoder(head: Head, files: KeptFiles) -> bool:
    """Whether it says so itself."""
    return head.kind == "classify" and head.num_labels == 1 and bool(_stated_activation(files))


def require_one_score(head: Head, *, name: str) -> None:
    require(
        head.kind == "classify" and head.num_labels == 1,
        f"{name} is no reranker, as it has no head with one score. Train one with `meshloom train rerank`, "
        "or try cross-encoder/ms-marco-MiniLM-L6-v2.",
    )


def read_activation(files: KeptFiles, *, source: str) -> Activation:
    default_prompt = _own_config(files).get("default_prompt_name")
    require(
        not default_prompt,
        f"{source}/{MODEL_CONFIG}: default_prompt_name is {default_prompt!r}, and a reranker's prompts are "
        "not supported. Remove it, and put the prompt before each query.",
    )
    function = str(_stated_activation(files) or _CLASSES["sigmoid"])
    activation: Any = function.rpartition(".")[2].lower()
    require(
        activation in _CLASSES,
        f"{source}: its activation_fn is {function!r}, and only Sigmoid and Identity are supported.",
    )
    return activation


def with_activation(files: KeptFiles, activation: Activation) -> KeptFiles:
    """Under the keys of old and new versions. Any modules of an embedding model are left out."""
    function = _CLASSES[activation]
    stated = {"sentence_transformers": {"activation_fn": function}, _OLDEST_KEY: function}
    return without_sentence_files(files) | {CONFIG: json_bytes(json.loads(files.get(CONFIG, b"{}")) | stated)}


def _stated_activation(files: KeptFiles) -> Any:
    config = json.loads(files.get(CONFIG, b"{}"))
    section = config.get("sentence_transformers")
    in_section = section.get("activation_fn") if isinstance(section, dict) else None
    return _own_config(files).get("activation_fn") or in_section or config.get(_OLDEST_KEY)


def _own_config(files: KeptFiles) -> dict[str, Any]:
    stated = json.loads(files.get(MODEL_CONFIG, b"{}"))
    return stated if stated.get("model_type") == "CrossEncoder" else {}
