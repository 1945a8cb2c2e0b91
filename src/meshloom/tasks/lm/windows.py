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
from meshloom.data.store.reader import Store, stored_table
from meshloom.tasks.shared.batches import Batch, pack_tokens


class Windows(Examples):
    def __init__(
        self, store: Store, *, length: int, stride: int, separator: Sequence[int], cache: Path
    ) -> None:
        """The `separator` is the end token, and any start token of the next document."""
        self._store = store
        self.is_remote = store.is_remote
        self._length = length
        self._stride = stride
        self._separator = np.array(separator)
        path = cache / "indexes" / f"{store.fingerprint}-ends-{len(separator)}.bin"
        # Where each document's end token lies among the joined tokens. The last is just past them.
        self._ends = stored_table(path, width=1, build=self._index)
        self.tokens = max(int(self._ends[-1][0]), 0)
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
        ids = self._read(starts, lengths)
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

    def read_ahead(self, selection: Selection) -> None:
        starts = selection.index * self._stride
        stops = starts + self.sizes(selection)[:, 0]
        self._store.read_ahead("tokens", self._text_before(starts), self._text_before(stops))

    def _read(self, starts: Ints, lengths: Ints) -> Ints:
        """The windows end to end. The store has only the text, which fills what the separators leave."""
        stops = starts + lengths
        width = len(self._separator)
        first = self._ends.searchsorted(starts - width + 1, column=0)
        window, number = ragged_indices(self._ends.searchsorted(stops, column=0) - first)
        positions = self._ends[first[window] + number] + np.arange(width) - starts[window, None]
        is_inside = (positions >= 0) & (positions < lengths[window, None])
        indices = (lengths.cumsum() - lengths)[window, None] + positions
        tokens = np.full(lengths.sum(), -1)
        tokens[indices[is_inside]] = np.broadcast_to(self._separator, indices.shape)[is_inside]
        spans = zip(self._text_before(starts).tolist(), self._text_before(stops).tolist(), strict=True)
        texts = [self._store.read("tokens", start, stop) for start, stop in spans if start < stop]
        tokens[tokens < 0] = np.concatenate([np.zeros(0, int), *texts])
        return tokens

    def _text_before(self, positions: Ints) -> Ints:
        """How many of the store's tokens come before each of these positions among the joined tokens."""
        width = len(self._separator)
        last = self._ends.searchsorted(positions, column=0) - 1
        of_last = np.minimum(positions - self._ends[last][:, 0], width)
        # The first separator lacks its end token, which would lie at -1.
        return positions - (last * width + of_last - 1)

    def _index(self) -> Iterator[Ints]:
        yield np.array([-1])
        before = 0
        for starts, stops in self._store.document_bounds():
            ends = stops[stops > starts]
            numbers = before + np.arange(1, len(ends) + 1)
            yield ends + numbers * len(self._separator) - 1
            before += len(ends)
