"""Examples with a source and a target, and rows that pack both. A pair has one segment id on both sides."""

import hashlib
import itertools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Picks
from meshloom.data.packing import Packing, pack, runs
from meshloom.models.encoder_decoder import START


class Source(Protocol):
    @property
    def longest(self) -> Ints: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def lengths(self, index: Ints) -> Ints:
        """Of each example's source and target."""

    def read(self, picks: Picks, index: Ints) -> tuple[Ints, Ints]:
        """The sources end to end, and the targets. `index` counts within this source."""


class Pairs:
    """Held in memory as flat arrays."""

    def __init__(self, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> None:
        sources = array("i")
        targets = array("i")
        lengths = array("q")
        for source, target in pairs:
            sources.extend(source)
            targets.extend(target)
            lengths.extend((len(source), len(target)))
        self._tokens = (np.asarray(sources), np.asarray(targets))
        self._lengths = np.asarray(lengths).reshape(-1, 2)
        self._starts = self._lengths.cumsum(axis=0) - self._lengths
        self.longest: Ints = self._lengths.max(axis=0, initial=1)

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(x.tobytes() for x in (self._lengths, *self._tokens))).hexdigest()[:24]

    def lengths(self, index: Ints) -> Ints:
        return self._lengths[index]

    def read(self, picks: Picks, index: Ints) -> tuple[Ints, Ints]:
        def side(number: int) -> Ints:
            example, position = runs(self._lengths[index, number])
            return self._tokens[number][self._starts[index, number][example] + position]

        return side(0), side(1)


@dataclass(frozen=True, eq=False)
class PairRows:
    """The examples of some sources, numbered one source after another."""

    sources: Sequence[Source]
    room: Ints

    @classmethod
    def of(cls, *sources: Source) -> Self:
        return cls(sources, _room(*np.max([source.longest for source in sources], axis=0)))

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.sources))]

    def source_of(self, index: Ints) -> Ints:
        return np.searchsorted(self.starts, index, side="right") - 1

    def sizes(self, picks: Picks) -> Ints:
        index = picks.index
        sizes = np.ones((len(index), 3), np.int64)
        which = self.source_of(index)
        for number, (source, start) in enumerate(zip(self.sources, self.starts, strict=False)):
            sizes[which == number, :2] = source.lengths(index[which == number] - start)
        return sizes

    def fitted(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        """With the widths that make a step cheapest, of those at which both sides fill about as fast."""
        steps = [self.sizes(order.take(n * batch, (n + 1) * batch)) for n in range(1 + 512 // batch)]
        source, target, _ = np.concatenate(steps).sum(axis=0)
        least = max(self.room[0], self.room[1] * source / target)

        def cost(room: Ints) -> float:
            rows = sum(-(-pack(sizes, room).rows // shards) for sizes in steps)
            return (
                rows * (room[0] + 2 * room[1]) * (1 + room[:2].sum() / (8 * embed))
            )  # Decoding costs double.

        widths = [max(least * factor, self.room[0]) for factor in (0.5, 0.75, 1, 1.5, 2, 3)]
        rooms = [
            _room(w, max(w * target / source * slack, self.room[1])) for w in widths for slack in (1, 1.1)
        ]
        return replace(self, room=min([self.room, *rooms], key=cost))

    def lay_out(self, picks: Picks, packing: Packing, rows: int) -> Arrays:
        which = self.source_of(picks.index)
        by_source = np.argsort(which, kind="stable")
        picks = picks[by_source]
        which = which[by_source]
        packing = Packing(packing.row[by_source], packing.offsets[by_source])
        mine = [picks[np.flatnonzero(which == number)] for number in range(len(self.sources))]
        read = [
            source.read(some, some.index - start)
            for source, some, start in zip(self.sources, mine, self.starts, strict=False)
        ]
        lengths = self.sizes(picks)
        bits = picks.bits("dropout").astype(np.uint32)

        def side(number: int) -> Arrays:
            example, position = runs(lengths[:, number])
            values = {
                "tokens": np.concatenate([each[number] for each in read]).astype(np.int32),
                "segments": packing.offsets[example, 2] + 1,
                "positions": position,
                "example_bits": bits[example],
            }
            if number:
                values["inputs"] = np.where(position == 0, START, np.roll(values["tokens"], 1))
            elif len(self.sources) > 1:
                values["parts"] = which[example]
            return packing.spread(number, (rows, self.room[number]), example, position, **values)

        return side(0) | {f"target_{name}": values for name, values in side(1).items()}


def _room(source: float, target: float) -> Ints:
    source, target = (-(-int(width) // 4) * 4 for width in (source, target))
    return np.array([source, target, source])
