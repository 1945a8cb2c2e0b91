"""Running text in windows. This is part of the run format.

The documents are joined by the end token, and cut into windows of `length` tokens that start `stride` apart.
A window predicts the tokens that no earlier one has, and never its own first.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Picks
from meshloom.data.packing import Packing, runs
from meshloom.data.store import Store, stored_table
from meshloom.tasks.sequences import token_rows


class Windows:
    def __init__(self, store: Store, *, length: int, stride: int, end: int, cache: Path) -> None:
        self._store = store
        self._length = length
        self._stride = stride
        self._end = end
        path = cache / "indexes" / f"{store.fingerprint}-ends.bin"
        # Where each document's end token lies among the joined tokens. The last is just past them.
        self._ends = stored_table(path, width=1, build=self._index)[:, 0]
        self.tokens = max(int(self._ends[-1]), 0)
        self.empty_documents = store.documents - (len(self._ends) - 1)
        self.room = np.array([min(length, self.tokens)] * 2 + [1])

    def __len__(self) -> int:
        return 1 + max(-(-(self.tokens - self._length) // self._stride), 0) if self.tokens > 1 else 0

    def sizes(self, picks: Picks) -> Ints:
        lengths = np.minimum(self.tokens - picks.index * self._stride, self._length)
        return np.stack([lengths, lengths, np.ones_like(lengths)], axis=1)

    def lay_out(self, picks: Picks, packing: Packing, rows: int) -> Arrays:
        lengths = self.sizes(picks)[:, 0]
        starts = picks.index * self._stride
        tokens = np.concatenate([np.zeros(0, int), *map(self._read, starts, starts + lengths)])
        example, position = runs(lengths)
        seen = np.where(picks.index > 0, self._length - self._stride, 0)
        predicts = (position + 1 >= seen[example]) & (position + 1 < lengths[example])
        return token_rows(tokens, 0 * tokens, lengths, picks, packing, rows, self.room) | packing.spread(
            1, (rows, self.room[1]), example, position, targets=np.roll(tokens, -1), numbers=predicts
        )

    def _read(self, start: int, stop: int) -> Ints:
        first, last = np.searchsorted(self._ends, [start, stop])
        tokens = np.full(stop - start, self._end)
        if (count := stop - start - (last - first)) > 0:
            is_text = np.ones(len(tokens), bool)
            is_text[self._ends[first:last] - start] = False
            tokens[is_text] = self._store.read("tokens", start - first + 1, start - first + 1 + count)
        return tokens

    def _index(self) -> Iterator[Ints]:
        yield np.array([-1])
        before = 0
        for starts, stops in self._store.document_bounds():
            ends = stops[stops > starts]
            yield ends + before + np.arange(len(ends))
            before += len(ends)
