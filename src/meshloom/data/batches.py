"""A batch as a pure function of the step: which examples, in which rows, and on which shard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Picks
from meshloom.data.packing import COMPILE_COST, Packing, Shape, choose_shapes, fit_shape, one_per_row, pack
from meshloom.data.steps import ByExamples, Steps

Arrays = dict[str, NDArray[np.generic]]


class Examples(Protocol):
    """What a task knows about its data."""

    @property
    def room(self) -> Ints:
        """How much a row holds, of tokens first and then of whatever else the task counts."""

    def __len__(self) -> int: ...

    def sizes(self, picks: Picks) -> Ints:
        """What these examples take of that room. This reads an index, and not the examples."""

    def lay_out(self, picks: Picks, packing: Packing, rows: int) -> Arrays:
        """Read the examples into `rows` rows. A row of zeros is empty, and weighs nothing."""


@dataclass(frozen=True)
class Microbatches:
    """Arrays that start with [passes, rows], to which rows of zeros may be added."""

    arrays: Arrays


class Batches:
    """The batches of a run: `total` examples in a seeded order, `size` to a step.

    `order` and `steps` replace the usual ones.

    Rows are dealt in turn to `shards` shards, and only those of the shards in `own` are read.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        size: int,
        total: int,
        seed: int,
        order: Order | None = None,
        steps: Steps | None = None,
        packed: bool = True,
        passes: int = 1,
        shards: int = 1,
        own: Sequence[int] | None = None,
        compile_cost: float = COMPILE_COST,
    ) -> None:
        self.examples = examples
        self.size = size
        self.packed = packed
        self.shards = shards
        self.own = np.arange(shards) if own is None else np.asarray(own)
        self.order = order or Order(len(examples), seed)
        self.steps = steps or ByExamples(size, total)
        sample = range(min(len(self), int(np.clip(2**17 // size, 16, 256))))
        rows = [self.plan(step)[1].rows for step in sample]
        self.shapes = choose_shapes(
            rows,
            batch=size if steps is None else 2 * size,
            shards=shards,
            passes=passes,
            steps=len(self),
            compile_cost=compile_cost,
        )

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, step: int) -> Microbatches:
        """The batch of a step, counted from 0."""
        if not 0 <= step < len(self):
            raise IndexError(f"step {step} is not among the {len(self)} steps of these batches")
        picks, packing = self.plan(step)
        shape = fit_shape(packing.rows, self.shapes, shards=self.shards)
        depth, shard = np.divmod(packing.row, self.shards)
        mine = np.flatnonzero(np.isin(shard, self.own))
        in_pass, pass_ = np.divmod(depth[mine], shape.passes)
        row = (pass_ * len(self.own) + np.searchsorted(self.own, shard[mine])) * shape.rows + in_pass
        return self._lay_out(picks[mine], replace(packing, row=row, offsets=packing.offsets[mine]), shape)

    def plan(self, step: int) -> tuple[Picks, Packing]:
        """Every process works out the same plan, from the index of lengths alone."""
        picks = self.order.take(*self.steps.span(step))
        sizes = self.examples.sizes(picks)
        return picks, pack(sizes, self.examples.room) if self.packed else one_per_row(sizes)

    def empty(self, shape: Shape) -> Microbatches:
        """A batch with no examples, to compile for."""
        picks = self.order.take(0, 0)
        return self._lay_out(picks, one_per_row(self.examples.sizes(picks)), shape)

    def _lay_out(self, picks: Picks, packing: Packing, shape: Shape) -> Microbatches:
        arrays = self.examples.lay_out(picks, packing, rows=shape.passes * len(self.own) * shape.rows)
        return Microbatches({name: x.reshape(shape.passes, -1, *x.shape[1:]) for name, x in arrays.items()})
