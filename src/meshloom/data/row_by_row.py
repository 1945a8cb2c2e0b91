"""Steps that are taken a row at a time, each row cut to one of a few widths."""

import numpy as np

from meshloom.data.batches import Batches, Examples, Steps, most_examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Order
from meshloom.data.packing import Packing, pack
from meshloom.data.shapes import BatchShape, worth_keeping

ROW_TOKENS = 768
"""Rows are filled up to this. With fewer, reading the weights counts, and with more, attention."""
_MAX_WIDTHS = 4  # For a large model, each takes seconds and 250 MB to compile.
_ALIGNMENT = 16


class RowByRow(Batches):
    """For one device. Each row is a microbatch, and those that a step does not need are empty."""

    def __init__(self, examples: Examples, order: Order, steps: Steps, *, compile_cost: float) -> None:
        super().__init__(examples, order, steps)
        most_rows = examples.most_parts * most_examples(steps)
        self.shapes = (BatchShape(microbatches=most_rows, rows=1),)
        sample = self._sizes_of_first(min(len(self), max(2048 // steps.size, 1)))
        lengths = np.concatenate([np.bincount(self._pack(sizes).row, sizes[:, 0]) for sizes in sample])
        # The cost of a width is in steps over the whole run, and here in tokens of the sample.
        cost = compile_cost * lengths.sum() / len(self)
        self.row_widths = choose_widths(lengths, widest=int(examples.capacity[0]), cost=cost)

    def _pack(self, sizes: Ints) -> Packing:
        """A longer example has a row to itself."""
        tokens, *others = self.examples.capacity
        return pack(sizes, np.array([min(tokens, ROW_TOKENS), *others]))


def choose_widths(lengths: np.ndarray, *, widest: int, cost: float) -> tuple[int, ...]:
    """The few that leave the least padding in rows of these lengths. Each must save its `cost` in tokens."""

    def total_cost(widths: set[int]) -> float:
        ordered = np.array(sorted({*widths, widest}))
        return ordered[np.searchsorted(ordered, lengths)].sum() + len(widths) * cost

    aligned = {int(length + -length % _ALIGNMENT) for length in lengths}
    candidates = {width for width in aligned if width < widest}
    return (*sorted(worth_keeping(candidates, cost=total_cost, fewer_than=_MAX_WIDTHS)), widest)
