"""The bytes that each token adds to a text. A token may hold only a part of a character."""

import re

from tokenizers.pre_tokenizers import ByteLevel

from meshloom.tokenization.folder.class_steps import step_types
from meshloom.tokenization.tokenizer import Tokenizer


def token_bytes(tokenizer: Tokenizer) -> dict[int, bytes]:
    """By id. Special tokens count with their spelling."""
    backend = tokenizer.backend
    decoders = step_types(backend.decoder)
    byte_of = _byte_level_alphabet()
    # Decoders treat a text's first token differently, so each is decoded after some others.
    before = backend.encode("abcdef", add_special_tokens=False).ids
    start = len(backend.decode(before, skip_special_tokens=False))

    def spelt(token: str, id_: int) -> bytes:
        if "ByteFallback" in decoders:
            if byte := re.fullmatch(r"<0x([0-9a-fA-F]{2})>", token):
                return bytes.fromhex(byte[1])
        elif "ByteLevel" in decoders and set(token) <= byte_of.keys():
            return bytes(byte_of[character] for character in token)
        return backend.decode([*before, id_], skip_special_tokens=False)[start:].encode()

    return {id_: spelt(token, id_) for token, id_ in backend.get_vocab().items()}


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others, in order, take the characters from 256 on."""
    alphabet = sorted(ByteLevel.alphabet())
    printable = [ord(character) for character in alphabet if ord(character) < 256]
    others = [byte for byte in range(256) if byte not in printable]
    return dict(zip(alphabet, printable + others, strict=True))
