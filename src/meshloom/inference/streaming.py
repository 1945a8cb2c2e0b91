"""Predicting on data of any size, a group of records at a time."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from meshloom.data.table import Table, take_rows
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import log_summary
from meshloom.readers.rows import Row
from meshloom.tasks.features import Dataset, Features
from meshloom.tasks.shared.unused_columns import name_unused_columns
from meshloom.tasks.task import Prediction

log = logging.getLogger(__name__)

_FIRST_GROUP = 256  # Small, so that the first results come soon. Larger ones pack better.
_MAX_GROUP = 8192
_MAX_GROUP_BYTES = 1 << 23
_MAX_OUTPUTS = 1 << 21


def predictions(
    setup: Setup, paths: Sequence[str], predict: Callable[[Dataset, int], list[Prediction]]
) -> Iterator[Prediction]:
    """`predict` takes a group, and the number of its first record."""
    features = setup.features
    data = replace(features.data, paths=tuple(paths))
    all_rows = features.rows(data, "predict")
    rows = itertools.islice(all_rows, data.max_examples)
    most = min(max(_MAX_OUTPUTS // setup.scores.outputs_per_record(), 1), _MAX_GROUP)
    size = _FIRST_GROUP
    done = 0
    summary = ""
    notes = Counter[str]()
    columns = None
    while group := take_rows(rows, rows=min(size, most), size=_MAX_GROUP_BYTES):
        ids = [_id_key(data.id_of(row)) for row in group]
        table = Table.of((_as_input(row, features) for row in group), first_number=done)
        if group[-1].columns != columns:
            name_unused_columns(table.first_of_each_kind(), features.columns)
            columns = group[-1].columns
        dataset = features.dataset(table, setup.tokenizer, "predict")
        numbers = dataset.row_numbers if dataset.row_numbers is not None else range(done, done + len(group))
        if len(numbers):
            for number, prediction in zip(map(int, numbers), predict(dataset, done), strict=True):
                yield {"row": number, **ids[number - done], **prediction}
        notes += dataset.notes
        summary = f"{done + len(group):,} records" if done else dataset.summary
        done += len(group)
        size *= 4
    if next(all_rows, None):
        log.warning("ONLY THE FIRST %s EXAMPLES ARE USED, as data.max_examples is set.", f"{done:,}")
    log_summary("Predicting", summary, notes)
    setup.tokenizer.text_counts.report()


def _id_key(id_: Any) -> dict[str, Any]:
    return {} if id_ is None else {"id": id_ if isinstance(id_, str | int | float) else str(id_)}


def _as_input(row: Row, features: Features[Any]) -> Row:
    """A lone text is the input, whatever that column was called in training."""
    if row.columns != ("text",):
        return row
    inputs = [column for column in features.columns(row) or () if column.setting != "data.label_field"]
    if not inputs or row.has(inputs[0]) or "text" not in row.fields:
        return row
    name = inputs[0].named or inputs[0].usual[0]
    return row._replace(fields={name: row.fields["text"]}, columns=(name,))
