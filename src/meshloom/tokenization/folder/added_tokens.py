"""The tokens that a folder's files add to its vocabulary, with the ids and flags of `transformers`."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

from meshloom.errors import require
from meshloom.tokenization.folder.config import FolderConfig
from meshloom.tokenization.special_tokens import SPELLINGS, special_tokens_of, template_ids, token_content

log = logging.getLogger(__name__)

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # In the order in which new ones get their ids.
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def without_unembedded(backend: tokenizers.Tokenizer, config: FolderConfig) -> tokenizers.Tokenizer:
    """Without the special tokens beyond the model's vocabulary, such as `<mask>` in bart-large-cnn."""
    size = config.vocab_size
    if size is None or backend.get_vocab_size() <= size:
        return backend
    beyond = {token for token, id_ in backend.get_vocab().items() if id_ >= size}
    is_in_template = any(id_ >= size for id_ in template_ids(backend))
    if is_in_template or not beyond <= special_tokens_of(backend).keys():
        return backend  # It is no tokenizer for this model, which the set-up will say.
    description = json.loads(backend.to_str())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < size]
    vocab = description["model"]["vocab"]
    if isinstance(vocab, list):
        del vocab[size:]
    else:
        description["model"]["vocab"] = {token: id_ for token, id_ in vocab.items() if id_ < size}
    usual = {spelling for spellings in SPELLINGS.values() for spelling in spellings}
    if others := sorted(beyond - usual):
        log.info(
            "%s: the model has no embedding for %s%s, whose spelling is therefore ordinary text.",
            config.folder,
            others[0],
            f" and {len(others) - 1:,} more" if others[1:] else "",
        )
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def add_stated_tokens(
    backend: tokenizers.Tokenizer,
    config: FolderConfig,
    *,
    default_roles: Mapping[str, str | None],
    in_json: Collection[str],
) -> None:
    """`in_json` are the added tokens of tokenizer.json, and `default_roles` the tokens of its class."""
    if config.vocab_size is None:  # With no model to have embeddings for them, a class adds none of its own.
        default_roles = {
            role: token
            for role, token in default_roles.items()
            if token and backend.token_to_id(token) is not None
        }
    named = list(_named_tokens(config, default_roles))
    listed = _listed_tokens(config, special={token.content for token in named}, in_json=in_json)
    known = {*in_json, *(token.content for token in listed)}
    for token in [*named, *_tokens_at(config, "more_special_tokens")]:
        if token.content not in known:
            known.add(token.content)
            listed.append(token)

    backend.add_tokens(listed)


def _named_tokens(config: FolderConfig, default_roles: Mapping[str, str | None]) -> Iterator[AddedToken]:
    """The special tokens that have a role, a name such as `image_token`, or a place in the list of extras."""
    for role in _ROLES:
        key = f"{role}_token"
        stated = config.keys.get(key, default_roles.get(role))
        if stated is not None:
            yield _special_token(stated, config, key)
    for key, stated in config.keys.items():
        is_other_name = key.endswith("_token") and key.removesuffix("_token") not in _ROLES
        if is_other_name and isinstance(stated, str | Mapping):
            yield _special_token(stated, config, key)
    extras = list(_tokens_at(config, "extra_special_tokens"))
    yield from extras or _tokens_at(config, "additional_special_tokens")


def _tokens_at(config: FolderConfig, key: str) -> Iterator[AddedToken]:
    stated = config.keys.get(key) or []
    config.check(key, isinstance(stated, list | Mapping), "a list of tokens")
    for each in stated.values() if isinstance(stated, Mapping) else stated:
        yield _special_token(each, config, key)


def _listed_tokens(
    config: FolderConfig, *, special: Collection[str], in_json: Collection[str]
) -> list[AddedToken]:
    """Those that the files give with an id. As in `transformers`, that only decides their order."""
    key = "added_tokens_decoder"
    if key in config.keys:
        stated = config.keys[key]
        is_by_id = isinstance(stated, Mapping) and all(id_.isdecimal() for id_ in stated)
        config.check(key, is_by_id, "an object with a token for each id")
        tokens = [_token(stated[id_], config, key) for id_ in sorted(stated, key=int)]
        for token in tokens:
            if any(token_content(config.keys.get(f"{role}_token")) == token.content for role in _ROLES):
                token.special = True
        return tokens
    ids = config.file("added_tokens.json")
    require(
        all(isinstance(id_, int) for id_ in ids.values()),
        f"{config.folder}: added_tokens.json must give a whole number for each token. Repair the file.",
    )
    return [
        AddedToken(content, special=content in special, normalized=content not in special)
        for content in sorted(ids, key=ids.__getitem__)
        if content not in in_json
    ]


def _special_token(stated: Any, config: FolderConfig, key: str) -> AddedToken:
    flags = stated if isinstance(stated, Mapping) else {"content": stated}
    return _token({**flags, "special": True}, config, key)


def _token(stated: Any, config: FolderConfig, key: str) -> AddedToken:
    expected = "made of tokens: strings, or objects with a string as content and flags that are true or false"
    config.check(key, isinstance(stated, Mapping) and isinstance(stated.get("content"), str), expected)
    flags = {flag: stated[flag] for flag in _FLAGS if flag in stated}
    config.check(key, all(isinstance(value, bool) for value in flags.values()), expected)
    return AddedToken(stated["content"], **flags)
