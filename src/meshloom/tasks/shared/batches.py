"""The batch that most tasks use: packed tokens, and labels at some of them."""

import operator
from typing import Any

import jax
import numpy as np

from meshloom.data.batches import Examples, map_arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Selection
from meshloom.data.packing import Packing, one_per_row, ragged_indices
from meshloom.nn.inputs import Rows, Tokens
from meshloom.nn.module import module
from meshloom.training.evaluation import Outputs


@module
class Batch:
    tokens: Tokens
    indices: Rows | None
    """The tokens of each row at which the model's output is read. None stands for all of them."""
    labels: Rows
    """One for each of those."""
    mask: Rows
    """Whether a label is real."""
    label_numbers: Rows | None = None
    """Each label's number in the whole dataset, by which an evaluation puts its outputs in order."""

    def outputs(self, values: jax.Array) -> Outputs:
        """For an evaluation, given one for each label."""
        assert self.label_numbers is not None
        return Outputs(values, self.label_numbers, self.mask)

    def token_ids(self) -> list[int]:
        """Of a single row."""
        return self.tokens.ids[self.tokens.mask].tolist()

    def labels_by_index(self) -> dict[int, Any]:
        """Of a single row."""
        indices = np.arange(len(self.labels)) if self.indices is None else self.indices
        return dict(zip(indices[self.mask].tolist(), self.labels[self.mask].tolist(), strict=True))


def pack_tokens(
    ids: np.ndarray,
    lengths: Ints,
    selection: Selection,
    packing: Packing,
    *,
    shape: tuple[int, int],
    type_ids: np.ndarray | None = None,
    kind: int = 0,
) -> Tokens:
    """From the examples' tokens end to end. `kind` says which of a row's capacities they take."""
    example, position = ragged_indices(lengths)
    slots = packing.slots(kind, shape, example, position)
    number_in_row = packing.offsets[:, -1]  # The last of an example's sizes is always 1.
    return Tokens(
        ids=slots.fill(ids.astype(np.int32)),
        segment_ids=slots.fill(number_in_row[example] + 1),
        positions=slots.fill(position),
        type_ids=None if type_ids is None else slots.fill(type_ids.astype(np.int32)),
        example_bits=slots.fill(selection.bits("dropout").astype(np.uint32)[example]),
        max_segments=packing.max_per_row,
    )


def blank_tokens(length: int, *, with_types: bool = False) -> Tokens:
    zeros = np.zeros(length, np.int32)
    return Tokens(zeros, zeros, zeros, zeros if with_types else None, zeros.astype(np.uint32), max_segments=1)


def blank_row(length: int, *, labels: int) -> Batch:
    zeros = np.zeros(labels, np.int32)
    return Batch(blank_tokens(length, with_types=True), zeros, zeros, zeros.astype(bool), zeros)


def only_row(examples: Examples, number: int) -> Any:
    """A row of a batch that holds only this example, or its first part."""
    return rows_of(examples, number)[0]


def rows_of(examples: Examples, number: int) -> list[Any]:
    """A row for each part of an example."""
    selection = examples.parts(Order(len(examples), seed=0).unshuffled(np.array([number])), batch=1)
    batch = examples.collate(selection, one_per_row(examples.sizes(selection)), len(selection))
    return [map_arrays(operator.itemgetter(row), batch) for row in range(len(selection))]
