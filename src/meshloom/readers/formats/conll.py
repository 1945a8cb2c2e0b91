"""CoNLL's layout: a word on each line with its tag in the last column, and a blank line after a sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from meshloom.errors import require
from meshloom.readers.rows import Row

_COMMENT = r"# (\w[\w .-]* = .*|newdoc|newpar)"  # A line that merely starts with # is a hashtag.
_HEADER = r"(?i)(word|token|text)s?\s+(\S+\s+)*(ner_?)?(tag|label|ner)s?"
_UNIVERSAL = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def looks_like_conll(lines: Sequence[str]) -> bool:
    rows = [_cells(line) for line in lines if line.strip() and not re.fullmatch(_COMMENT, line)]
    if not rows:
        return False
    tagged = [cells for cells in rows if len(cells) > 1 and re.fullmatch(r"O|[BIESLU]-\S+", cells[-1])]
    return len(tagged) > 0.8 * len(rows) or _is_universal(rows[0])


def read_conll(path: Path, lines: Iterable[str], *, is_legacy: bool) -> Iterator[Row]:
    """A row for each sentence. Its first column is `tokens`, unless that counts, and its last `tags`."""
    numbered: Iterator[tuple[int, list[str]]]
    numbered = itertools.dropwhile(lambda each: not each[1], _numbered_cells(lines))
    head = list(itertools.islice(numbered, 200))
    sample = [cells for _, cells in head if cells]
    first = sample[0] if sample else []
    columns = ("tokens", *map(str, range(2, len(first))), "tags")[: len(first)]
    if len(first) > 2 and all(cells[0].isdecimal() for cells in sample) and not is_legacy:
        columns = ("1", "tokens", *columns[2:])
    numbered = itertools.chain(head, numbered)
    if _is_universal(first):  # Its lines numbered 1-2 or 1.1 are not words.
        columns = _UNIVERSAL
        numbered = ((number, cells) for number, cells in numbered if not cells or cells[0].isdecimal())
    for is_sentence, group in itertools.groupby(numbered, lambda each: bool(each[1])):
        if not is_sentence:
            continue
        words = dict(group)
        for number, cells in words.items():
            require(
                len(cells) == len(columns),
                f"{path}:{number}: this line has {len(cells)} columns, where the first has "
                f"{len(columns)}. Give each word its tag, and end each sentence with a blank line.",
            )
        fields = {name: [cells[index] for cells in words.values()] for index, name in enumerate(columns)}
        yield Row(f"{path}:{min(words)}", fields, columns, word_lines=tuple(words))


def _numbered_cells(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Without comments and the header. A line between sentences has no cells."""
    for number, line in enumerate(lines, start=1):
        is_header = number == 1 and re.fullmatch(_HEADER, line.strip())
        if is_header or re.fullmatch(_COMMENT, line):
            continue
        yield number, [] if line.startswith("-DOCSTART-") else _cells(line)


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    separator = r"(?<! ) *+\t[ \t]*" if "\t" in line else " +"
    return re.split(separator, line) if line else []


def _is_universal(cells: Sequence[str]) -> bool:
    """Whether a file that starts so is CoNLL-U, of Universal Dependencies."""
    if len(cells) != len(_UNIVERSAL):
        return False
    return bool(re.fullmatch(r"1(-\d)? ([A-Z]+|_)", f"{cells[0]} {cells[3]}"))
