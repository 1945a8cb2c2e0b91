"""Running text in windows. This is part of the run format.

The documents are joined by the end token, and may each begin with the start token. They are cut into windows
of `length` tokens that start `stride` apart. A window predicts the tokens that no earlier one has, and never
its own first.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from meshloom.data.batches import Examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Selection
from meshloom.data.packing import Packing, ragged_indices
from meshloom.data.store import Store, stored_table
from meshloom.tasks.shared.batches import Batch, pack_tokens


class Windows(Examples):
    def __init__(
        self, store: Store, *, length: int, stride: int, separator: Sequence[int], cache: Path
    ) -> None:
        """The `separator` is the end token, and any start token of the next document."""
        self._store = store
        self._length = length
        self._stride = stride
        self._separator = np.array(separator)
        path = cache / "indexes" / f"{store.fingerprint}-ends-{len(separator)}.bin"
        # Where each document's end token lies among the joined tokens. The last is just past them.
        self._ends = stored_table(path, width=1, build=self._index)[:, 0]
        self.tokens = max(int(self._ends[-1]), 0)
        self.empty_documents = store.documents - (len(self._ends) - 1)
        self.capacity = np.array([min(length, self.tokens)] * 2 + [1])

    def __len__(self) -> int:
        return 1 + max(-(-(self.tokens - self._length) // self._stride), 0) if self.tokens > 1 else 0

    def sizes(self, selection: Selection) -> Ints:
        lengths = np.minimum(self.tokens - selection.index * self._stride, self._length)
        return np.stack([lengths, lengths, np.ones_like(lengths)], axis=1)

    def collate(self, selection: Selection, packing: Packing, rows: int) -> Batch:
        lengths = self.sizes(selection)[:, 0]
        starts = selection.index * self._stride
        ids = np.concatenate([np.zeros(0, int), *map(self._read, starts, starts + lengths)])
        example, position = ragged_indices(lengths)
        predicted_earlier = np.where(selection.index > 0, self._length - self._stride, 0)
        predicts = (position + 1 >= predicted_earlier[example]) & (position + 1 < lengths[example])
        shape = (rows, self.capacity[0])
        slots = packing.slots(1, shape, example, position)
        return Batch(
            tokens=pack_tokens(ids, lengths, selection, packing, shape=shape),
            indices=None,
            labels=slots.fill(np.roll(ids, -1)),
            mask=slots.fill(predicts),
        )

    def _read(self, start: int, stop: int) -> Ints:
        """The store has only the text. So the separators go in first, and the text fills what is left."""
        width = len(self._separator)
        first, last = np.searchsorted(self._ends, [start - width + 1, stop])
        indices = self._ends[first:last, None] + np.arange(width) - start
        is_inside = (indices >= 0) & (indices < stop - start)
        tokens = np.full(stop - start, -1)
        tokens[indices[is_inside]] = np.broadcast_to(self._separator, indices.shape)[is_inside]
        is_text = tokens < 0
        if is_text.any():
            # The first separator lacks its end token, which would lie at -1.
            separators_before = first * width + (indices < 0).sum() - 1
            offset = start - separators_before
            tokens[is_text] = self._store.read("tokens", offset, offset + is_text.sum())
        return tokens

    def _index(self) -> Iterator[Ints]:
        yield np.array([-1])
        before = 0
        for starts, stops in self._store.document_bounds():
            ends = stops[stops > starts]
            numbers = before + np.arange(1, len(ends) + 1)
            yield ends + numbers * len(self._separator) - 1
            before += len(ends)
