"""Pretraining examples from TFRecords, whose pairs and masks were drawn when the files were written."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshloom.data.hashing import Ints
from meshloom.data.order import Selection
from meshloom.data.store.reader import Store, stored_table
from meshloom.tasks.pretraining.batches import Masked, MaskedExamples, row_capacity
from meshloom.tokenization.tokenizer import Tokenizer

_COLUMNS = ("tokens", "originals", "predicted", "second", "random_next")


class RecordExamples(MaskedExamples):
    def __init__(self, store: Store, tokenizer: Tokenizer, *, length: int, cache: Path) -> None:
        self.store = store
        self.is_remote = store.is_remote
        self.length = length
        self.mask_id = tokenizer.special("mask")
        path = cache / "indexes" / f"{store.fingerprint}-records-{length}.bin"
        self._records = stored_table(path, width=5, build=self._index)
        totals = stored_table(path.with_stem(f"{path.stem}-totals"), width=3, build=self._totals)
        most_predictions, self._truncated, self._dropped = totals[0].tolist()
        self.capacity = row_capacity(length=length, predictions=max(most_predictions, 1))

    def __len__(self) -> int:
        return len(self._records)

    def __str__(self) -> str:
        summary = f"{len(self):,} examples from TFRecords"
        if self._truncated:
            summary += (
                f"; {self._truncated:,} truncated to {self.length} tokens, dropping {self._dropped:,} masks"
            )
        return summary

    def sizes(self, selection: Selection) -> Ints:
        _, lengths, predictions, _, _ = self._records[selection.index].T
        return np.stack([lengths, predictions, np.ones_like(lengths)], axis=1)

    def read_ahead(self, selection: Selection) -> None:
        starts, lengths, *_ = self._records[selection.index].T
        for column in _COLUMNS:
            self.store.read_ahead(column, starts, starts + lengths)

    def read(self, selection: Selection) -> Masked:
        starts, lengths, *_ = self._records[selection.index].T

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

    def _totals(self) -> Iterator[Ints]:
        """The most predictions, the examples truncated and the masks lost, so that a start reads no more."""
        _, _, predictions, truncated, dropped = self._records[:].T
        yield np.array([predictions.max(), truncated.sum(), dropped.sum()])

    def _index(self) -> Iterator[Ints]:
        """For each example: its start, length and predictions, if it is truncated, and the masks lost."""
        for starts, stops in self.store.document_bounds(along_with=["predicted"]):
            cuts = np.minimum(stops, starts + self.length)
            first = starts[0]
            masks_before = np.concatenate([[0], self.store.read("predicted", first, stops[-1]).cumsum()])
            kept = masks_before[cuts - first] - masks_before[starts - first]
            dropped = masks_before[stops - first] - masks_before[cuts - first]
            yield np.stack([starts, cuts - starts, kept, cuts < stops, dropped], axis=1)
