"""A split: the data to train on, or a held-out dataset, tokenised and ready to be cut into batches."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Batches, Steps, StepsByExamples, StepsByTokens
from meshloom.data.corpus import Corpus
from meshloom.data.groups import NOMINAL_STEPS, Groups
from meshloom.data.order import MixedOrder, Order
from meshloom.data.row_by_row import ROW_TOKENS, RowByRow
from meshloom.data.shapes import ALIGNMENT, COMPILE_COST
from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.jobs.held_out import split_dataset, split_table, whole_groups
from meshloom.jobs.setup import Setup, goes_row_by_row
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.local import local_shards
from meshloom.mesh.placement import has_pipeline
from meshloom.mesh.tuning import tuning
from meshloom.nn.attention.kernels import KERNELS
from meshloom.notices import held_notices
from meshloom.readers.rows import Row
from meshloom.readers.tables import TableFile
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.shared.unused_columns import name_unused_columns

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
    table: Table | None = None
    """Its records, if they were held out of the training data."""
    source: str = ""
    """A hash of the data that it was held out of."""

    def order(self, seed: int) -> Order:
        mixture = self.dataset.mixture
        return MixedOrder(self.size, seed, mixture) if mixture else Order(self.size, seed)

    @property
    def mean_lengths(self) -> np.ndarray:
        """Of the first examples: one, or a source's and a target's."""
        examples = self.dataset.examples
        first_examples = self.order(0).unshuffled(np.arange(min(self.size, 1024)))
        sizes = examples.sizes(examples.parts(first_examples, batch=len(first_examples)))
        return sizes[:, : examples.sequences].sum(axis=0) / len(first_examples)

    def steps_by_tokens(
        self, tokens: int, *, seed: int, steps: int | None, total: int | None
    ) -> StepsByTokens:
        examples = self.dataset.examples
        order = self.order(seed)
        require(
            examples.most_parts == 1, "This loss takes a fixed number of examples in a step. Use --batch."
        )

        def lengths(start: int, stop: int) -> np.ndarray:
            return examples.sizes(order.take(start, stop))[:, : examples.sequences].sum(axis=1)

        longest = lengths(0, min(self.size, 1 << 20)).max()
        require(
            longest <= tokens,
            f"--batch-tokens is {tokens:,}, but an example has {longest:,} tokens. Raise it.",
        )
        return StepsByTokens(tokens, lengths, steps=steps, total=total)

    def batches(
        self, setup: Setup, steps: Steps, *, seed: int, round_shapes: bool = False, training: bool = False
    ) -> Batches:
        """With `round_shapes`, other data of this kind will mostly find its programs compiled."""
        model = setup.config.model
        execution = setup.config.execution
        layout = setup.ctx.layout
        examples = self.dataset.examples
        microbatches = min(setup.config.train.groups or execution.microbatches, steps.size)
        if round_shapes:
            examples = examples.with_round_capacity()
        elif execution.packing:
            batch = min(steps.size, steps.total) if isinstance(steps, StepsByExamples) else steps.size
            shards = microbatches * layout.batch_shards
            examples = examples.with_best_capacity(
                self.order(0), batch=batch, shards=shards, embed=model.embed
            )
        compile_cost = min(self._compile_cost(setup, steps.size), COMPILE_COST)
        if (
            training
            and goes_row_by_row(setup.config, layout)
            and steps.size * self.mean_lengths[0] > ROW_TOKENS
        ):
            return RowByRow(examples, self.order(seed), steps, compile_cost=compile_cost)
        return Batches(
            examples,
            self.order(seed),
            steps,
            packed=execution.packing,
            microbatches=microbatches,
            shards=layout.batch_shards,
            local_shards=local_shards(layout),
            compile_cost=compile_cost,
            unpadding_cost=_unpadding_cost(setup),
            bounded=_counts_segments(setup),
            multiple=_ROUND_TOKENS if round_shapes else ALIGNMENT,
        )

    def groups(self, setup: Setup, steps: Steps, *, count: int, replicas: Replicas) -> Groups:
        """The batches of an exact run."""
        config = setup.config
        examples = self.dataset.examples
        batch = steps.lasting(NOMINAL_STEPS).size
        shards = replicas.first.batch_shards
        if config.execution.packing:
            examples = examples.with_best_capacity(
                self.order(0), batch=batch, shards=count * shards, embed=config.model.embed
            )
        return Groups(
            examples,
            self.order(config.train.seed),
            steps,
            count=count,
            local=[number for number in range(count) if number % replicas.count in replicas.local],
            shards=shards,
            local_shards=local_shards(replicas.first),
            packed=config.execution.packing,
            compile_cost=self._compile_cost(setup, batch),
            unpadding_cost=_unpadding_cost(setup),
            bounded=_counts_segments(setup),
        )

    def _compile_cost(self, setup: Setup, batch: int) -> float:
        """Of a further shape, in steps of so many examples."""
        if on_accelerator():
            return COMPILE_COST
        model = setup.config.model
        length = self.mean_lengths[0]
        step_flops = 3 * batch * length * model.flops_per_token(length=length)
        scans = max(model.layers / _LAYERS_PER_COMPILE, 1) if setup.ctx.unroll else 1
        return _CPU_COMPILE * scans / step_flops


def _unpadding_cost(setup: Setup) -> float:
    execution = setup.config.execution
    layout = setup.ctx.layout
    # These cut a batch up further, or join steps, after its tokens were counted.
    needs_rows = has_pipeline(layout) or layout.ways("seq") > 1 or execution.steps_per_dispatch > 1
    return math.inf if needs_rows or not execution.packing else tuning(layout).unpadding_cost


def _counts_segments(setup: Setup) -> bool:
    return setup.ctx.kernel is not None and KERNELS[setup.ctx.kernel].counts_segments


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
        records = _cut(records, limit, sample, setup.features.groups(records) if sample else None)
        limit = None
        sample = None
    elif isinstance(records, Mapping):
        records = {key: _cut(x, limit, sample) if isinstance(x, Table) else x for key, x in records.items()}
    dataset = _dataset(setup, records, mode)
    return _announced(dataset, mode, name=name, limit=limit, sample=sample)


def hold_out(setup: Setup, records: Records, config: RunConfig) -> tuple[Callable[[], Split], Split]:
    """What makes the split to train on, and the `eval.fraction` that is held out of it."""
    require(
        not isinstance(records, Mapping),
        "--eval-fraction is not for a mixture. Give each task its own task.mixture.NAME.eval_data.",
    )
    limit = config.data.max_examples
    sample = setup.config.eval.max_examples
    if isinstance(records, Table):
        train, held_out = split_table(_cut(records, limit, None), setup.features, config)
        split = replace(
            make_split(setup, held_out, "eval", name="eval", sample=sample),
            table=held_out,
            source=records.source,
        )
        return lambda: _announced(setup.features.dataset(train, setup.tokenizer, "train"), "train"), split
    whole = _dataset(setup, records, "train")
    rest, part = split_dataset(whole, _limited(len(whole.examples), limit), config)
    split = replace(_announced(part, "eval", name="eval", sample=sample), source=whole.fingerprint)
    return lambda: _announced(rest, "train"), split


def log_summary(doing: str, summary: str, notes: Mapping[str, int]) -> None:
    """With notes it is a notice, so that a Python program shows it too."""
    log.log(
        logging.WARNING if any(notes.values()) else logging.INFO,
        "%s on %s%s.",
        doing,
        summary,
        _listed(notes),
    )


def _listed(notes: Mapping[str, int]) -> str:
    return "".join(f"; {count:,} {note}" for note, count in notes.items() if count)


def _dataset(setup: Setup, records: Records, mode: Mode) -> Dataset:
    if isinstance(records, Table):
        name_unused_columns(records.first_of_each_kind(), setup.features.columns)
    elif isinstance(records, Corpus):
        name_unused_columns(_samples(records), lambda _: [records.config.text_column()])
    dataset = setup.features.dataset(records, setup.tokenizer, mode)
    setup.tokenizer.text_counts.report()
    return dataset


def _samples(corpus: Corpus) -> list[list[Row]]:
    """Of its first file with fields. Whatever is wrong with that is reported when it is prepared."""
    with held_notices(), contextlib.suppress(InputError):
        return [list(itertools.islice(TableFile(x, corpus.config).rows(), 20)) for x in corpus.tables[:1]]
    return []


def _announced(
    dataset: Dataset,
    mode: Mode,
    *,
    name: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
) -> Split:
    doing = f"{_DOING[mode]} ({name})" if name else _DOING[mode]
    require(
        len(dataset.examples),
        f"{doing}: the data gives {dataset.summary}{_listed(dataset.notes)}. "
        "Check it with `meshloom data preview`.",
    )
    log_summary(doing, dataset.summary, dataset.notes)
    size = _limited(len(dataset.examples), sum(source.size for source in dataset.mixture) or limit)
    return Split(dataset, size, min(sample or size, size))


def _cut(table: Table, limit: int | None, sample: int | None, groups: np.ndarray | None = None) -> Table:
    count = _limited(len(table), limit)
    if not sample:
        return table.only(range(count))
    if groups is not None:
        return table.only(np.flatnonzero(whole_groups(groups[:count], sample, seed=EVAL_SEED)))
    return table.only(np.sort(Order(count, EVAL_SEED).take(0, min(sample, count)).index))


def _limited(count: int, limit: int | None) -> int:
    if limit is None or limit >= count:
        return count
    log.warning(
        "ONLY THE FIRST %s OF %s EXAMPLES ARE USED, as data.max_examples is set.", f"{limit:,}", f"{count:,}"
    )
    return limit
