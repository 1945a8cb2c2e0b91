"""Examples that are tokens with targets at some of their places, and the packed rows that hold them."""

import copy
import hashlib
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Picks
from meshloom.data.packing import Packing, pack, runs
from meshloom.models.heads import Headed
from meshloom.nn.context import Context
from meshloom.nn.segments import Segments
from meshloom.tasks.task import Rows


class Example(NamedTuple):
    tokens: Sequence[int]
    types: Sequence[int]
    """May be empty, for all zeros."""
    at: Sequence[int]
    """The positions at which the model is read."""
    targets: Sequence[float]
    """One for each of those."""


class Sequences:
    """Held in memory as flat arrays. The places that are read are numbered through all the examples."""

    def __init__(self, examples: Iterable[Example], *, length: int, targets: type = np.int32) -> None:
        tokens = array("i")
        types = array("b")
        at = array("i")
        wanted = array("d")
        sizes = array("q")
        for example in examples:
            tokens.extend(example.tokens)
            types.extend(example.types or bytes(len(example.tokens)))
            at.extend(example.at)
            wanted.extend(example.targets)
            sizes.extend((len(example.tokens), len(example.at), 1))
        self._tokens, self._types, self._at = map(np.asarray, (tokens, types, at))
        self.targets: np.ndarray = np.asarray(wanted).astype(targets)
        self._sizes = np.asarray(sizes).reshape(-1, 3)
        self._starts = self._sizes.cumsum(axis=0) - self._sizes
        longest = int(self._sizes[:, 0].max(initial=0))
        self.room = _room(self._sizes, min(longest + -longest % 8, length))

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for values in (self._sizes, self._tokens, self._types, self._at, self.targets):
            digest.update(values.tobytes())
        return digest.hexdigest()[:24]

    def fitted(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        """With the width of row that makes a step cheapest. Wide rows fill better, but cost attention more,
        and leave more of the last one empty.
        """
        steps = [self._sizes[order.take(n * batch, (n + 1) * batch).index] for n in range(1 + 1024 // batch)]

        def cost(room: Ints) -> float:
            rows = sum(-(-pack(sizes, room).rows // shards) for sizes in steps)
            return rows * room[0] * (1 + room[0] / (4 * embed))

        widths = {int(self.room[0] * factor) // 8 * 8 for factor in (1.25, 1.5, 2, 3)}
        fitted = copy.copy(self)
        fitted.room = min(
            [self.room, *(_room(self._sizes, w) for w in sorted(widths) if w > self.room[0])], key=cost
        )
        return fitted

    def by_example(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.split(outputs, self._starts[1:, 1])

    def sizes(self, picks: Picks) -> Ints:
        return self._sizes[picks.index]

    def lay_out(self, picks: Picks, packing: Packing, rows: int) -> Arrays:
        return self.rows_of(picks.index, picks, packing, rows, self.room)

    def rows_of(self, index: Ints, picks: Picks, packing: Packing, rows: int, room: Ints) -> Arrays:
        """`index` says which of these examples each pick is."""
        sizes = self._sizes[index]
        starts = self._starts[index]
        example, position = runs(sizes[:, 0])
        flat = starts[example, 0] + position
        tokens = token_rows(self._tokens[flat], self._types[flat], sizes[:, 0], picks, packing, rows, room)
        example, place = runs(sizes[:, 1])
        flat = starts[example, 1] + place
        at = packing.offsets[example, 0] + self._at[flat]
        shape = (rows, room[1])
        return tokens | packing.spread(
            1, shape, example, place, at=at, targets=self.targets[flat], numbers=flat + 1
        )


def token_rows(
    tokens: np.ndarray,
    types: np.ndarray,
    lengths: Ints,
    picks: Picks,
    packing: Packing,
    rows: int,
    room: Ints,
) -> Arrays:
    """The arrays with an entry for each token, from the picks' tokens end to end."""
    example, position = runs(lengths)
    return packing.spread(
        0,
        (rows, room[0]),
        example,
        position,
        tokens=tokens.astype(np.int32),
        types=types,
        segments=packing.offsets[example, -1] + 1,
        positions=position,
        example_bits=picks.bits("dropout").astype(np.uint32)[example],
    )


def read(model: Headed, rows: Rows, ctx: Context) -> jax.Array:
    """The model's output at the places that are read, which without `at` are all of them."""
    ctx = ctx.for_tokens(rows["example_bits"], rows["positions"])
    segments = Segments(rows["segments"], rows["positions"])
    return model(rows["tokens"], rows["types"], segments, ctx, rows.get("at"))


def _room(sizes: Ints, width: int) -> Ints:
    """A row has as many places as the densest quarter of the examples would need, if they filled it."""
    tokens, places, _ = sizes.T
    needed = math.ceil(width * np.quantile(places / tokens, 0.75)) if len(sizes) else 0
    return np.array([width, min(max(needed, places.max(initial=1)), width), width])
