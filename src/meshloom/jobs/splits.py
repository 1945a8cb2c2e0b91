"""A split: the data to train on, or a held-out dataset, tokenised and ready to be cut into batches."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.corpus import Corpus
from meshloom.data.order import MixedOrder, Order
from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.jobs.held_out import split_dataset, split_table, whole_groups
from meshloom.jobs.setup import Setup
from meshloom.notices import held_notices
from meshloom.readers.rows import Row
from meshloom.readers.tables import TableFile
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.shared.unused_columns import name_unused_columns

log = logging.getLogger(__name__)

EVAL_SEED = 0  # Not the run's seed, so that the scores of different runs compare.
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
