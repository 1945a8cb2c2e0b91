"""Pretraining examples from TFRecords, whose pairs and masks were drawn when the files were written."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshloom.data.hashing import Ints
from meshloom.data.order import Selection
from meshloom.data.store import Store, stored_table
from meshloom.tasks.pretraining.batches import Masked, MaskedExamples, row_capacity
from meshloom.tokenization.tokenizer import Tokenizer


class RecordExamples(MaskedExamples):
    def __init__(self, store: Store, tokenizer: Tokenizer, *, length: int, cache: Path) -> None:
        self.store = store
        self.length = length
        self.mask_id = tokenizer.special("mask")
        path = cache / "indexes" / f"{store.fingerprint}-records-{length}.bin"
        table = stored_table(path, width=5, build=self._index)
        self._starts, self._lengths, self._predictions, self._truncated, self._dropped = table.T
        self.capacity = row_capacity(length=length, predictions=max(int(self._predictions.max()), 1))

    def __len__(self) -> int:
        return len(self._starts)

    def __str__(self) -> str:
        summary = f"{len(self):,} examples from TFRecords"
        if truncated := self._truncated.sum():
            dropped = self._dropped.sum()
            summary += f"; {truncated:,} truncated to {self.length} tokens, dropping {dropped:,} masks"
        return summary

    def sizes(self, selection: Selection) -> Ints:
        index = selection.index
        return np.stack([self._lengths[index], self._predictions[index], np.ones_like(index)], axis=1)

    def read(self, selection: Selection) -> Masked:
        starts = self._starts[selection.index]
        lengths = self._lengths[selection.index]

        def column(name: str, dtype: type) -> np.ndarray:
            values: np.ndarray = np.zeros((len(selection), self.length), dtype)
            for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
                values[row, :length] = self.store.read(name, start, start + length)
            return values

        return Masked(
            inputs=column("tokens", int),
            originals=column("originals", int),
            predicted=column("predicted", bool),
            type_ids=column("second", bool),
            lengths=lengths,
            random_next=column("random_next", bool)[:, 0],
        )

    def _index(self) -> Iterator[Ints]:
        """For each example: its start, length and predictions, if it is truncated, and the masks lost."""
        for starts, stops in self.store.document_bounds():
            cuts = np.minimum(stops, starts + self.length)
            first = starts[0]
            masks_before = np.concatenate([[0], self.store.read("predicted", first, stops[-1]).cumsum()])
            kept = masks_before[cuts - first] - masks_before[starts - first]
            dropped = masks_before[stops - first] - masks_before[cuts - first]
            yield np.stack([starts, cuts - starts, kept, cuts < stops, dropped], axis=1)
