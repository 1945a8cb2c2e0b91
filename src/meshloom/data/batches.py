"""A batch as a pure function of the step: which examples, in which rows, and on which shard."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom.data.hashing import Ints
from meshloom.data.order import Order, Selection
from meshloom.data.packing import Packing, one_per_row, pack
from meshloom.data.shapes import ALIGNMENT, COMPILE_COST, BatchShape, Need, choose_shapes, fit_shape

_LOOKAHEAD = 1 << 14
# A process reads ahead by this many of its tokens, which even at a page for each 1,024 leaves room in the
# cache of pages, but by no more than these steps.
READ_AHEAD_TOKENS = 1 << 23
READ_AHEAD_STEPS = 64


class Examples(ABC):
    """A task's tokenised examples."""

    capacity: Ints
    """How much a row holds: of tokens first, and then of whatever else the task counts."""
    sequences: int = 1
    """How many of those count tokens: one, or a source's and a target's."""
    is_remote: bool = False
    """Whether they are on an object store, and so worth reading ahead."""
    most_parts: int = 1
    """That an example has."""

    @abstractmethod
    def __len__(self) -> int: ...

    def parts(self, selection: Selection, *, batch: int) -> Selection:
        """What is packed of a step of up to `batch` examples: those, or the several texts of each.

        `sizes` and `collate` are given these.
        """
        return selection

    @abstractmethod
    def sizes(self, selection: Selection) -> Ints:
        """What these examples take of that capacity. This reads an index, and not the examples."""

    @abstractmethod
    def collate(self, selection: Selection, packing: Packing, rows: int) -> Any:
        """Read the examples into a batch: a dataclass of arrays of `rows` rows. A row of zeros is empty."""

    def read_ahead(self, selection: Selection) -> None:  # noqa: B027
        """Start to fetch what `collate` will read of these examples, without waiting for it."""

    def with_best_capacity(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        """With the width of row that makes a step cheapest, if there is a choice."""
        return self

    def with_round_capacity(self) -> Self:
        """With one of a few capacities, which other data of the same kind is likely to have too."""
        return self


@dataclass(frozen=True)
class Microbatches:
    """A batch whose arrays start with [microbatches, rows], to which rows of zeros may be added."""

    arrays: Any
    max_fills: tuple[float, ...] = ()
    """For each of its sequences, the most of any shard's positions that is real, if that is worth knowing."""


def map_arrays(function: Callable[[np.ndarray], np.ndarray], batch: Any) -> Any:
    """`jax.tree.map` for a batch, as this package does without JAX."""
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{name: map_arrays(function, part) for name, part in vars(batch).items()})
    return function(batch) if hasattr(batch, "shape") else batch


