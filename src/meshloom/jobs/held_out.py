"""`--eval-fraction`: a seeded part of the training data, which follows from the data and the seed alone."""

import copy
import itertools
from dataclasses import replace
from typing import Any, Self

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Examples
from meshloom.data.hashing import Ints, hashed, uniform
from meshloom.data.order import Order, Selection
from meshloom.data.packing import Packing
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.storage.cache import Entry
from meshloom.tasks.features import Dataset, Features

_ROWS_AT_ONCE = 1 << 20


def split_table(table: Table, features: Features[Any], config: RunConfig) -> tuple[Table, Table]:
    """To train on, and held out. Each class has its share of the second, to within one record."""

    def choose(entry: Entry) -> None:
        if (groups := features.groups(table)) is not None:
            is_held_out = whole_groups(groups, _held_out_count(len(table), config), seed=_seed(config))
            require(not is_held_out.all(), "--eval-fraction leaves no query to train on. Give more data.")
            entry.append("is_held_out", is_held_out)
            return
        keys = np.fromiter(
            itertools.chain(features.strata(table), itertools.repeat(0)), np.uint64, len(table)
        )
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            part = keys[start : start + _ROWS_AT_ONCE]
            of_class = hashed(_seed(config), "class", part) << 32
            part[:] = of_class | hashed(_seed(config), "held out", start + np.arange(len(part))) >> 32
        is_held_out = np.zeros(len(keys), bool)
        # By class, and in each at random.
        is_held_out[keys.argsort(kind="stable")[_evenly(len(keys), config, offset=0.5)]] = True
        entry.append("is_held_out", is_held_out)

    entry = features.cached(table, ("held out", config.eval.fraction, _seed(config)), choose)
    is_held_out = entry.array("is_held_out", bool)
    return table.only(np.flatnonzero(~is_held_out)), table.only(np.flatnonzero(is_held_out))


def split_dataset(dataset: Dataset, size: int, config: RunConfig) -> tuple[Dataset, Dataset]:
    """Of running text's first `size` examples, evenly spaced ones, so that training still reads in runs."""
    held_out = _evenly(size, config, offset=float(uniform(hashed(_seed(config), "held out"))[0]))
    parts = (Subset(dataset.examples, held_out, size, is_complement=each) for each in (True, False))
    train, evaluated = (
        replace(dataset, examples=part, summary=f"{len(part):,} of {dataset.summary}") for part in parts
    )
    return train, evaluated


def whole_groups(groups: np.ndarray, count: int, *, seed: int) -> np.ndarray:
    """Whether each row is in one of a few random groups, which together have at least `count` rows."""
    keys = hashed(seed, "held out", groups)
    return keys <= np.sort(keys)[min(count, len(keys)) - 1]


def _seed(config: RunConfig) -> int:
    return config.train.seed if config.eval.seed is None else config.eval.seed


def _held_out_count(size: int, config: RunConfig) -> int:
    assert config.eval.fraction
    count = round(size * config.eval.fraction)
    require(
        0 < count < size,
        f"--eval-fraction {config.eval.fraction} of {size:,} leaves nothing to "
        f"{'train' if count else 'evaluate'} on. Change it, or give more data.",
    )
    return count


def _evenly(size: int, config: RunConfig, *, offset: float) -> Ints:
    count = _held_out_count(size, config)
    return np.minimum(((np.arange(count) + offset) * size / count).astype(np.int64), size - 1)


class Subset(Examples):
    def __init__(self, examples: Examples, numbers: Ints, size: int, *, is_complement: bool) -> None:
        self.capacity = examples.capacity
        self.sequences = examples.sequences
        self._examples = examples
        self._numbers = numbers
        self._others_before = numbers - np.arange(len(numbers)) if is_complement else None
        self._length = size - len(numbers) if is_complement else len(numbers)

    def __len__(self) -> int:
        return self._length

    def sizes(self, selection: Selection) -> Ints:
        return self._examples.sizes(self._in_whole(selection))

    def collate(self, selection: Selection, packing: Packing, rows: int) -> Any:
        return self._examples.collate(self._in_whole(selection), packing, rows)

    def with_best_capacity(self, order: Order, *, batch: int, shards: int, embed: int) -> Self:
        best = copy.copy(self)
        best._examples = self._examples.with_best_capacity(order, batch=batch, shards=shards, embed=embed)
        best.capacity = best._examples.capacity
        return best

    def _in_whole(self, selection: Selection) -> Selection:
        index = selection.index
        if self._others_before is None:
            return replace(selection, index=self._numbers[index])
        return replace(selection, index=index + np.searchsorted(self._others_before, index, side="right"))
