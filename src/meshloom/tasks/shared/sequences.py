"""Examples that are tokens with labels at some of their positions."""

import copy
import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom.data.batches import Examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Selection
from meshloom.data.packing import Packing, pack, ragged_indices
from meshloom.data.shapes import round_width
from meshloom.storage.cache import Entry
from meshloom.tasks.shared.batches import Batch, pack_tokens

_EXAMPLES_AT_ONCE = 4096


class Example(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]
    """May be empty, for all zeros."""
    label_positions: Sequence[int]
    labels: Sequence[float]


def write_sequences(
    entry: Entry,
    examples: Iterable[Example],
    *,
    label_dtype: type = np.int32,
    label_shape: tuple[int, ...] = (),
) -> None:
    """As flat arrays. Labels that have a shape come flattened too."""
    examples = iter(examples)
    totals = np.zeros(3, np.int64)
    largest = np.array([0, 1, 1])
    while group := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
        arrays: dict[str, array[Any]] = {
            "ids": array("i"),
            "type_ids": array("b"),
            "label_positions": array("i"),
            "labels": array("d"),
        }
        for example in group:
            arrays["ids"].extend(example.ids)
            arrays["type_ids"].extend(example.type_ids or bytes(len(example.ids)))
            arrays["label_positions"].extend(example.label_positions)
            arrays["labels"].extend(example.labels)
        for name, values in arrays.items():
            entry.append(name, np.asarray(values, label_dtype) if name == "labels" else values)
        sizes = np.array([(len(each.ids), len(each.label_positions), 1) for each in group], np.int64)
        entry.append("sizes", sizes)
        entry.append("starts", (totals + sizes.cumsum(axis=0) - sizes)[:, :2].copy())
        totals += sizes.sum(axis=0)
        largest = np.maximum(largest, sizes.max(axis=0))
    entry.facts |= {
        "label_dtype": np.dtype(label_dtype).name,
        "label_shape": label_shape,
        "largest": largest.tolist(),
        "fingerprint": entry.digest("sizes", "ids", "type_ids", "label_positions", "labels"),
    }


class Sequences(Examples):
    """What `write_sequences` wrote. An example's sizes are its tokens, its labels, and 1."""

    def __init__(self, entry: Entry, *, length: int) -> None:
        facts = entry.facts
        self.fingerprint: str = facts["fingerprint"]
        self.label_rows = entry.rows("labels", facts["label_dtype"], tuple(facts["label_shape"]))
        self._ids = entry.rows("ids", np.int32)
        self._type_ids = entry.rows("type_ids", np.int8)
        self._label_positions = entry.rows("label_positions", np.int32)
        self._sizes = entry.rows("sizes", np.int64, (3,))
        self._starts = entry.rows("starts", np.int64, (2,))
        longest, self._most_labels, _ = facts["largest"]
        self.capacity = self._capacity_at(min(longest + -longest % 8, length))

    @classmethod
    def of(cls, examples: Iterable[Example], *, length: int) -> Self:
        """In memory."""
        entry = Entry()
        write_sequences(entry, examples)
        return cls(entry, length=length)

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def labels(self) -> np.ndarray:
        return self.label_rows[:]

    def with_best_capacity(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        count = 1 + min(1024, len(self)) // batch
        steps = np.split(self._sizes[order.take(0, count * batch).index], count)
        best = copy.copy(self)
        best.capacity = self.best_capacity(steps, shards=shards, embed=embed)
        return best

    def best_capacity(
        self, steps: Sequence[Ints], *, shards: int, embed: int, adjust: Callable[[Ints], Ints] = np.asarray
    ) -> Ints:
        """For steps of these sizes. Wide rows fill better, but attention and a last one cost more."""

        def cost(capacity: Ints) -> float:
            rows = sum(-(-pack(sizes, capacity).rows // shards) for sizes in steps)
            return rows * capacity[0] * (1 + capacity[0] / (4 * embed))

        narrowest = self.capacity[0]
        widths = sorted({int(narrowest * factor) // 8 * 8 for factor in (1.25, 1.5, 2, 3)})
        wider = [self._capacity_at(width) for width in widths if width > narrowest]
        return min(map(adjust, [self.capacity, *wider]), key=cost)

    def with_round_capacity(self) -> Self:
        width = round_width(int(self.capacity[0]), least=64)
        labels = round_width(int(self._capacity_at(width)[1]), least=8)
        rounded = copy.copy(self)
        rounded.capacity = np.array([width, min(labels, width), width])
        return rounded

    def by_example(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.split(outputs, self._starts[1:][:, 1])

    def sizes(self, selection: Selection) -> Ints:
        return self._sizes[selection.index]

    def collate(self, selection: Selection, packing: Packing, rows: int) -> Batch:
        return self.collate_some(selection.index, selection, packing, rows, self.capacity)

    def collate_some(
        self, index: Ints, selection: Selection, packing: Packing, rows: int, capacity: Ints
    ) -> Batch:
        """`index` says which of these examples each of the selection is."""
        sizes = self._sizes[index]
        starts = self._starts[index]
        example, position = ragged_indices(sizes[:, 0])
        token = starts[example, 0] + position
        tokens = pack_tokens(
            self._ids[token],
            sizes[:, 0],
            selection,
            packing,
            shape=(rows, capacity[0]),
            type_ids=self._type_ids[token],
        )
        example, number = ragged_indices(sizes[:, 1])
        label = starts[example, 1] + number
        slots = packing.slots(1, (rows, capacity[1]), example, number)
        return Batch(
            tokens=tokens,
            indices=slots.fill(packing.offsets[example, 0] + self._label_positions[label]),
            labels=slots.fill(self.label_rows[label]),
            mask=slots.fill(True),
            label_numbers=slots.fill(label),
        )

    def _capacity_at(self, width: int) -> Ints:
        """A row holds as many labels as the densest quarter of the examples would have, if they filled it."""
        tokens, labels, _ = self._sizes[: 1 << 16].T
        needed = math.ceil(width * np.quantile(labels / tokens, 0.75)) if len(self) else 0
        return np.array([width, min(max(needed, self._most_labels), width), width])