@dataclass(frozen=True)
class StepsByExamples:
    """Each step takes `size` examples, until there have been `total`."""

    size: int
    total: int

    def __len__(self) -> int:
        return -(-self.total // self.size)

    def span(self, step: int) -> tuple[int, int]:
        """Where in the order of examples a step starts and stops."""
        return step * self.size, min((step + 1) * self.size, self.total)

    def lasting(self, steps: int) -> "StepsByExamples":
        return replace(self, total=steps * self.size)


class StepsByTokens:
    """A step takes the next examples for as long as their tokens fit, and always at least one.

    `lengths(start, stop)` reads the index. The run ends after `steps` steps, or else after `total` examples.
    """

    def __init__(
        self, tokens: int, lengths: Callable[[int, int], Ints], *, steps: int | None, total: int | None
    ) -> None:
        self._tokens = tokens
        self._lengths = lengths
        self._total = total
        self._starts = [0]
        while steps is None and self._starts[-1] != total:
            self._extend()
        self._steps = steps or len(self._starts) - 1
        first = min(self._steps, 16)
        self.size = max(round(self.span(first - 1)[1] / first), 1)
        """The approximate number of examples in a step."""

    def __len__(self) -> int:
        return self._steps

    def span(self, step: int) -> tuple[int, int]:
        while len(self._starts) < step + 2:
            self._extend()
        return self._starts[step], self._starts[step + 1]

    def lasting(self, steps: int) -> "StepsByTokens":
        return StepsByTokens(self._tokens, self._lengths, steps=steps, total=None)

    def _extend(self) -> None:
        start = self._starts[-1]
        stop = start + self._tokens + _LOOKAHEAD  # No example is empty, so these hold more than a step.
        stop = min(stop, self._total or stop)
        cumulative = np.concatenate([[0], self._lengths(start, stop).cumsum()])
        done = 0
        while done < stop - start:
            last_fit = int(np.searchsorted(cumulative, cumulative[done] + self._tokens, side="right")) - 1
            done = max(last_fit, done + 1)
            if start + done < stop or stop == self._total:  # Otherwise the next example might fit too.
                self._starts.append(start + done)


Steps = StepsByExamples | StepsByTokens


def most_examples(steps: Steps) -> int:
    """That a step is expected to have."""
    return steps.size if isinstance(steps, StepsByExamples) else 2 * steps.size


class _Plan(NamedTuple):
    selection: Selection
    sizes: Ints
    packing: Packing


class Batches:
    """The batches of a run or an evaluation.

    The mesh's `data`, `fsdp` and `expert` split each into `shards`, and a process reads its `local_shards`.
    With `bounded`, no row holds many more examples than the mean, and each batch states that bound.
    """

    row_widths: tuple[int, ...] = ()
    """If set, the step cuts each microbatch to the narrowest of these that holds it."""

    def __init__(
        self,
        examples: Examples,
        order: Order,
        steps: Steps,
        *,
        packed: bool = True,
        microbatches: int = 1,
        shards: int = 1,
        local_shards: Sequence[int] | None = None,
        compile_cost: float = COMPILE_COST,
        unpadding_cost: float = math.inf,
        bounded: bool = False,
        multiple: int = ALIGNMENT,
    ) -> None:
        self.examples = examples
        self.order = order
        self.steps = steps
        self._packed = packed
        self._microbatches = microbatches
        self._shards = shards
        self._local_shards = np.arange(shards) if local_shards is None else np.asarray(local_shards)
        sampled_steps = min(len(self), int(np.clip(2**17 // steps.size, 16, 256)))
        self._max_per_row: int | None = None
        sample = self._sizes_of_first(sampled_steps)
        tokens = sample[0][:, : examples.sequences].sum() * len(self._local_shards) / shards
        self._steps_ahead = min(math.ceil(READ_AHEAD_TOKENS / max(tokens, 1)), READ_AHEAD_STEPS)
        self._ahead: dict[int, _Plan] = {}
        if bounded:
            self._max_per_row = _bound([self._pack(sizes) for sizes in sample[:16]])
        self.shapes = choose_shapes(
            [self._need(sizes, self._pack(sizes)) for sizes in sample],
            widths=self._widths,
            batch=examples.most_parts * most_examples(steps),
            shards=shards,
            microbatches=microbatches,
            steps=len(self),
            compile_cost=compile_cost,
            unpadding_cost=unpadding_cost,
            multiple=multiple,
        )

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, step: int) -> Microbatches:
        """The batch of a step, counted from 0."""
        selection, sizes, packing = self._plan_for_reading(step)
        shape = fit_shape(self._need(sizes, packing), self.shapes, widths=self._widths, shards=self._shards)
        return self._dealt(selection, packing, shape, shards=self._shards, local_shards=self._local_shards)

    def plan(self, step: int) -> tuple[Selection, Packing]:
        """Every process works out the same plan, from the index of lengths alone."""
        selection, _, packing = self._plan(step)
        return selection, packing

    def blanks(self) -> list[Microbatches]:
        """A batch of each shape, the largest last, with no examples: to compile for."""
        return [self._blank(shape, shards=len(self._local_shards)) for shape in self.shapes]

    def _blank(self, shape: BatchShape, *, shards: int) -> Microbatches:
        nothing = self._parts(self.order.take(0, 0))
        return self._collate(nothing, one_per_row(self.examples.sizes(nothing)), shape, shards=shards)

    def _plan_for_reading(self, step: int) -> _Plan:
        if not 0 <= step < len(self):
            raise IndexError(f"step {step} is not among the {len(self)} steps of these batches")
        return self._read_ahead(step) if self.examples.is_remote else self._plan(step)

    def _plan(self, step: int) -> _Plan:
        selection = self._parts(self.order.take(*self.steps.span(step)))
        sizes = self.examples.sizes(selection)
        return _Plan(selection, sizes, self._pack(sizes))

    def _read_ahead(self, step: int) -> _Plan:
        """Ask for this process's examples of this step and the next few, in order. Gives this step's plan."""
        wanted = range(step, min(step + self._steps_ahead, len(self)))
        ahead = {each: plan for each, plan in self._ahead.items() if each in wanted}
        for each in wanted:
            if each not in ahead:
                ahead[each] = plan = self._plan(each)
                is_local = np.isin(plan.packing.row % self._shards, self._local_shards)
                self.examples.read_ahead(plan.selection[np.flatnonzero(is_local)])
        self._ahead = ahead
        return ahead[step]

    def _dealt(
        self, selection: Selection, packing: Packing, shape: BatchShape, *, shards: int, local_shards: Ints
    ) -> Microbatches:
        """Rows are dealt in turn to the shards, and each shard's in turn to the microbatches."""
        row_in_shard, shard = np.divmod(packing.row, shards)
        local = np.flatnonzero(np.isin(shard, local_shards))
        row_in_microbatch, microbatch = np.divmod(row_in_shard[local], shape.microbatches)
        # This process's arrays are then laid out as [microbatches, its shards, rows].
        local_shard = np.searchsorted(local_shards, shard[local])
        row = (microbatch * len(local_shards) + local_shard) * shape.rows + row_in_microbatch
        in_process = Packing(row, packing.offsets[local])
        return self._collate(selection[local], in_process, shape, shards=len(local_shards))

    def _collate(
        self, selection: Selection, packing: Packing, shape: BatchShape, *, shards: int
    ) -> Microbatches:
        rows = shape.microbatches * shards * shape.rows
        batch = self.examples.collate(selection, replace(packing, max_per_row=self._max_per_row), rows)
        arrays = map_arrays(lambda x: x.reshape(shape.microbatches, -1, *x.shape[1:]), batch)
        fills = (
            tokens / (shape.rows * width) for tokens, width in zip(shape.tokens, self._widths, strict=False)
        )
        return Microbatches(arrays, tuple(min(float(fill), 1.0) for fill in fills))

    def _sizes_of_first(self, steps: int) -> list[Ints]:
        """Of each step's examples. The order is far quicker to take all at once."""
        *stops, last = (self.steps.span(step)[1] for step in range(steps))
        selection = self.order.take(0, last)
        if self.examples.most_parts == 1:
            return np.split(self.examples.sizes(self._parts(selection)), stops)
        return [
            self.examples.sizes(self._parts(selection[each])) for each in np.split(np.arange(last), stops)
        ]

    def _parts(self, selection: Selection) -> Selection:
        return self.examples.parts(selection, batch=self.steps.size)

    def _pack(self, sizes: Ints) -> Packing:
        capacity = self.examples.capacity
        if self._max_per_row:
            capacity = np.append(capacity[:-1], self._max_per_row)
        return pack(sizes, capacity) if self._packed else one_per_row(sizes)

    def _need(self, sizes: Ints, packing: Packing) -> Need:
        lengths = sizes[:, : self.examples.sequences]
        part = packing.row % (self._shards * self._microbatches)  # As the rows are dealt.
        return Need(packing.rows, tuple(int(np.bincount(part, each).max()) for each in lengths.T))

    @property
    def _widths(self) -> Ints:
        return self.examples.capacity[: self.examples.sequences]


def _bound(sample: Sequence[Packing]) -> int:
    """Packing puts the shortest examples together, and a few such rows should not size a kernel's arrays."""
    per_row = np.concatenate([np.bincount(packing.row) for packing in sample])
    return int(min(per_row.max(), np.ceil(2 * per_row.mean())))
