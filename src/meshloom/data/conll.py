"""CoNLL's layout: a word on each line with its tag in the last column, and a blank line after a sentence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshloom.data.rows import Row
from meshloom.errors import require

_COMMENT = r"# (\w[\w .-]* = .*|newdoc|newpar)"  # A line that merely starts with # is a hashtag.


def looks_like_conll(lines: Sequence[str]) -> bool:
    filled = [line.split() for line in lines[:200] if line.strip()]
    tagged = sum(len(cells) > 1 and bool(re.fullmatch(r"O|[BIESLU]-\S+", cells[-1])) for cells in filled)
    return tagged > 0.8 * len(filled)


def read_conll(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    """A row for each sentence. Its first column is `tokens` and its last `tags`; others are numbered."""
    numbered = [
        (number, line.strip(" \t"))
        for number, line in enumerate(lines, start=1)
        if not re.fullmatch(_COMMENT, line)
    ]
    columns: tuple[str, ...] = ()
    for is_sentence, group in itertools.groupby(
        numbered, lambda x: bool(x[1]) and "-DOCSTART-" not in x[1][:10]
    ):
        if not is_sentence:
            continue
        words = [(number, re.split(r" *\t[ \t]*" if "\t" in line else " +", line)) for number, line in group]
        width = len(words[0][1])
        columns = columns or ("tokens", *map(str, range(2, width)), "tags")[:width]
        for number, cells in words:
            require(
                len(cells) == len(columns),
                f"{path}:{number}: this line has {len(cells)} columns, where the first has {len(columns)}. "
                "Give each word a line with its tag, and end each sentence with a blank line.",
            )
        values = map(list, zip(*(cells for _, cells in words), strict=True))
        yield Row(f"{path}:{words[0][0]}", dict(zip(columns, values, strict=True)), columns, word_a_line=True)
