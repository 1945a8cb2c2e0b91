"""A few examples as the model sees them, so that a wrong column or a shifted label shows before training."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.tasks.task import Dataset, Task, row_of

_KEPT = 30  # Tokens at each end of a long stretch.


def show(task: Task[Any], dataset: Dataset, *, count: int) -> Iterator[str]:
    """What carries loss is in braces, with its target if that is not the token itself."""
    for number in [share.start for share in dataset.shares] or range(min(count, len(dataset.examples))):
        row = row_of(dataset.examples, number)
        tokens = [task.tokenizer.spell(id_) for id_ in task.tokens(row)]
        yield _marked(tokens, task.marks(row))


def _marked(tokens: list[str], marks: Mapping[int, str]) -> str:
    parts = []
    # A target is that of one token, so tokens that have one are never run together.
    for _, run in itertools.groupby(range(len(tokens)), lambda at: at if marks.get(at) else marks.get(at)):
        places = list(run)
        text = _shortened([tokens[at] for at in places], _KEPT)
        mark = marks.get(places[0])
        parts.append(text if mark is None else f"{{{text}{f' -> {mark}' * bool(mark)}}}")
    return _shortened(parts, _KEPT // 2)


def _shortened(words: list[str], kept: int) -> str:
    return " ".join(words if len(words) <= 2 * kept + 4 else [*words[:kept], "...", *words[-kept:]])
