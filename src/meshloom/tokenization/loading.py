"""Finding a tokenizer in a file, in a folder or on the hub."""

import json
from pathlib import Path

import tokenizers

from meshloom.errors import InputError, require
from meshloom.readers.text import read_lines
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import locate
from meshloom.tokenization import bpe, spm, wordpiece
from meshloom.tokenization.special_tokens import read_special_tokens
from meshloom.tokenization.tokenizer import Tokenizer

_LOWERCASE_IS_FIXED = "this tokenizer has its own rule for letter case. Leave data.lowercase unset."


def load_tokenizer(name: str, *, lowercase: bool | None = None) -> Tokenizer:
    """From a tokenizer.json, a vocab.txt or a SentencePiece model: a file, or in a folder or on the hub."""
    if found := find_tokenizer(name, lowercase=lowercase):
        return found
    raise InputError(
        f"{name}: has neither tokenizer.json nor vocab.txt nor spiece.model. Name a model that has one."
    )


def find_tokenizer(name: str, *, lowercase: bool | None = None) -> Tokenizer | None:
    backend = _find_backend(name, lowercase)
    if backend is None:
        return None
    if locate(name).is_file() and not _is_in_model_folder(locate(name)):
        return Tokenizer(backend, name=name)
    return Tokenizer(backend, name=name, stated=read_special_tokens(_model_of(name), backend))


def _find_backend(name: str, lowercase: bool | None) -> tokenizers.Tokenizer | None:
    file: Path | None = locate(name)
    if not locate(name).is_file():
        file = model_file(name, "tokenizer.json") or model_file(name, "vocab.txt")
    if file is None:
        return _from_older_files(name)
    if file.suffix.lower() == ".json":
        return _from_tokenizer_json(file, lowercase, name=name)
    if file.suffix.lower() in (".model", ".spm"):
        require(lowercase is None, f"{name}: {_LOWERCASE_IS_FIXED}")
        return spm.from_model(file)
    if lowercase is None:
        config = model_file(_model_of(name), "tokenizer_config.json")
        lowercase = read_json_object(config).get("do_lower_case") if config else None
    return _with_added_tokens(_from_vocab_file(file, lowercase), _model_of(name))


def _from_older_files(folder: str) -> tokenizers.Tokenizer | None:
    ids = model_file(folder, "vocab.json")
    merges = ids and model_file(folder, "merges.txt")
    if ids and merges:
        return _with_added_tokens(_from_merges(ids, merges), folder)
    model = model_file(folder, "spiece.model")
    if model is None:
        return None
    return Tokenizer(spm.from_model(model), name=folder).with_sentinels().backend


def _with_added_tokens(backend: tokenizers.Tokenizer, folder: str) -> tokenizers.Tokenizer:
    file = model_file(folder, "added_tokens.json")
    ids = read_json_object(file) if file else {}
    backend.add_tokens(sorted(ids, key=ids.__getitem__))
    return backend


def _from_merges(ids: Path, merges: Path) -> tokenizers.Tokenizer:
    lines = [line for _, line in read_lines(merges, "utf-8") if line and not line.startswith("#version")]
    try:
        return bpe.from_vocabulary(read_json_object(ids), [line.partition(" ")[::2] for line in lines])
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{merges}: does not fit {ids.name} ({error}). Copy both again.") from None


def _from_tokenizer_json(file: Path, lowercase: bool | None, *, name: str) -> tokenizers.Tokenizer:
    description = read_json_object(file)
    if lowercase is not None:
        normalizer = description.get("normalizer") or {}
        require(normalizer.get("lowercase") == lowercase, f"{name}: {_LOWERCASE_IS_FIXED}")
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"{file}: not a tokenizer.json ({error}). Check that it is the right file."
        ) from None


def _is_in_model_folder(file: Path) -> bool:
    """Elsewhere, a config.json beside it may be anything's."""
    return file.with_name("tokenizer_config.json").is_file()


def _model_of(name: str) -> str:
    """The folder or hub name that holds a tokenizer's other files."""
    path = locate(name)
    return str(path.parent) if path.is_file() else name


def _from_vocab_file(file: Path, lowercase: bool | None) -> tokenizers.Tokenizer:
    tokens = [line.strip(" \t") for _, line in read_lines(file)]
    while tokens and not tokens[-1]:
        tokens.pop()
    fix = "A vocab.txt has one token on each line, and a token's id is the number of lines above it."
    missing = [token for token in wordpiece.SPECIALS if token not in tokens]
    require(not missing, f"{file}: this vocabulary lacks {', '.join(missing)}. {fix}")
    if "" in tokens:
        raise InputError(f"{file}:{tokens.index('') + 1}: an empty line makes later ids ambiguous. {fix}")
    if lowercase is None:
        lowercase = not any(token.istitle() for token in tokens if token.isascii() and token.isalpha())
    return wordpiece.from_vocabulary(tokens, lowercase=lowercase)
