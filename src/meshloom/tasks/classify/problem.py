"""Which problem some labels pose: one class, several or regression, and with which labels."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head, default_labels
from meshloom.readers.rows import Column, Row, plain
from meshloom.tasks.classify.config import ClassifyConfig
from meshloom.tasks.classify.targets import FLAGS, NUMBER, Cell, Targets, label_column, split
from meshloom.tasks.shared.faults import usable
from meshloom.tasks.shared.label_sets import MAX_LABELS, Tally, choose_labels, counts_by_number
from meshloom.tasks.shared.labels import Labels, balanced_weights, is_whole

log = logging.getLogger(__name__)

Counted = tuple[Cell, str, int]
"""A cell, where it first comes, and how often."""

_MANY_CLASSES = 20
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


def with_problem(
    config: ClassifyConfig, table: Table, data: DataConfig, head: Head | None, *, has_bias: bool
) -> ClassifyConfig:
    """`head` is the pretrained one. Without a bias in the new one, targets cannot be centred."""
    config = _with_label_columns(config, table[:200], data)
    targets = Targets(config, data)
    cells = Tally[Cell]()

    def each_cell() -> Iterator[Counted]:
        return ((cell, row.location, 1) for row, cell in usable(table, targets.cell, data, Counter()))

    total = 0
    for cell, location, _ in each_cell():
        total += 1
        if len(cells.counts) <= MAX_LABELS or cell in cells.counts:
            cells.add(cell, location)
    require(any(cells.counts), f"{table[0].location}: no record has a label. Check data.label_field.")
    if _is_regression(config, cells, head):
        config = _with_outputs(config, cells, head)
        return _standardized(config, table, data, has_bias=has_bias)
    is_multi_label = config.is_multi_label or (
        config.multi_label == "auto" and _is_multi_label(config, cells)
    )
    config = replace(config, regression=False, multi_label=is_multi_label)
    counted: Iterable[Counted] = [
        (cell, cells.locations[cell], count) for cell, count in cells.counts.items()
    ]
    if is_multi_label and cells.counts.total() < total:  # There are too many combinations to hold.
        counted = each_cell()
    if config.label_columns or (is_multi_label and _is_multi_hot(cells, config)):
        return _with_flags(config, counted, head, count=len(next(filter(None, cells.counts))), total=total)
    seen = Tally[str]()
    for cell, location, count in counted:
        for label in split(cell) if is_multi_label or isinstance(cell, tuple) else [cell]:
            seen.add(label, location, count)
    head = None if head and head.is_regression else head
    labels = choose_labels(
        config, seen, head, schema_names=targets.schema_names(table[0]), is_legacy=data.is_legacy
    )
    if not (config.labels or is_multi_label) and len(labels) > _MANY_CLASSES and all(map(is_whole, labels)):
        log.warning(
            "%s different whole numbers are taken as classes. For amounts, use --set task.regression=true.",
            f"{len(labels):,}",
        )
    config = config.with_labels(labels, head)
    return _weighted(config, counts_by_number(seen, labels), total=total)


def _with_label_columns(config: ClassifyConfig, sample: Sequence[Row], data: DataConfig) -> ClassifyConfig:
    """Without a column of labels: those that data.label_field lists, or the head's, or all that are flags."""
    first = sample[0]

    def has(names: Sequence[str]) -> bool:
        return bool(names) and all(first.has(Column("", "", (), name)) for name in names)

    if has(config.label_columns) or "input_ids" in first.fields:
        return config
    if first.has(label_column(data)):  # A model that was trained on columns also takes lists.
        return replace(config, label_columns=()) if config.labels else config
    if config.label_columns:
        return config
    listed = tuple(name.strip() for name in (data.label_field or "").split(","))
    if data.label_field:
        return replace(config, label_columns=listed) if has(listed) else config
    if has(config.label_names):
        return replace(config, label_columns=config.label_names)

    def is_flag(name: str) -> bool:
        values = {str(row.fields.get(name)).strip().lower().removesuffix(".0") for row in sample}
        values -= {"", "none", "nan"}
        return bool(values) and values <= FLAGS.keys() and plain(name) not in ("id", "index")

    flags = tuple(name for name in first.columns if not name.isdecimal() and is_flag(name))
    if len(flags) < 2:
        return config
    log.warning(
        "Each of these columns is taken as a label: %s. Choose others with --set task.label_columns=A,B.",
        ", ".join(map(repr, flags)),
    )
    return replace(config, label_columns=flags)


def _is_regression(config: ClassifyConfig, cells: Tally[Cell], head: Head | None) -> bool:
    if config.regression is not None or config.is_multi_label:
        return bool(config.regression)
    counts = cells.counts
    items = {item for cell in counts if isinstance(cell, tuple) for item in cell}
    if config.label_columns:
        return not {item.lower() for item in items} <= FLAGS.keys()
    if items:
        return all(map(NUMBER.fullmatch, items)) and not all(map(is_whole, items))
    if config.labels:
        return config.is_regression
    texts = [cell for cell in counts if isinstance(cell, str)]
    if any(re.fullmatch(r"\d+(,\d+){2,}", text) and not _THOUSANDS.fullmatch(text) for text in texts):
        return False  # No number has such commas, so they all stand between labels.
    numbers = [text for text in texts if NUMBER.fullmatch(text)]
    fractions = [text for text in numbers if not is_whole(text)]
    if 2 * sum(map(counts.__getitem__, numbers)) <= sum(map(counts.__getitem__, texts)):
        return False
    if head and head.is_regression:
        return True
    if 0 < 2 * sum(map(counts.__getitem__, fractions)) < counts.total():
        log.warning(
            "%s: most labels are whole numbers, but %r makes this regression. For classes, correct it or "
            "use --set task.regression=false%s.",
            cells.locations[fractions[0]],
            fractions[0],
            ", and for several to a text, --set task.multi_label=true" * ("," in fractions[0]),
        )
    return bool(fractions)


