"""A few examples as the model sees them, so that a wrong column or a shifted label shows before training."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.tasks.features import Dataset, Features
from meshloom.tasks.shared.batches import rows_of
from meshloom.tokenization.tokenizer import Tokenizer

_KEPT = 30  # Tokens at each end of a long stretch.
_PARTS_SHOWN = 3


class SpanLabel(str):
    """The label of all the neighbouring tokens that have it, and not of each."""


def preview(features: Features[Any], dataset: Dataset, tokenizer: Tokenizer, *, count: int) -> Iterator[str]:
    """What carries loss is in braces, with its label if that is not the token itself."""
    first_of_each_task = [source.start for source in dataset.mixture]
    for number in first_of_each_task or range(min(count, len(dataset.examples))):
        for part, row in enumerate(rows_of(dataset.examples, number)[:_PARTS_SHOWN]):
            indent = "  " if part else ""
            yield indent + _with_labels(row.token_ids(), features.shown_labels(row, tokenizer), tokenizer)


def _with_labels(ids: list[int], labels: Mapping[int, str], tokenizer: Tokenizer) -> str:
    def group_key(index: int) -> int | str | None:
        """A label is that of one token, so tokens that have one are never run together."""
        label = labels.get(index)
        return index if label and not isinstance(label, SpanLabel) else label

    parts = []
    for _, group in itertools.groupby(range(len(ids)), group_key):
        indices = list(group)
        stretches = _ends([ids[index] for index in indices], _KEPT)
        text = " ... ".join(tokenizer.readable(each).strip(" ") for each in stretches)
        label = labels.get(indices[0])
        if label:
            text += f" -> {label}"
        parts.append(text if label is None else f"{{{text}}}")
    return " ... ".join(map(" ".join, _ends(parts, _KEPT // 2)))


def _ends(items: list[Any], kept: int) -> list[list[Any]]:
    return [items] if len(items) <= 2 * kept + 4 else [items[:kept], items[-kept:]]
