"""The part of some data that a job uses, and its batches."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Batches
from meshloom.data.order import MixedOrder, Order
from meshloom.data.packing import COMPILE_COST
from meshloom.data.steps import ByTokens
from meshloom.errors import require
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_shards
from meshloom.readers.tables import Table
from meshloom.tasks.seq2seq.rows import PairRows
from meshloom.tasks.sequences import Sequences
from meshloom.tasks.task import Dataset, Raw, Task

log = logging.getLogger(__name__)

_CPU_COMPILE = 1.5e12  # Compiling a step takes a CPU about as long as this much arithmetic.
EVAL_SEED = 0  # Not the run's seed, so that the scores of different runs compare.


@dataclass(frozen=True, eq=False)
class Split:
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
            raw = _cut(raw, first, sample)
            first = None
            sample = None
        elif isinstance(raw, Mapping):
            raw = {name: _cut(x, first, sample) if isinstance(x, Table) else x for name, x in raw.items()}
        dataset = task.dataset(raw, labelled=labelled)
        notes = "".join(f"; {count:,} {note}" for note, count in dataset.notes.items() if count)
        require(
            len(dataset.examples) or (dataset.prompts and not labelled),
            f"{use}: the data gives {dataset.summary}{notes}. Check it with `meshloom data preview`.",
        )
        log.info("%s on %s%s.", use, dataset.summary, notes)
        count = _first(len(dataset.examples), sum(share.size for share in dataset.shares) or first)
        return cls(dataset, count, min(sample or count, count))

    def order(self, seed: int) -> Order:
        shares = self.dataset.shares
        return MixedOrder(self.first, seed, shares) if shares else Order(self.first, seed)

    def by_tokens(
        self, tokens: int, *, sides: int, seed: int, steps: int | None, total: int | None
    ) -> ByTokens:
        examples = self.dataset.examples
        order = self.order(seed)

        def lengths(start: int, stop: int) -> np.ndarray:
            return examples.sizes(order.take(start, stop))[:, :sides].sum(axis=1)

        longest = lengths(0, min(self.first, 1 << 20)).max()
        require(
            longest <= tokens,
            f"--batch-tokens is {tokens:,}, but an example has {longest:,} tokens. Raise it.",
        )
        return ByTokens(tokens, lengths, steps=steps, total=total)

    def batches(
        self,
        config: RunConfig,
        layout: Layout,
        *,
        size: int,
        total: int,
        seed: int,
        steps: ByTokens | None = None,
    ) -> Batches:
        examples = self.dataset.examples
        execution = config.execution
        passes = min(execution.microbatches, size)
        if isinstance(examples, Sequences | PairRows) and execution.packing:
            shards = passes * layout.batch_shards
            examples = examples.fitted(
                self.order(0), batch=min(size, total), shards=shards, embed=config.model.embed
            )
        length = examples.sizes(self.order(0).unshuffled(np.arange(min(self.first, 1024))))[:, 0].mean()
        step_flops = 3 * size * length * config.model.flops_per_token(length=length)
        return Batches(
            examples,
            size=size,
            total=total,
            seed=seed,
            order=self.order(seed),
            steps=steps,
            packed=execution.packing,
            passes=passes,
            shards=layout.batch_shards,
            own=local_shards(layout),
            compile_cost=COMPILE_COST if on_accelerator() else min(_CPU_COMPILE / step_flops, COMPILE_COST),
        )


def _cut(table: Table, first: int | None, sample: int | None) -> Table:
    count = _first(len(table.rows), first)
    some = Order(count, EVAL_SEED).take(0, min(sample, count)).index.tolist() if sample else range(count)
    return table.only(sorted(some))


def _first(count: int, limit: int | None) -> int:
    if limit is None or limit >= count:
        return count
    log.warning(
        "ONLY THE FIRST %s OF %s EXAMPLES ARE USED, as data.max_examples is set.", f"{limit:,}", f"{count:,}"
    )
    return limit
