"""A split: the data to train on, or a held-out dataset, tokenised and ready to be cut into batches."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from meshloom.data.batches import Batches, Steps, StepsByExamples, StepsByTokens
from meshloom.data.order import MixedOrder, Order
from meshloom.data.shapes import ALIGNMENT, COMPILE_COST
from meshloom.errors import require
from meshloom.jobs.setup import Setup
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.local import local_shards
from meshloom.mesh.placement import has_pipeline
from meshloom.mesh.tuning import tuning
from meshloom.nn.attention.kernels import KERNELS
from meshloom.readers.tables import Table
from meshloom.tasks.task import Dataset, Mode, Records

log = logging.getLogger(__name__)

EVAL_SEED = 0  # Not the run's seed, so that the scores of different runs compare.
_CPU_COMPILE = 1.5e12  # Compiling a step takes a CPU about as long as this much arithmetic.
_LAYERS_PER_COMPILE = 6  # Unrolled, so many take as long as a scan.
_ROUND_TOKENS = 256
_DOING = {"train": "Training", "eval": "Evaluating", "predict": "Predicting"}


@dataclass(frozen=True, eq=False)
class Split:
    dataset: Dataset
    size: int
    """Only this many of the examples are in use."""
    sampled: int
    """And an evaluation takes this many of those."""

    def order(self, seed: int) -> Order:
        mixture = self.dataset.mixture
        return MixedOrder(self.size, seed, mixture) if mixture else Order(self.size, seed)

    @property
    def mean_lengths(self) -> np.ndarray:
        """Of the first examples: one, or a source's and a target's."""
        examples = self.dataset.examples
        first_examples = self.order(0).unshuffled(np.arange(min(self.size, 1024)))
        return examples.sizes(first_examples)[:, : examples.sequences].mean(axis=0)

    def steps_by_tokens(
        self, tokens: int, *, seed: int, steps: int | None, total: int | None
    ) -> StepsByTokens:
        examples = self.dataset.examples
        order = self.order(seed)

        def lengths(start: int, stop: int) -> np.ndarray:
            return examples.sizes(order.take(start, stop))[:, : examples.sequences].sum(axis=1)

        longest = lengths(0, min(self.size, 1 << 20)).max()
        require(
            longest <= tokens,
            f"--batch-tokens is {tokens:,}, but an example has {longest:,} tokens. Raise it.",
        )
        return StepsByTokens(tokens, lengths, steps=steps, total=total)

    def batches(self, setup: Setup, steps: Steps, *, seed: int, round_shapes: bool = False) -> Batches:
        """With `round_shapes`, other data of this kind will mostly find its programs compiled."""
        model = setup.config.model
        execution = setup.config.execution
        layout = setup.ctx.layout
        examples = self.dataset.examples
        microbatches = min(execution.microbatches, steps.size)
        if round_shapes:
            examples = examples.with_round_capacity()
        elif execution.packing:
            batch = min(steps.size, steps.total) if isinstance(steps, StepsByExamples) else steps.size
            shards = microbatches * layout.batch_shards
            examples = examples.with_best_capacity(
                self.order(0), batch=batch, shards=shards, embed=model.embed
            )
        length = self.mean_lengths[0]
        step_flops = 3 * steps.size * length * model.flops_per_token(length=length)
        # These cut a batch up further, or join steps, after its tokens were counted.
        needs_rows = has_pipeline(layout) or layout.ways("seq") > 1 or execution.steps_per_dispatch > 1
        kernel = setup.ctx.kernel
        compile_flops = _CPU_COMPILE * (max(model.layers / _LAYERS_PER_COMPILE, 1) if setup.ctx.unroll else 1)
        return Batches(
            examples,
            self.order(seed),
            steps,
            packed=execution.packing,
            microbatches=microbatches,
            shards=layout.batch_shards,
            local_shards=local_shards(layout),
            compile_cost=COMPILE_COST if on_accelerator() else min(compile_flops / step_flops, COMPILE_COST),
            unpadding_cost=math.inf if needs_rows or not execution.packing else tuning(layout).unpadding_cost,
            bounded=kernel is not None and KERNELS[kernel].counts_segments,
            multiple=_ROUND_TOKENS if round_shapes else ALIGNMENT,
        )


def make_split(
    setup: Setup,
    records: Records,
    mode: Mode,
    *,
    name: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
) -> Split:
    """Of the first `limit` examples, an evaluation takes a random `sample`.

    A table is cut by its records, before those become windows, so that none is left half scored.
    """
    if isinstance(records, Table):
        records = _cut(records, limit, sample)
        limit = None
        sample = None
    elif isinstance(records, Mapping):
        records = {key: _cut(x, limit, sample) if isinstance(x, Table) else x for key, x in records.items()}
    dataset = setup.features.dataset(records, setup.tokenizer, mode)
    doing = f"{_DOING[mode]} ({name})" if name else _DOING[mode]
    notes = "".join(f"; {count:,} {note}" for note, count in dataset.notes.items() if count)
    require(
        len(dataset.examples) or (dataset.prompts and mode == "predict"),
        f"{doing}: the data gives {dataset.summary}{notes}. Check it with `meshloom data preview`.",
    )
    log.info("%s on %s%s.", doing, dataset.summary, notes)
    setup.tokenizer.control_count.report()
    size = _limited(len(dataset.examples), sum(source.size for source in dataset.mixture) or limit)
    return Split(dataset, size, min(sample or size, size))


def _cut(table: Table, limit: int | None, sample: int | None) -> Table:
    count = _limited(len(table.rows), limit)
    if not sample:
        return table.only(range(count))
    return table.only(sorted(Order(count, EVAL_SEED).take(0, min(sample, count)).index.tolist()))


def _limited(count: int, limit: int | None) -> int:
    if limit is None or limit >= count:
        return count
    log.warning(
        "ONLY THE FIRST %s OF %s EXAMPLES ARE USED, as data.max_examples is set.", f"{limit:,}", f"{count:,}"
    )
    return limit
