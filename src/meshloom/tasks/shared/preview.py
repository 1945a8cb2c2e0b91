"""A few examples as the model sees them, so that a wrong column or a shifted label shows before training."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.tasks.shared.batches import only_row
from meshloom.tasks.task import Dataset, Features
from meshloom.tokenization.tokenizer import Tokenizer

_KEPT = 30  # Tokens at each end of a long stretch.


def preview(features: Features[Any], dataset: Dataset, tokenizer: Tokenizer, *, count: int) -> Iterator[str]:
    """What carries loss is in braces, with its label if that is not the token itself."""
    first_of_each_task = [source.start for source in dataset.mixture]
    for number in first_of_each_task or range(min(count, len(dataset.examples))):
        row = only_row(dataset.examples, number)
        tokens = [tokenizer.spell(id_) for id_ in row.token_ids()]
        yield _with_labels(tokens, features.shown_labels(row, tokenizer))


def _with_labels(tokens: list[str], labels: Mapping[int, str]) -> str:
    def group_key(index: int) -> int | str | None:
        """A label is that of one token, so tokens that have one are never run together."""
        return index if labels.get(index) else labels.get(index)

    parts = []
    for _, group in itertools.groupby(range(len(tokens)), group_key):
        indices = list(group)
        text = _shortened([tokens[index] for index in indices], _KEPT)
        label = labels.get(indices[0])
        if label:
            text += f" -> {label}"
        parts.append(text if label is None else f"{{{text}}}")
    return _shortened(parts, _KEPT // 2)


def _shortened(words: list[str], kept: int) -> str:
    return " ".join(words if len(words) <= 2 * kept + 4 else [*words[:kept], "...", *words[-kept:]])
