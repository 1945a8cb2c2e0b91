"""CoNLL's layout: a word on each line with its tag in the last column, and a blank line after a sentence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshloom.errors import require
from meshloom.readers.rows import Row

_COMMENT = r"# (\w[\w .-]* = .*|newdoc|newpar)"  # A line that merely starts with # is a hashtag.
_HEADER = r"(?i)(word|token|text)s?\s+(\S+\s+)*(ner_?)?(tag|label|ner)s?"
_UNIVERSAL = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def looks_like_conll(lines: Sequence[str]) -> bool:
    filled = [_cells(line) for line in lines if line.strip() and not re.fullmatch(_COMMENT, line)]
    tagged = sum(len(cells) > 1 and bool(re.fullmatch(r"O|[BIESLU]-\S+", cells[-1])) for cells in filled)
    return tagged > 0.8 * len(filled) or (bool(filled) and _is_universal(filled[0]))


def read_conll(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    """A row for each sentence. Its first column is `tokens` and its last `tags`; others are numbered."""
    numbered = [
        (number, [] if line.startswith("-DOCSTART-") else _cells(line))
        for number, line in enumerate(lines, start=1)
        if not re.fullmatch(_COMMENT, line) and not (number == 1 and re.fullmatch(_HEADER, line.strip()))
    ]
    first = next((cells for _, cells in numbered if cells), [])
    columns = ("tokens", *map(str, range(2, len(first))), "tags")[: len(first)]
    if _is_universal(first):  # Its lines numbered 1-2 or 1.1 are not words.
        columns = _UNIVERSAL
        numbered = [(n, cells) for n, cells in numbered if not cells or cells[0].isdecimal()]
    for is_sentence, group in itertools.groupby(numbered, lambda each: bool(each[1])):
        if is_sentence:
            words = dict(group)
            for number, cells in words.items():
                require(
                    len(cells) == len(columns),
                    f"{path}:{number}: this line has {len(cells)} columns, where the first has "
                    f"{len(columns)}. Give each word its tag, and end each sentence with a blank line.",
                )
            fields = dict(zip(columns, map(list, zip(*words.values(), strict=True)), strict=True))
            yield Row(f"{path}:{min(words)}", fields, columns, word_lines=tuple(words))


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return re.split(r"(?<! ) *+\t[ \t]*" if "\t" in line else " +", line) if line else []


def _is_universal(cells: Sequence[str]) -> bool:
    """Whether a file that starts so is CoNLL-U, of Universal Dependencies."""
    return len(cells) == len(_UNIVERSAL) and bool(
        re.fullmatch(r"1(-\d)? ([A-Z]+|_)", f"{cells[0]} {cells[3]}")
    )
