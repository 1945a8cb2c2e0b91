"""What sentence-transformers' CrossEncoder reads of a classifier, besides what `transformers` does."""

import json
import logging
from typing import Any, Literal, NamedTuple

from meshloom.errors import require
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.kept_files import (
    CONFIG,
    KeptFiles,
    chat_templates,
    json_bytes,
    without_sentence_files,
)
from meshloom.pretrained.sentence.files import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    Module,
    only_transformer,
    read_modules,
    read_transformer_config,
    require_only,
)
from meshloom.storage.hub import read_stated

log = logging.getLogger(__name__)

Activation = Literal["sigmoid", "identity"]

_CLASSES = {"sigmoid": "torch.nn.modules.activation.Sigmoid", "identity": "torch.nn.modules.linear.Identity"}
_OLDEST_KEY = "sbert_ce_default_activation_function"
_USUAL_LENGTH = 1024


class CrossEncoderConfig(NamedTuple):
    activation: Activation
    length: int


def is_cross_encoder(pretrained: PretrainedModel) -> bool:
    """Whether it says so itself, by an activation that we have."""
    return _has_one_score(pretrained) and _short_name(_stated_activation(pretrained)) in _CLASSES


def require_one_score(pretrained: PretrainedModel) -> None:
    require(
        _has_one_score(pretrained),
        f"{pretrained.name} is no reranker, as it has no head with one score. Train one with "
        "`meshloom train rerank`, or try cross-encoder/ms-marco-MiniLM-L6-v2.",
    )


def read_cross_encoder(pretrained: PretrainedModel) -> CrossEncoderConfig:
    """Any other model gets what a CrossEncoder would give it."""
    function = _stated_activation(pretrained) or _CLASSES["sigmoid"]
    activation: Any = _short_name(function)
    require(
        activation in _CLASSES,
        f"{pretrained.name}: its activation_fn is {function!r}, and only Sigmoid and Identity are supported.",
    )
    length = pretrained.tokenizer and pretrained.tokenizer.conventions.max_length
    if pretrained.settings.get("recipe") == "rerank":
        length = pretrained.settings.get("data.length", length)
    if _own_config(pretrained):
        length = _checked_modules(pretrained)["max_seq_length"]
    elif chat_templates(pretrained.kept_files) and _has_one_score(pretrained):
        log.warning("Pairs do not go through the chat template of %s, as in a CrossEncoder.", pretrained.name)
    return CrossEncoderConfig(activation, int(min(length or _USUAL_LENGTH, pretrained.model.max_length)))


def with_activation(files: KeptFiles, activation: Activation) -> KeptFiles:
    """Under the keys of old and new versions. Any modules of an embedding model are left out."""
    function = _CLASSES[activation]
    stated = {"sentence_transformers": {"activation_fn": function}, _OLDEST_KEY: function}
    return without_sentence_files(files) | {CONFIG: json_bytes(json.loads(files.get(CONFIG, b"{}")) | stated)}


def _checked_modules(pretrained: PretrainedModel) -> dict[str, Any]:
    """Gives the config of the one that it may have."""
    folder = pretrained.sentence_folder or ""
    others = [module.kind for module in read_modules(folder) if module != Module("Transformer", "")]
    require(not others, f"{folder}/{MODULES}: a reranker with {' and '.join(others)} is not supported.")
    stated = read_transformer_config(folder)
    supported = only_transformer("sequence-classification", output="logits", name="scores")
    require_only(supported, stated, source=f"{folder}/{TRANSFORMER_CONFIG}")
    require_only({"default_prompt_name": None}, _own_config(pretrained), source=f"{folder}/{MODEL_CONFIG}")
    require_only({"do_lower_case": False}, stated, source=f"{folder}/{TRANSFORMER_CONFIG}")
    return stated


def _has_one_score(pretrained: PretrainedModel) -> bool:
    return pretrained.head.kind == "classify" and pretrained.head.num_labels == 1


def _short_name(function: Any) -> str:
    return str(function).rpartition(".")[2].lower()


def _stated_activation(pretrained: PretrainedModel) -> Any:
    config = json.loads(pretrained.kept_files.get(CONFIG, b"{}"))
    section = config.get("sentence_transformers")
    in_section = section.get("activation_fn") if isinstance(section, dict) else None
    return _own_config(pretrained).get("activation_fn") or in_section or config.get(_OLDEST_KEY)


def _own_config(pretrained: PretrainedModel) -> dict[str, Any]:
    stated = read_stated(pretrained.sentence_folder, MODEL_CONFIG) if pretrained.sentence_folder else {}
    return stated if stated.get("model_type") == "CrossEncoder" else {}
