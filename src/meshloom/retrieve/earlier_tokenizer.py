"""An encoder's tokenizer as an index of format 1 reads it: without most keys of tokenizer_config.json."""

import tokenizers

from meshloom.errors import InputError
from meshloom.readers.text import read_lines
from meshloom.storage.hub import model_file, read_stated
from meshloom.tokenization import bpe, wordpiece
from meshloom.tokenization.conventions import Conventions
from meshloom.tokenization.tokenizer import Tokenizer


def earlier_tokenizer(folder: str) -> Tokenizer | None:
    try:
        backend = _backend(folder)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{folder}: its tokenizer's files are damaged ({error}). Copy them again.") from None
    return backend and Tokenizer(backend, name=folder, conventions=Conventions(is_earlier=True))


def _backend(folder: str) -> tokenizers.Tokenizer | None:
    if file := model_file(folder, "tokenizer.json"):
        return tokenizers.Tokenizer.from_buffer(file.read_bytes())
    if file := model_file(folder, "vocab.txt"):
        tokens = [line.strip(" \t") for _, line in read_lines(file)]
        lowercase = read_stated(folder, "tokenizer_config.json").get("do_lower_case")
        if lowercase is None:
            lowercase = not any(token.istitle() for token in tokens if token.isascii() and token.isalpha())
        backend = wordpiece.from_vocabulary(list(filter(None, tokens)), lowercase=lowercase)
    elif file := model_file(folder, "merges.txt"):
        lines = [line for _, line in read_lines(file, "utf-8") if line and not line.startswith("#version")]
        merges = [line.partition(" ")[::2] for line in lines]
        backend = bpe.from_vocabulary(read_stated(folder, "vocab.json"), merges)
    else:
        return None
    added = read_stated(folder, "added_tokens.json")
    backend.add_tokens(sorted(added, key=added.__getitem__))
    return backend
