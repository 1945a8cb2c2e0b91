"""Finding a tokenizer in a file, in a folder or on the hub."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from meshloom.errors import InputError, require
from meshloom.readers.text import read_lines
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import locate
from meshloom.tokenization import bpe, spm, tensor2tensor, wordpiece
from meshloom.tokenization.conventions import Conventions
from meshloom.tokenization.folder import classes
from meshloom.tokenization.folder.added_tokens import add_stated_tokens, without_unembedded
from meshloom.tokenization.folder.classes import TokenizerClass
from meshloom.tokenization.folder.config import FolderConfig
from meshloom.tokenization.special_tokens import (
    CONTROL_KEY,
    SpecialTokens,
    read_markers,
    read_roles,
    read_stop_ids,
)
from meshloom.tokenization.tokenizer import Tokenizer, sentinel_tokens

log = logging.getLogger(__name__)

_LOWERCASE_IS_FIXED = "this tokenizer has its own rule for letter case. Leave data.lowercase unset."
_OLDER_FILES = ("vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")


def load_tokenizer(name: str, *, lowercase: bool | None = None) -> Tokenizer:
    """From a tokenizer.json, a vocab.txt or a SentencePiece model: a file, or in a folder or on the hub."""
    if found := find_tokenizer(name, lowercase=lowercase):
        return found
    raise InputError(
        f"{name}: has neither tokenizer.json nor {' nor '.join(_OLDER_FILES)}. Name a model that has one."
    )


def load_stored_tokenizer(folder: str) -> Tokenizer:
    """That of a run or a store, which reads text as it did when it was saved."""
    file = model_file(folder, "tokenizer.json")
    if file is None:
        raise InputError(f"{folder}: has no tokenizer.json. Restore it from a copy.")
    config = FolderConfig.read(folder)
    backend = _from_description(read_json_object(file), file)
    return _as_stored(backend, config, name=folder)


def _as_stored(backend: tokenizers.Tokenizer, config: FolderConfig, *, name: str) -> Tokenizer:
    tokenizer = _with_conventions(backend, config, None, name=name)
    if CONTROL_KEY in config.keys:
        return tokenizer
    stated = replace(tokenizer.stated, markers=frozenset())
    return Tokenizer(tokenizer.backend, name=name, stated=stated, conventions=Conventions(is_earlier=True))


def find_tokenizer(name: str, *, lowercase: bool | None = None) -> Tokenizer | None:
    path = locate(name)
    if not path.is_file():
        config = FolderConfig.read(name)
    elif path.with_name("tokenizer_config.json").is_file():
        config = FolderConfig.read(str(path.parent))
    else:  # A config.json beside it may be anything's.
        config = FolderConfig(str(path.parent) if path.name == "vocab.txt" else None)
    kind = (
        None if _is_earlier_export(config) else classes.find_class(config, is_ours=CONTROL_KEY in config.keys)
    )
    file = path if path.is_file() else _find_file(name, kind)
    if file is None:
        return None
    is_json = file.suffix.lower() == ".json" and (path.is_file() or file.name == "tokenizer.json")
    classes.check_class(config, has_json=is_json)
    if is_json:
        return _from_json(file, config, kind, lowercase, name=name)
    if file.suffix.lower() in (".json", ".model", ".spm") or tensor2tensor.is_vocabulary(file):
        require(lowercase is None, f"{name}: {_LOWERCASE_IS_FIXED}")
        return _from_older_file(file, config, kind, name=name)
    return _from_vocab_file(file, config, lowercase, name=name, is_bert=kind is classes.BERT)


def _is_earlier_export(config: FolderConfig) -> bool:
    """Whether it is of a run from before format 3, whose weights learnt the ids that it was given then."""
    return "meshloom" in config.model and CONTROL_KEY not in config.keys


def _find_file(folder: str, kind: TokenizerClass | None) -> Path | None:
    for name in dict.fromkeys(["tokenizer.json", *([kind.file] if kind else []), *_OLDER_FILES]):
        file = model_file(folder, name)
        if file and (name != "vocab.json" or model_file(folder, "merges.txt")):
            return file
    return None


def _from_json(
    file: Path, config: FolderConfig, kind: TokenizerClass | None, lowercase: bool | None, *, name: str
) -> Tokenizer:
    description = read_json_object(file)
    backend = _from_description(description, file)
    kind = kind if kind and classes.fits(kind, backend) else None
    if kind:
        classes.set_steps(backend, kind, config)
    classes.fix_mistral_regex(backend, config)
    require(
        not getattr(backend.model, "dropout", None),
        f"{file}: model.dropout would give a text other ids each time. Set it to null.",
    )
    if lowercase is not None:
        own_case = getattr(backend.normalizer, "lowercase", None)
        require(own_case == lowercase, f"{name}: {_LOWERCASE_IS_FIXED}")
    if _is_earlier_export(config):
        return _as_stored(backend, config, name=name)
    in_json = {token["content"] for token in description.get("added_tokens", [])}
    add_stated_tokens(backend, config, default_roles=kind.roles if kind else {}, in_json=in_json)
    if kind and not (kind is classes.ALBERT and backend.post_processor):
        _set_template(backend, config, kind)
    return _with_conventions(backend, config, kind, name=name)


def _from_description(description: dict[str, Any], file: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"{file}: not a tokenizer.json ({error}). Check that it is the right file."
        ) from None


def _from_older_file(
    file: Path, config: FolderConfig, kind: TokenizerClass | None, *, name: str
) -> Tokenizer:
    backend = _older_backend(file, config, kind)
    kind = kind if kind and classes.fits(kind, backend) else None
    if kind:
        classes.set_steps(backend, kind, config)
    is_of_t5 = kind is None and file.name == "spiece.model" and not locate(name).is_file()
    if kind is classes.T5 or is_of_t5:
        count = config.keys.get("extra_ids", 100)
        config.check("extra_ids", isinstance(count, int) and 0 <= count < 1 << 20, "a count")
        if backend.token_to_id("<extra_id_0>") is None:
            backend.add_special_tokens(sentinel_tokens(count)[::-1])
    add_stated_tokens(backend, config, default_roles=kind.roles if kind else {}, in_json=())
    if kind and kind.template:
        _set_template(backend, config, kind)
    elif kind or (file.name == "tokenizer.model" and config.folder):
        backend.post_processor = classes.ends_template(config, _role_tokens(backend, config, kind))
    return _with_conventions(backend, config, kind, name=name)


def _older_backend(file: Path, config: FolderConfig, kind: TokenizerClass | None) -> tokenizers.Tokenizer:
    if file.suffix.lower() == ".json":
        merges = model_file(str(config.folder), "merges.txt") or file.with_name("merges.txt")
        return _from_merges(file, merges, usual_specials=kind is None or kind.file != file.name)
    if file.suffix.lower() not in (".model", ".spm"):
        return tensor2tensor.from_vocabulary(file)
    return spm.from_model(
        file,
        as_in_fairseq=kind is classes.XLM_ROBERTA,
        add_symbols=kind in (classes.LLAMA, classes.GEMMA),
        prefix_once=kind is None and not config.flag("legacy", True),
    )


def _from_merges(ids: Path, merges: Path, *, usual_specials: bool) -> tokenizers.Tokenizer:
    lines = [line for _, line in read_lines(merges, "utf-8") if line and not line.startswith("#version")]
    pairs = [line.partition(" ")[::2] for line in lines]
    try:
        return bpe.from_vocabulary(read_json_object(ids), pairs, usual_specials=usual_specials)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{merges}: does not fit {ids.name} ({error}). Copy both again.") from None


def _from_vocab_file(
    file: Path, config: FolderConfig, lowercase: bool | None, *, name: str, is_bert: bool
) -> Tokenizer:
    """With `is_bert`, `transformers` reads the folder too, and lower-cases unless it is told otherwise."""
    tokens = [line.strip(" \t") for _, line in read_lines(file)]
    while tokens and not tokens[-1]:
        tokens.pop()
    fix = "A vocab.txt has one token on each line, and a token's id is the number of lines above it."
    roles = classes.BERT.roles.items()
    missing = [
        str(token) for role, token in roles if token not in tokens and f"{role}_token" not in config.keys
    ]
    require(not missing, f"{file}: this vocabulary lacks {', '.join(missing)}. {fix}")
    if "" in tokens:
        raise InputError(f"{file}:{tokens.index('') + 1}: an empty line makes later ids ambiguous. {fix}")
    if lowercase is None:
        has_capitals = any(token.istitle() for token in tokens if token.isascii() and token.isalpha())
        lowercase = config.flag("do_lower_case", is_bert or not has_capitals)
        if lowercase and has_capitals and "do_lower_case" not in config.keys:
            log.warning(
                "%s has capitals, but is lower-cased, as in `transformers`. If the model knows letter case, "
                "set do_lower_case to false in tokenizer_config.json.",
                file,
            )
    config = replace(config, keys={**config.keys, "do_lower_case": lowercase})
    backend = tokenizers.Tokenizer(wordpiece.model(tokens))
    classes.set_steps(backend, classes.BERT, config)
    add_stated_tokens(backend, config, default_roles=classes.BERT.roles, in_json=())
    _set_template(backend, config, classes.BERT)
    return _with_conventions(backend, config, classes.BERT, name=name)


def _set_template(backend: tokenizers.Tokenizer, config: FolderConfig, kind: TokenizerClass) -> None:
    roles = _role_tokens(backend, config, kind)
    if kind is classes.BERT and "unk" in roles:
        backend.model.unk_token = roles["unk"][0]
    if kind.template is None:
        return
    try:
        backend.post_processor = kind.template(roles)
    except KeyError as role:
        raise InputError(
            f"{config.folder}: {kind.name} puts its {role.args[0]}_token around texts, and the vocabulary "
            "lacks it. Name one that it has in tokenizer_config.json."
        ) from None


def _role_tokens(
    backend: tokenizers.Tokenizer, config: FolderConfig, kind: TokenizerClass | None
) -> dict[str, tuple[str, int]]:
    roles = read_roles(config, backend, defaults=kind.roles if kind else classes.LLAMA.roles)
    return {
        role: (token, id_)
        for role, token in roles.items()
        if token and (id_ := backend.token_to_id(token)) is not None
    }


def _with_conventions(
    backend: tokenizers.Tokenizer, config: FolderConfig, kind: TokenizerClass | None, *, name: str
) -> Tokenizer:
    padding_side = kind.padding_side if kind else "right"
    truncation_side = backend.truncation["direction"] if backend.truncation else "right"
    conventions = Conventions.read(
        config,
        padding_side=backend.padding["direction"] if backend.padding else padding_side,
        truncation_side=truncation_side,
        is_bpe=isinstance(backend.model, tokenizers.models.BPE),
    )
    backend.no_padding()
    backend.no_truncation()
    backend = without_unembedded(backend, config)
    roles = read_roles(config, backend, defaults=kind.roles if kind else {})
    stated = SpecialTokens(roles, read_stop_ids(config, backend))
    if not conventions.split_special_tokens:
        stated = replace(stated, markers=read_markers(config, backend, stated))
    return Tokenizer(backend, name=name, stated=stated, conventions=conventions)
