"""Examples that are each a list of texts. The texts are packed one by one, and the loss lists them again."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.batches import Examples
from meshloom.data.hashing import Bits, Ints, hashed
from meshloom.data.order import Order, Selection, permute
from meshloom.data.packing import Packing, ragged_indices
from meshloom.nn.inputs import Rows
from meshloom.nn.module import module, static
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.sequences import Sequences
from meshloom.training.metrics import Count, Metric, Metrics

# In tokens. A row has a slot for each text that it could hold if all were this short, as queries are.
_SHORT_TEXT = 12


@module
class ListBatch(Batch):
    """It has an index and a label for each text, and so do its other arrays."""

    example_numbers: Rows = None
    """Among those of the step."""
    places: Rows = None
    """In the example's list."""
    text_ids: Rows = None
    """From 1. Texts of the step that are the same share one."""
    related_ids: Rows = None
    """For the first text of a list, those of the step's texts that are known to belong with it."""
    lists_shape: tuple[int, int] = static(default=(1, 1))
    """The most examples in a step, and texts in a list."""

    def listed(self, values: jax.Array) -> jax.Array:
        """From one for each text to [examples, places], with zeros for the texts of other microbatches."""
        mask = jnp.expand_dims(self.mask, range(2, values.ndim))
        lists = jnp.zeros((*self.lists_shape, *values.shape[2:]), values.dtype)
        return lists.at[self.example_numbers, self.places].add(jnp.where(mask, values, 0))

    def of_first_texts(self, values: jax.Array) -> jax.Array:
        """Likewise, for values that are zeros at all other places."""
        lists = jnp.zeros((self.lists_shape[0], *values.shape[2:]), values.dtype)
        return lists.at[self.example_numbers].add(values)


def list_counts(of_texts: Metrics, is_list: jax.Array) -> dict[str, Metric]:
    """The usual counts take each text for an example, and here an example is a list."""
    return {**of_texts, "texts": of_texts["examples"], "examples": Count(is_list.sum())}


def blank_list_row(length: int) -> ListBatch:
    zeros = np.zeros(1, np.int32)
    row = replace(blank_row(length, labels=1), labels=zeros.astype(np.float32))
    return ListBatch(
        **vars(row),
        example_numbers=zeros,
        places=zeros,
        text_ids=zeros,
        related_ids=zeros[None],
        lists_shape=(1, 2),
    )


class Groups:
    """A list of numbers for each key from 0."""

    def __init__(self, keys: Ints, values: Ints, *, count: int) -> None:
        self.sizes = np.bincount(keys, minlength=count)
        self._starts = self.sizes.cumsum() - self.sizes
        self._values = values[np.argsort(keys, kind="stable")]

    def all_of(self, keys: Ints) -> tuple[Ints, Ints]:
        """For each of their numbers, which of the keys it is of, and the number."""
        which, position = ragged_indices(self.sizes[keys])
        return which, self._values[self._starts[keys[which]] + position]

    def drawn(self, keys: Ints, bits: Bits, *, most: int) -> tuple[Ints, Ints]:
        """The same, of up to `most` for each key, which its `bits` choose."""
        which, position = ragged_indices(np.minimum(self.sizes[keys], most))
        chosen = permute(position, self.sizes[keys[which]], bits[which])
        return which, self._values[self._starts[keys[which]] + chosen]


@dataclass(frozen=True)
class Members(Selection):
    """The texts of some examples. Each has its example's epoch, position and index."""

    text: Ints
    example_number: Ints
    place: Ints
    text_id: Ints
    related_ids: Ints
    batch: int

    def __getitem__(self, which: Ints) -> "Members":
        arrays: dict[str, Any] = {
            name: x[which] for name, x in vars(self).items() if isinstance(x, np.ndarray)
        }
        return replace(self, **arrays)

    def bits(self, purpose: str) -> Bits:
        return hashed(super().bits(purpose), self.place)


class Lists(Examples):
    """An example's list has its `fixed` texts, and then some that are drawn from its pool of negatives.

    `pools` says which pool each example has. Its label, if any, goes to all its texts in place of theirs.
    `related` has, for a text that comes first in a list, all those that are known to belong with it.
    """

    def __init__(
        self,
        texts: Sequences,
        *,
        fixed: Groups,
        negatives: Groups,
        pools: Ints,
        most_negatives: int,
        labels: np.ndarray | None = None,
        related: Groups | None = None,
    ) -> None:
        self.texts = texts
        self.capacity = _with_more_slots(texts.capacity)
        self.most_parts = int(
            (fixed.sizes + np.minimum(negatives.sizes[pools], most_negatives)).max(initial=1)
        )
        self._fixed = fixed
        self._negatives = negatives
        self._pools = pools
        self._most_negatives = most_negatives
        self._labels = labels
        self._related = related
        self._most_related = int(related.sizes.max(initial=1)) if related else 1

    def __len__(self) -> int:
        return len(self._pools)

    def parts(self, selection: Selection, *, batch: int) -> Members:
        fixed = self._fixed.all_of(selection.index)
        pools = self._pools[selection.index]
        drawn = self._negatives.drawn(pools, selection.bits("negatives"), most=self._most_negatives)
        example, text = np.concatenate([fixed, drawn], axis=1)
        in_order = np.argsort(example, kind="stable")
        example, text = example[in_order], text[in_order]
        _, place = ragged_indices(np.bincount(example))
        distinct, text_id = np.unique(text, return_inverse=True)
        related_ids = np.zeros((len(text), min(self._most_related, batch * self.most_parts)), np.int64)
        if self._related:
            first = np.flatnonzero(place == 0)
            which, related = self._related.all_of(text[first])
            is_in_step = np.isin(related, distinct)
            owner, column = ragged_indices(np.bincount(which[is_in_step]))
            related_ids[first[owner], column] = np.searchsorted(distinct, related[is_in_step]) + 1
        return Members(
            **vars(selection[example]),
            text=text,
            example_number=example,
            place=place,
            text_id=text_id + 1,
            related_ids=related_ids,
            batch=batch,
        )

    def sizes(self, selection: Selection) -> Ints:
        assert isinstance(selection, Members)
        return self.texts.sizes(
            Selection(selection.order, selection.epoch, selection.position, selection.text)
        )

    def collate(self, selection: Selection, packing: Packing, rows: int) -> ListBatch:
        assert isinstance(selection, Members)
        batch = self.texts.collate_some(selection.text, selection, packing, rows, self.capacity)
        slots = packing.slots(1, (rows, self.capacity[1]), np.arange(len(selection)), 0)
        if self._labels is not None:
            batch = replace(batch, labels=slots.fill(self._labels[selection.index].astype(np.float32)))
        return ListBatch(
            **vars(batch),
            example_numbers=slots.fill(selection.example_number),
            places=slots.fill(selection.place),
            text_ids=slots.fill(selection.text_id),
            related_ids=slots.fill(selection.related_ids),
            lists_shape=(selection.batch, self.most_parts),
        )

    def with_best_capacity(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        count = batch * (1 + min(512, len(self)) // batch)
        steps = np.split(np.arange(count), count // batch)
        selection = order.take(0, count)
        sample = [self.sizes(self.parts(selection[step], batch=batch)) for step in steps]
        best = copy.copy(self)
        best.capacity = self.texts.best_capacity(sample, shards=shards, embed=embed, adjust=_with_more_slots)
        return best


def _with_more_slots(capacity: Ints) -> Ints:
    width, slots, texts = capacity
    return np.array([width, max(slots, width // _SHORT_TEXT), texts])
