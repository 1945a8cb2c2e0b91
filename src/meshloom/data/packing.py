"""Laying a step's examples into rows, and choosing the few shapes that a run compiles."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshloom.data.hashing import Ints

MAX_SHAPES = 8
_FEW = 3
COMPILE_COST = 30  # In steps: a further shape has to save this much work over the run.


@dataclass(frozen=True)
class Packing:
    """Each example's row, and its offset there in each of the things that a row has room for."""

    row: Ints
    offsets: Ints

    @property
    def rows(self) -> int:
        return int(self.row.max(initial=-1)) + 1

    def spread(
        self, kind: int, shape: tuple[int, int], example: Ints, index: Ints | int, **values: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Arrays of [rows, room] for one kind of thing. `values` are the `index`-th of their `example`."""
        arrays = {}
        for name, value in values.items():
            arrays[name] = np.zeros(shape, np.int32 if value.dtype.kind == "i" else value.dtype)
            arrays[name][self.row[example], self.offsets[example, kind] + index] = value
        return arrays


def pack(sizes: Ints, room: Ints) -> Packing:
    """First fit, largest first. Example `i` takes `sizes[i, k]` of a row's `room[k]`, for every `k`."""
    row = np.zeros(len(sizes), np.int64)
    offsets = np.zeros_like(sizes)
    # Most pretraining examples leave no room for even the smallest other one, and need no search.
    alone = (sizes + sizes.min(axis=0) > room).any(axis=1)
    row[alone] = np.arange(closed := int(alone.sum()))
    rest = np.flatnonzero(~alone)
    free = np.tile(room[:, None], len(rest))
    opened = 0
    rest = rest[np.argsort(-sizes[rest, 0], kind="stable")]
    changes = np.flatnonzero((np.diff(sizes[rest], axis=0, prepend=-1) != 0).any(axis=1)).tolist()
    for start, stop in itertools.pairwise([*changes, len(rest)]):
        size = sizes[rest[start]]
        count = stop - start
        if count <= _FEW:
            for example in rest[start:stop]:
                first = int((free[:, : opened + 1] >= size[:, None]).all(axis=0).argmax())
                row[example] = closed + first
                offsets[example] = room - free[:, first]
                free[:, first] -= size
                opened = max(opened, first + 1)
            continue
        # Examples of one size fill each row in turn, so many can be placed all at once.
        fits = (free[size > 0, : opened + count] // size[size > 0, None]).min(axis=0)
        taken = np.diff(np.minimum(fits.cumsum(), count), prepend=0)
        rows, before = runs(taken)
        row[rest[start:stop]] = closed + rows
        offsets[rest[start:stop]] = room - free[:, rows].T + before[:, None] * size
        free[:, : len(taken)] -= size[:, None] * taken
        opened = max(opened, int(rows[-1]) + 1)
    return Packing(row, offsets)


def runs(lengths: Ints) -> tuple[Ints, Ints]:
    """For runs laid end to end: which run each item is in, and its position there."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]


def one_per_row(sizes: Ints) -> Packing:
    return Packing(np.arange(len(sizes)), np.zeros_like(sizes))


class Shape(NamedTuple):
    """How a step is cut: its accumulation passes, and the rows that each shard of the batch has in a pass."""

    passes: int
    rows: int


def choose_shapes(
    sample: Sequence[int], *, batch: int, shards: int, passes: int, steps: int, compile_cost: float
) -> tuple[Shape, ...]:
    """The shapes, smallest first, that waste least on a run whose first steps need `sample` rows."""
    most = max(sample)
    if steps > len(sample):  # Leave room for the worst step to expect, as if the counts were normal.
        most = max(most, min(round(np.mean(sample) + np.std(sample) * np.sqrt(2 * np.log(steps))), batch))
    needs = -(-np.asarray(sample) // (shards * passes))
    largest = -(-most // (shards * passes))
    smaller = set(np.quantile(needs, np.linspace(0, 1, 33), method="higher").tolist()) - {largest}

    def cost(choice: set[int]) -> float:
        sizes = np.array(sorted({*choice, largest}))
        return sizes[np.searchsorted(sizes, needs)].mean() * steps + len(sizes) * compile_cost * largest

    chosen = set(smaller)
    while chosen:  # Drop the one that is missed least, while that pays or there are too many.
        fewer = min((chosen - {rows} for rows in sorted(chosen)), key=cost)
        if len(chosen) < MAX_SHAPES and cost(fewer) > cost(chosen):
            break
        chosen = fewer
    return tuple(Shape(passes, rows) for rows in sorted({*chosen, largest}))


def fit_shape(rows: int, shapes: Sequence[Shape], *, shards: int) -> Shape:
    """The smallest shape that holds `rows` rows. If none does, the largest takes further passes."""
    for shape in shapes:
        if rows <= shape.passes * shape.rows * shards:
            return shape
    return shapes[-1]._replace(passes=-(-rows // (shapes[-1].rows * shards)))