def _with_outputs(config: ClassifyConfig, cells: Tally[Cell], head: Head | None) -> ClassifyConfig:
    require(
        not config.class_weights, "task.class_weights is for classes, and this is regression. Leave it out."
    )
    with_commas = [
        cell for cell in cells.counts if any("," in x for x in ([cell] if isinstance(cell, str) else cell))
    ]
    numbers = [x for cell in with_commas for x in ([cell] if isinstance(cell, str) else cell) if "," in x]
    if numbers and all(map(_THOUSANDS.fullmatch, numbers)):
        raise cells.error(
            with_commas[0],
            f"the comma in {numbers[0]!r} may mark thousands or decimals. Use a point, or none.",
        )
    first = next(filter(None, cells.counts))
    count = 1 if isinstance(first, str) else len(first)
    head = head if head and head.is_regression else None
    names = config.label_columns if count > 1 else ()
    kept = head.labels if head and len(head.labels) == count else ()
    labels = config.labels or names or kept or (default_labels(count) if count > 1 else ("score",))
    return replace(config.with_labels(labels, head), regression=True, multi_label=False)


def _standardized(
    config: ClassifyConfig, table: Table, data: DataConfig, *, has_bias: bool
) -> ClassifyConfig:
    """A head moves by about the learning rate in a step, so it would never reach a price."""
    if config.target_scale:
        require(
            len(config.target_scale) == len(config.label_names) and (has_bias or not any(config.target_mean)),
            "task.target_scale needs a number for each output, and a head without a bias a mean of 0.",
        )
    if config.target_scale or config.standardize is False:
        return config
    targets = Targets(config, data)
    values = (each for _, each in usable(table, lambda row: targets.values(row, Counter()), data, Counter()))
    origin = np.array(next(values))  # Subtracted, so that the squares keep their precision.
    count = 1
    sums = np.zeros((2, len(origin)))
    while part := list(itertools.islice(values, 1 << 16)):
        count += len(part)
        sums += [(part - origin).sum(axis=0), np.square(part - origin).sum(axis=0)]
    mean = origin + sums[0] / count
    scale = np.sqrt(np.maximum(sums[1] / count - np.square(sums[0] / count), 0))
    is_near_one = (np.abs(mean) <= 10) & (scale <= 10) & ((scale >= 0.01) | (scale == 0))
    if config.standardize == "auto" and is_near_one.all():
        return config
    if not has_bias:
        mean, scale = 0 * mean, np.hypot(mean, scale)
    mean, scale = (tuple(float(f"{x:.7g}") for x in each) for each in (mean, np.where(scale > 0, scale, 1)))
    return replace(config, target_mean=tuple(mean), target_scale=tuple(scale))


def _is_multi_label(config: ClassifyConfig, cells: Tally[Cell]) -> bool:
    """Lists are, and so are cells with separators if a part of one is also in another."""
    if any(cell and isinstance(cell, tuple) for cell in cells.counts):
        return True
    known = Labels(config.label_names)
    joined = [x for x in cells.counts if isinstance(x, str) and len(split(x)) > 1 and known.find(x) is None]
    if not joined or all(map(_THOUSANDS.fullmatch, joined)):
        return False
    parts = Counter(part for cell in cells.counts for part in set(split(cell)))
    is_shared = any(parts[part] > 1 for cell in joined for part in split(cell))
    log.warning(
        "%s: %r is read as %s. If it is not, use --set task.multi_label=%s.",
        cells.locations[joined[0]],
        joined[0],
        "several labels" if is_shared else "one label",
        str(not is_shared).lower(),
    )
    return is_shared


def _is_multi_hot(cells: Tally[Cell], config: ClassifyConfig) -> bool:
    """As `transformers` takes them: lists of one length, of zeros and ones that repeat."""
    lists = [cell for cell in cells.counts if isinstance(cell, tuple)]
    are_alike = len(lists) == len(cells.counts) and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    return config.multi_hot or (are_alike and all(item.lower() in FLAGS for cell in lists for item in cell))


def _with_flags(
    config: ClassifyConfig, counted: Iterable[Counted], head: Head | None, *, count: int, total: int
) -> ClassifyConfig:
    require(config.is_multi_label, "task.label_columns needs task.multi_label or task.regression. Set one.")
    kept = head.labels if head and head.multi_label and len(head.labels) == count else ()
    labels = config.labels or config.label_columns or kept or default_labels(count)
    if config.label_columns and sorted(map(plain, labels)) == sorted(map(plain, config.label_columns)):
        is_in_order = list(map(plain, labels)) == list(map(plain, config.label_columns))
        config = config if is_in_order else replace(config, label_columns=labels)
    config = replace(config.with_labels(labels, head), multi_hot=not config.label_columns)
    positives = [0 for _ in labels]
    for cell, _, repeats in counted:
        for number, item in enumerate(cell[: len(labels)]):
            positives[number] += repeats * FLAGS.get(item.lower(), False)
    return _weighted(config, positives, total=total)


def _weighted(config: ClassifyConfig, counts: Sequence[int], *, total: int) -> ClassifyConfig:
    """With several labels, a weight is that of a label's positives against its negatives."""
    if not config.class_weights:
        return config
    if config.is_multi_label:
        return config.with_weights([(total - count) / count if 0 < count < total else 1 for count in counts])
    return config.with_weights(balanced_weights(counts))
