"""The subword vocabularies of Tensor2Tensor, which MLPerf's and the Model Garden's Transformer also use.

A text is cut into words where letters and digits meet other characters, and a single space between two
words is left out. A word is escaped, ends in "_", and is covered by the longest subwords from the left.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from meshloom.errors import InputError, require
from meshloom.readers.text import read_lines

_RESERVED = ("<pad>", "<EOS>")
_SPECIALS = ("<pad>", "</s>")  # The same two, as they are spelt here.
_ESCAPE_CHARACTERS = "\\_u;0123456789"
_WORD = re.compile(r"[^\W_]+|[\W_]+")
_ESCAPE = re.compile(r"\\(u|\\|[0-9]+;)")
_UNDEFINED = "\u3013"  # What the original gives for a number that is no character.


def is_vocabulary(file: Path) -> bool:
    """By its first line, as these files have any name. BERT's vocabularies have no quotes, and no <EOS>."""
    with file.open("rb") as stream:
        head = stream.read(64).replace(b"\0", b"")  # Also in UTF-16.
    return bool(re.match(rb"""[^\w<]*<pad>_?['"]?\s+['"]?<EOS>""", head))


def from_vocabulary(file: Path) -> tokenizers.Tokenizer:
    subwords = _read_subwords(file)
    ids = {subword: id_ for id_, subword in enumerate([*_SPECIALS, *subwords[len(_SPECIALS) :]])}
    # No word is unknown, as each character is a subword or is escaped.
    model = models.WordPiece(
        ids, unk_token="<pad>", continuing_subword_prefix="", max_input_chars_per_word=1 << 20
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = _normalizer(_alphabet(ids))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("_", "merged_with_previous")
    tokenizer.decoder = _decoder()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer.add_special_tokens(list(_SPECIALS))
    return tokenizer


class Subwords:
    """Encodes and decodes as the original does.

    That spells a character outside the vocabulary by its number, which no tokenizer.json can express.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._ids = backend.get_vocab(with_added_tokens=False)
        self._subwords = {id_: subword for subword, id_ in self._ids.items() if subword not in _SPECIALS}
        self._alphabet = _alphabet(self._ids)
        self._longest = max(map(len, self._ids))
        self._encode_word = functools.lru_cache(1 << 18)(self._cover)

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> "Subwords | None":
        """If `from_vocabulary` made the backend, or the file that it was loaded from."""
        model = backend.model
        is_ours = isinstance(model, models.WordPiece) and not model.continuing_subword_prefix
        return cls(backend) if is_ours and model.unk_token == "<pad>" else None

    def encode(self, text: str) -> list[int]:
        words = _WORD.findall(text)
        ids: list[int] = []
        for index, word in enumerate(words):
            if word != " " or index in (0, len(words) - 1):
                ids += self._encode_word(word)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        escaped = "".join(self._subwords.get(int(id_), "") for id_ in ids)
        parts = []
        follows_letters = False
        for word in filter(None, escaped.split("_")):
            word = _ESCAPE.sub(_unescape, word)
            if follows_letters and word[0].isalnum():
                parts.append(" ")
            parts.append(word)
            follows_letters = word[0].isalnum()
        return "".join(parts)

    def _cover(self, word: str) -> Sequence[int]:
        word = word.replace("\\", "\\\\").replace("_", "\\u")
        escaped = "".join(each if each in self._alphabet else f"\\{ord(each)};" for each in word) + "_"
        ids = []
        start = 0
        while start < len(escaped):
            end = min(start + self._longest, len(escaped))
            while escaped[start:end] not in self._ids:
                end -= 1
            ids.append(self._ids[escaped[start:end]])
            start = end
        return ids


def _unescape(escape: re.Match[str]) -> str:
    if not escape[1].endswith(";"):
        return "_" if escape[1] == "u" else "\\"
    digits = escape[1].removesuffix(";")
    number = int(digits) if len(digits) < 20 else -1
    is_character = 0 <= number < 0xD800 or 0xE000 <= number <= 0x10FFFF
    return chr(number) if is_character else _UNDEFINED


def _alphabet(ids: Mapping[str, int]) -> frozenset[str]:
    return frozenset(subword for subword in ids if len(subword) == 1)


def _read_subwords(file: Path) -> list[str]:
    fix = "The file has one subword on each line, and a subword's id is the number of lines above it."
    with file.open("rb") as stream:
        has_line_feeds = b"\n" in stream.read(64)
    # A CR may be a subword. White space counts only inside the quotes.
    lines = [line.rstrip() for _, line in read_lines(file, "utf-8", lone_cr=not has_line_feeds)]
    while lines and not lines[-1]:
        lines.pop()
    is_quoted = lines[0].startswith(("'", '"'))
    first_lines: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        has_quotes = len(line) > 1 and line[0] == line[-1] and line[0] in "'\""
        subword = line[1:-1] if has_quotes else line
        require(subword, f"{file}:{number}: an empty line makes later ids ambiguous. {fix}")
        require(has_quotes or not is_quoted, f"{file}:{number}: this subword lacks its quotes. {fix}")
        if subword in first_lines:
            raise InputError(f"{file}:{number}: {subword!r} is also on line {first_lines[subword]}. {fix}")
        first_lines[subword] = number
    subwords = list(first_lines)
    starts_right = tuple(subword.removesuffix("_") for subword in subwords[:2]) == _RESERVED
    require(starts_right, f"{file}:1: the first two subwords must be <pad> and <EOS>. {fix}")
    missing = [character for character in _ESCAPE_CHARACTERS if character not in first_lines]
    require(
        not missing,
        f"{file}: this vocabulary lacks {' '.join(missing)}, with which other characters are spelt. "
        "It may be cut short: copy it again.",
    )
    return subwords


# The steps of tokenizer.json, for `transformers`. They differ from `Subwords` only outside the alphabet.
_LETTER = r"[\p{L}\p{N}]"
_OTHER = r"[^\p{L}\p{N}]"
_UNDERSCORE = "\ufdd0"  # Unicode's noncharacters stand in while "_" and "\" have another meaning.
_BACKSLASH = "\ufdd1"


def _normalizer(alphabet: frozenset[str]) -> normalizers.Normalizer:
    known = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(alphabet))
    steps = [
        normalizers.Replace("_", _UNDERSCORE),
        normalizers.Replace(Regex(rf"(?<={_LETTER}) (?={_LETTER})"), "_"),
        normalizers.Replace(
            Regex(rf"(?<={_LETTER})(?={_OTHER})(?!_)|(?<={_OTHER})(?<!_)(?={_LETTER})|(?<=[^_])\z"), "_"
        ),
        normalizers.Replace("\\", "\\\\"),
        normalizers.Replace(_UNDERSCORE, "\\u"),
        normalizers.Replace("\n", "\\10;"),
        normalizers.Replace(Regex(f"[^{known}]"), "\\65533;"),
    ]
    return normalizers.Sequence(steps)


def _decoder() -> decoders.Decoder:
    steps = [
        decoders.Fuse(),
        decoders.Replace("\\\\", _BACKSLASH),
        decoders.Replace("\\u", _UNDERSCORE),
        decoders.Replace("\\10;", "\n"),
        decoders.Replace("\\65533;", "\ufffd"),
        decoders.Replace(Regex(rf"(?<={_LETTER})_+(?={_LETTER})"), " "),
        decoders.Replace("_", ""),
        decoders.Replace(_UNDERSCORE, "_"),
        decoders.Replace(_BACKSLASH, "\\"),
    ]
    return decoders.Sequence(steps)
