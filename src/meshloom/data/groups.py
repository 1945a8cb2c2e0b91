"""The steps of an exact run, each cut into groups of rows. No count of replicas changes a group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from meshloom.data.batches import Batches, Examples, Microbatches, Steps, most_examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Order
from meshloom.data.packing import Packing
from meshloom.data.shapes import BatchShape, Need, choose_shapes

NOMINAL_STEPS = 4096
"""Shapes suit a run of this length. Its real length may change as it resumes, and they must not."""
_SAMPLED_STEPS = 64


@dataclass(frozen=True)
class Grouped:
    count: int
    read: Callable[[int], Microbatches]
    """A group by its number, as one microbatch. A process reads only those that it computes."""


class Groups(Batches):
    """A step's rows are dealt in turn to `count` groups, of which this process expects to read `local`.

    A replica with an `expert` axis splits a group into `shards`, of which this process has `local_shards`.
    """

    def __init__(
        self,
        examples: Examples,
        order: Order,
        steps: Steps,
        *,
        count: int,
        local: Sequence[int],
        shards: int,
        local_shards: Sequence[int],
        packed: bool,
        compile_cost: float,
        unpadding_cost: float,
        bounded: bool,
    ) -> None:
        nominal = steps.lasting(NOMINAL_STEPS)
        super().__init__(
            examples, order, nominal, packed=packed, shards=count, local_shards=local, bounded=bounded
        )
        self._group_shards = shards
        self._local_group_shards = np.asarray(local_shards)
        sample = self._sizes_of_first(_SAMPLED_STEPS)
        self.shapes = choose_shapes(
            [need for sizes in sample for need in self._needs(sizes, self._pack(sizes))],
            widths=self._widths,
            batch=-(-examples.most_parts * most_examples(nominal) // count),
            shards=shards,
            microbatches=1,
            steps=NOMINAL_STEPS * count,
            compile_cost=compile_cost * count,
            unpadding_cost=unpadding_cost,
        )
        self.steps = steps

    def __getitem__(self, step: int) -> Grouped:  # type: ignore[override]
        selection, sizes, packing = self._plan_for_reading(step)
        needs = self._needs(sizes, packing)
        row, group = np.divmod(packing.row, self._shards)

        def read(number: int) -> Microbatches:
            members = np.flatnonzero(group == number)
            in_group = Packing(row[members], packing.offsets[members])
            shape = self._shape_for(needs[number])
            return self._dealt(
                selection[members],
                in_group,
                shape,
                shards=self._group_shards,
                local_shards=self._local_group_shards,
            )

        return Grouped(len(needs), read)

    def blanks(self) -> list[Grouped]:  # type: ignore[override]
        def of_shape(shape: BatchShape) -> Grouped:
            return Grouped(self._shards, lambda _: self._blank(shape, shards=len(self._local_group_shards)))

        return list(map(of_shape, self.shapes))

    def _needs(self, sizes: Ints, packing: Packing) -> list[Need]:
        """Of each group that gets a row."""
        rows = np.bincount(np.arange(packing.rows) % self._shards)
        row, group = np.divmod(packing.row, self._shards)
        by_shard = np.zeros((len(rows), self._group_shards, self.examples.sequences), np.int64)
        np.add.at(by_shard, (group, row % self._group_shards), sizes[:, : self.examples.sequences])
        tokens = by_shard.max(axis=1)
        return [Need(count, tuple(each)) for count, each in zip(rows.tolist(), tokens.tolist(), strict=True)]

    def _shape_for(self, need: Need) -> BatchShape:
        """A rare group that is too large for them all is compiled for by itself."""
        rows = -(-need.rows // self._group_shards)
        holding = (shape for shape in self.shapes if shape.holds(rows, need.tokens))
        return next(holding, BatchShape(microbatches=1, rows=rows))
