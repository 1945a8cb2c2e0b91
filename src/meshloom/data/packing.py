"""Laying a step's examples into rows."""

import itertools
from dataclasses import dataclass

import numpy as np

from meshloom.data.hashing import Ints

_MAX_PACKED_SINGLY = 3  # Examples of one size.


@dataclass(frozen=True)
class Packing:
    """Each example's row, and its offset there in each of the things that a row holds."""

    row: Ints
    offsets: Ints
    max_per_row: int | None = None
    """Of examples, in any step, if the run has such a bound."""

    @property
    def rows(self) -> int:
        return int(self.row.max(initial=-1)) + 1

    def slots(self, kind: int, shape: tuple[int, int], example: Ints, index: Ints | int) -> "Slots":
        """For things of one kind, such as tokens, each of which is the `index`-th of its `example`."""
        return Slots(shape, self.row[example] * shape[1] + self.offsets[example, kind] + index)


@dataclass(frozen=True)
class Slots:
    """Where some things go in an array of [rows, capacity]."""

    shape: tuple[int, int]
    flat_indices: Ints

    def fill(self, values: np.ndarray | bool) -> np.ndarray:
        """The array with a value in each slot, and zeros elsewhere."""
        values = np.asarray(values)
        rows = np.zeros(self.shape + values.shape[1:], np.int32 if values.dtype.kind == "i" else values.dtype)
        rows.reshape(-1, *values.shape[1:])[self.flat_indices] = values
        return rows


def pack(sizes: Ints, capacity: Ints) -> Packing:
    """First fit, largest first. Example `i` takes `sizes[i, k]` of a row's `capacity[k]`, for every `k`."""
    row = np.zeros(len(sizes), np.int64)
    offsets = np.zeros_like(sizes)
    # Most pretraining examples leave too little space for even the smallest other one, and need no search.
    alone = (sizes + sizes.min(axis=0) > capacity).any(axis=1)
    full_rows = int(alone.sum())
    row[alone] = np.arange(full_rows)
    rest = np.flatnonzero(~alone)
    free = np.tile(capacity[:, None], len(rest))
    open_rows = 0
    rest = rest[np.argsort(-sizes[rest, 0], kind="stable")]
    changes = np.flatnonzero((np.diff(sizes[rest], axis=0, prepend=-1) != 0).any(axis=1)).tolist()
    for start, stop in itertools.pairwise([*changes, len(rest)]):
        size = sizes[rest[start]]
        count = stop - start
        if count <= _MAX_PACKED_SINGLY:
            for example in rest[start:stop]:
                first = int((free[:, : open_rows + 1] >= size[:, None]).all(axis=0).argmax())
                row[example] = full_rows + first
                offsets[example] = capacity - free[:, first]
                free[:, first] -= size
                open_rows = max(open_rows, first + 1)
            continue
        # Examples of one size fill each row in turn, so many can be placed all at once.
        fits = (free[size > 0, : open_rows + count] // size[size > 0, None]).min(axis=0)
        taken = np.diff(np.minimum(fits.cumsum(), count), prepend=0)
        rows, before = ragged_indices(taken)
        row[rest[start:stop]] = full_rows + rows
        offsets[rest[start:stop]] = capacity - free[:, rows].T + before[:, None] * size
        free[:, : len(taken)] -= size[:, None] * taken
        open_rows = max(open_rows, int(rows[-1]) + 1)
    return Packing(row, offsets)


def ragged_indices(lengths: Ints) -> tuple[Ints, Ints]:
    """For sequences laid end to end: which one each item is in, and its position there."""
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    starts = lengths.cumsum() - lengths
    return sequence, np.arange(len(sequence)) - starts[sequence]


def one_per_row(sizes: Ints) -> Packing:
    return Packing(np.arange(len(sizes)), np.zeros_like(sizes))
