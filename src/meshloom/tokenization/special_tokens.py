"""Which tokens have which roles. A folder's files say so, and where they do not, the usual spellings do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from meshloom.storage.hub import model_file
from meshloom.tokenization.folder.config import FolderConfig

SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "bos": ("<|endoftext|>", "<s>"),
    "eos": ("<|endoftext|>", "</s>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
STOP_IDS_KEY = "meshloom_stop_token_ids"
"""In the tokenizer_config.json of a run or a store, which has no model's config to say it."""
CONTROL_KEY = "meshloom_control_tokens"
"""Likewise, as they have no chat template. Every tokenizer that is saved since format 3 has this key."""


@dataclass(frozen=True)
class SpecialTokens:
    tokens: Mapping[str, str | None] = field(default_factory=dict)
    """By role. None is for a role that the files leave empty on purpose."""
    stop_ids: tuple[int, ...] = ()
    """Those after which a generated text ends."""
    markers: frozenset[str] = frozenset()
    """The special tokens that belong in a text, such as `[E1]`. All the others are control tokens."""


def usual_tokens(vocabulary: Collection[str]) -> dict[str, str]:
    found = {
        role: [each for each in spellings if each in vocabulary] for role, spellings in SPELLINGS.items()
    }
    return {role: tokens[0] for role, tokens in found.items() if tokens}


def special_tokens_of(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}


def token_content(stated: Any) -> Any:
    """The files give a token as a string, or as an object with its flags."""
    return stated.get("content") if isinstance(stated, Mapping) else stated


def read_roles(
    config: FolderConfig, backend: tokenizers.Tokenizer, *, defaults: Mapping[str, str | None]
) -> dict[str, str | None]:
    """As in `transformers`, the tokenizer's files give them, or else the `defaults` of its class.

    A role that those leave open is taken from config.json, unless that has an ordinary word where the
    vocabulary has a usual special token: the id is then the default of its class.
    """
    added = backend.get_added_tokens_decoder()
    special_ids = set(special_tokens_of(backend).values())
    in_template = template_ids(backend)
    roles: dict[str, str | None] = {}
    for role, spellings in SPELLINGS.items():
        token = token_content(config.keys.get(f"{role}_token", defaults.get(role, "")))
        ids = _known_ids(config.model.get(f"{role}_token_id"), backend)
        usual_ids = [id_ for id_ in map(backend.token_to_id, spellings) if id_ is not None]
        if token and isinstance(token, str) and backend.token_to_id(token) is not None:
            roles[role] = token
        elif token is None and role != "eos" and in_template.isdisjoint([*ids, *usual_ids]):
            roles[role] = None  # Training needs an end token, so one is looked for all the same.
        elif ids and (ids[0] in added or not usual_ids):
            roles[role] = str(backend.id_to_token(ids[0]))
        elif defaults and role != "eos" and usual_ids and usual_ids[0] not in special_ids:
            roles[role] = None  # To Gemma and Qwen, <s> is a piece of HTML.
    return roles


def read_stop_ids(config: FolderConfig, backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """As in `transformers`, the model's files give them."""
    return (
        _known_ids(config.file("generation_config.json").get("eos_token_id"), backend)
        or _known_ids(config.model.get("eos_token_id"), backend)
        or _known_ids(config.keys.get(STOP_IDS_KEY), backend)
    )


def read_markers(
    config: FolderConfig, backend: tokenizers.Tokenizer, stated: SpecialTokens
) -> frozenset[str]:
    """The special tokens that have no role, end no generation, and are put in by no template."""
    control_ids = {*stated.stop_ids, *template_ids(backend)}
    control = {
        *stated.tokens.values(),
        *(spelling for spellings in SPELLINGS.values() for spelling in spellings),
        *(config.strings(CONTROL_KEY) or ()),
        *(config.strings("chat_control_tokens") or ()),
    }
    special = special_tokens_of(backend)
    others = [token for token, id_ in special.items() if token not in control and id_ not in control_ids]
    chat_template = _chat_template(config) if others else ""
    return frozenset(token for token in others if token not in chat_template)


def _chat_template(config: FolderConfig) -> str:
    file = config.folder and model_file(config.folder, "chat_template.jinja")
    return file.read_text("utf-8", errors="replace") if file else str(config.keys.get("chat_template") or "")


def template_ids(backend: tokenizers.Tokenizer) -> set[int]:
    return set(backend.encode("", "").ids)


def _known_ids(stated: Any, backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """Of one id or a list. Configs often keep their class's default ids, which another vocabulary lacks."""
    ids = stated if isinstance(stated, list) else [stated]
    in_range = [id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < 2**32]
    return tuple(id_ for id_ in in_range if backend.id_to_token(id_) is not None)
