"""The part of some data that a job uses, and its batches."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from meshloom.data.batches import Batches
from meshloom.data.order import Order
from meshloom.data.packing import COMPILE_COST
from meshloom.data.tables import Table
from meshloom.errors import require
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.runs.config import RunConfig
from meshloom.tasks.sequences import Sequences
from meshloom.tasks.task import Dataset, Raw, Task

log = logging.getLogger(__name__)

_CPU_COMPILE = 1.5e12  # Compiling a step takes a CPU about as long as this much arithmetic.
EVAL_SEED = 0  # Not the run's seed, so that the scores of different runs compare.


@dataclass(frozen=True, eq=False)
class Portion:
    dataset: Dataset
    first: int
    """Only this many of the examples are in use."""
    sampled: int
    """And an evaluation takes this many of those."""

    @classmethod
    def of(
        cls,
        task: Task[Any],
        raw: Raw,
        *,
        use: str,
        first: int | None = None,
        sample: int | None = None,
        labelled: bool = True,
    ) -> Self:
        """A table is cut by its records, before those become windows, so that none is left half scored."""
        if isinstance(raw, Table):
            count = _first(len(raw.rows), first)
            some = (
                Order(count, EVAL_SEED).take(0, min(sample, count)).index.tolist() if sample else range(count)
            )
            raw, first, sample = raw.only(sorted(some)), None, None
        dataset = task.dataset(raw, labelled=labelled)
        notes = "".join(f"; {count:,} {note}" for note, count in dataset.notes.items() if count)
        require(
            len(dataset.examples),
            f"{use}: the data gives {dataset.summary}{notes}. Check it with `meshloom data preview`.",
        )
        log.info("%s on %s%s.", use, dataset.summary, notes)
        count = _first(len(dataset.examples), first)
        return cls(dataset, count, min(sample or count, count))

    def batches(self, config: RunConfig, layout: Layout, *, size: int, total: int, seed: int) -> Batches:
        examples, execution = self.dataset.examples, config.execution
        passes = min(execution.microbatches, size)
        if isinstance(examples, Sequences) and execution.packing:
            shards = passes * layout.batch_shards
            examples = examples.fitted(batch=min(size, total), shards=shards, embed=config.model.embed)
        length = examples.sizes(np.arange(min(self.first, 1024)))[:, 0].mean()
        step_flops = 3 * size * length * config.model.flops_per_token(length=length)
        return Batches(
            examples,
            size=size,
            total=total,
            seed=seed,
            first=self.first,
            packed=execution.packing,
            passes=passes,
            shards=layout.batch_shards,
            own=layout.own_shards,
            compile_cost=COMPILE_COST if on_accelerator() else min(_CPU_COMPILE / step_flops, COMPILE_COST),
        )


def _first(count: int, limit: int | None) -> int:
    if limit is None or limit >= count:
        return count
    log.warning(
        "ONLY THE FIRST %s OF %s EXAMPLES ARE USED, as data.max_examples is set.", f"{limit:,}", f"{count:,}"
    )
    return limit
