"""Which tokens have which roles. A folder's files say so, and where they do not, the usual spellings do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object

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


@dataclass(frozen=True)
class SpecialTokens:
    tokens: dict[str, str] = field(default_factory=dict)
    """By role."""
    stop_ids: tuple[int, ...] = ()
    """Those after which a generated text ends."""


def usual_tokens(vocabulary: Collection[str]) -> dict[str, str]:
    found = {
        role: [each for each in spellings if each in vocabulary] for role, spellings in SPELLINGS.items()
    }
    return {role: tokens[0] for role, tokens in found.items() if tokens}


def read_special_tokens(folder: str, backend: tokenizers.Tokenizer) -> SpecialTokens:
    """As in `transformers`, the tokenizer's files give the roles, and the model's the end of generation.

    A role that the tokenizer's files leave open is taken from config.json, unless that has an ordinary word
    where the vocabulary has a usual special token: the id is then the default of its class.
    """
    model_config = _read(folder, "config.json")
    tokenizer_config = _read(folder, "special_tokens_map.json") | _read(folder, "tokenizer_config.json")
    added = backend.get_added_tokens_decoder()
    usual = usual_tokens(backend.get_vocab())
    tokens = {}
    for role in SPELLINGS:
        stated = tokenizer_config.get(f"{role}_token")
        token = stated.get("content") if isinstance(stated, Mapping) else stated
        ids = _known_ids(model_config.get(f"{role}_token_id"), backend)
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            tokens[role] = token
        elif ids and (ids[0] in added or role not in usual):
            tokens[role] = str(backend.id_to_token(ids[0]))
    stop_ids = (
        _known_ids(_read(folder, "generation_config.json").get("eos_token_id"), backend)
        or _known_ids(model_config.get("eos_token_id"), backend)
        or _known_ids(tokenizer_config.get(STOP_IDS_KEY), backend)
    )
    return SpecialTokens(tokens, stop_ids)


def _read(folder: str, name: str) -> dict[str, Any]:
    file = model_file(folder, name)
    return read_json_object(file) if file else {}


def _known_ids(stated: Any, backend: tokenizers.Tokenizer) -> tuple[int, ...]:
    """Of one id or a list. Configs often keep their class's default ids, which another vocabulary lacks."""
    ids = stated if isinstance(stated, list) else [stated]
    in_range = [id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < 2**32]
    return tuple(id_ for id_ in in_range if backend.id_to_token(id_) is not None)
