"""A few examples as the model sees them, so that a wrong column or a shifted label shows before training."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshloom.data.order import Order
from meshloom.data.packing import one_per_row
from meshloom.tasks.task import Dataset, Task

_KEPT = 30  # Tokens at each end of a long stretch.


def show(task: Task[Any], dataset: Dataset, *, count: int) -> Iterator[str]:
    """What carries loss is in braces, with its target if that is not the token itself."""
    examples = dataset.examples
    index = np.array([share.start for share in dataset.shares] or range(min(count, len(examples))))
    picks = Order(len(examples), seed=0).unshuffled(index)
    arrays = examples.lay_out(picks, one_per_row(examples.sizes(picks)), len(index))
    for number in range(len(index)):
        row = {name: values[number] for name, values in arrays.items()}
        tokens = [task.tokenizer.spell(id_) for id_ in task.tokens(row)]
        yield _marked(tokens, task.marks(row))


def _marked(tokens: list[str], marks: Mapping[int, str]) -> str:
    parts = []
    # A target is that of one token, so tokens that have one are never run together.
    for _, run in itertools.groupby(range(len(tokens)), lambda at: at if marks.get(at) else marks.get(at)):
        places = list(run)
        text, mark = _shortened([tokens[at] for at in places], _KEPT), marks.get(places[0])
        parts.append(text if mark is None else f"{{{text}{f' -> {mark}' * bool(mark)}}}")
    return _shortened(parts, _KEPT // 2)


def _shortened(words: list[str], kept: int) -> str:
    return " ".join(words if len(words) <= 2 * kept + 4 else [*words[:kept], "...", *words[-kept:]])
