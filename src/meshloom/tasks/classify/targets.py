"""What a record's label says: one class, several classes, or numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.readers.rows import Column, Row
from meshloom.tasks.classify.config import ClassifyConfig
from meshloom.tasks.shared import bert_features
from meshloom.tasks.shared.faults import Fault, SkippedLabel
from meshloom.tasks.shared.labels import Labels, label_cell, list_in, normalize_label

Cell = str | tuple[str, ...]
"""A label in its usual spelling, or several. An empty cell is an empty tuple."""

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}
_LABELS = ("label", "labels", "gold_label", "class", "category", "target", "sentiment", "score", "rating")
_LABELS_OF_GLUE = ("Quality", "is_duplicate")


class Padding(Fault):
    kind = "as padding"


def label_column(data: DataConfig) -> Column:
    return data.label_column("label", _LABELS + _LABELS_OF_GLUE)


def label_columns(config: ClassifyConfig, data: DataConfig) -> list[Column]:
    each_its_own = [Column("label", "task.label_columns", (), name) for name in config.label_columns]
    return each_its_own or [label_column(data)]


def split(cell: Cell) -> tuple[str, ...]:
    if isinstance(cell, tuple):
        return cell
    return tuple(filter(None, map(str.strip, re.split("[,;|]", cell))))


def check_real(row: Row) -> None:
    """run_classifier.py fills the last batch for a TPU with examples that are not."""
    if bert_features.is_tokenised(row) and not bert_features.single(row, "is_real_example", default=1):
        raise Padding


class Targets:
    def __init__(self, config: ClassifyConfig, data: DataConfig) -> None:
        self._config = config
        self._data = data
        self._columns = label_columns(config, data)
        self._known = Labels(config.label_names)

    def cell(self, row: Row) -> Cell:
        check_real(row)
        if bert_features.is_tokenised(row):
            return normalize_label(bert_features.single(row, "label_ids"), row)
        if self._config.label_columns:
            values = [label_cell(row, column) for column in self._columns]
            if not self._config.regression and any(value is not None for value in values):
                values = [
                    0 if x in ("", None) else x for x in values
                ]  # A spreadsheet often leaves zeros out.
            return tuple(self._label(value, row) for value in values)
        value = label_cell(row, self._columns[0])
        if isinstance(value, str) and self._config.multi_label is not False:
            listed = list_in(value) if value.strip() else []
            value = value if listed is None else listed
        elif isinstance(value, str) and len(self._config.label_names) > 1 and self._config.regression:
            value = list_in(value) or value
        names = self.schema_names(row)
        if isinstance(value, list):
            return tuple(self._label(item, row, names) for item in value)
        return self._label(value, row, names)

    def schema_names(self, row: Row) -> Sequence[str]:
        if not row.class_names or self._data.is_legacy or self._config.regression:
            return ()
        return row.class_names.get(row.find(self._columns[0]) or "", ())

    def values(self, row: Row, notes: Counter[str]) -> Sequence[float]:
        """A class's number, a bit for each class in bytes, or the outputs. It takes a resolved config."""
        cell = self.cell(row)
        if self._config.is_regression:
            return self._numbers(cell, row)
        if self._config.is_multi_label:
            return np.packbits(self._flags(cell, row, notes)).tolist()
        if isinstance(cell, tuple):
            if len(cell) > 1:
                raise row.error(
                    f"this has {len(cell)} labels. Give one, or train with --set task.multi_label=true."
                )
            cell = cell[0] if cell else normalize_label("", row)
        self._known.note_numbers([cell], notes)
        return [self._known.number(cell, row)]

    def _label(self, value: Any, row: Row, schema_names: Sequence[str] = ()) -> str:
        skipped = self._data.skip_labels
        if skipped and str(value).strip() in skipped:
            raise SkippedLabel
        label = normalize_label(self._known.named(value, schema_names), row)
        is_joined = skipped and self._config.multi_label is not False and not self._config.regression
        if label in skipped or (is_joined and not set(skipped).isdisjoint(split(label))):
            raise SkippedLabel
        return label

    def _flags(self, cell: Cell, row: Row, notes: Counter[str]) -> np.ndarray:
        flags = np.zeros(len(self._known.names), bool)
        if self._config.label_columns or self._config.multi_hot:
            if len(cell) != len(flags) or not {item.lower() for item in cell} <= FLAGS.keys():
                raise row.error(
                    f"the labels are {str(cell)[:60]}. Give a 0 or a 1 for each of {self._known}."
                )
            return np.array([FLAGS[item.lower()] for item in cell])
        is_one = isinstance(cell, str) and cell in self._known.names  # A name may have a comma.
        labels = [str(cell)] if is_one else split(cell)
        self._known.note_numbers(labels, notes)
        flags[[self._known.number(label, row) for label in labels]] = True
        return flags

    def _numbers(self, cell: Cell, row: Row) -> list[float]:
        labels = [cell] if isinstance(cell, str) else cell or [normalize_label("", row)]
        if len(labels) != len(self._known.names):
            raise row.error(f"this has {len(labels)} numbers. Give one for each of {self._known}.")
        for label in labels:
            if not NUMBER.fullmatch(label) or not abs(float(label.replace(",", "."))) < 1e18:
                raise row.error(
                    f"the label {label!r} is not a number below 1e18, as regression needs. Correct it, or "
                    "for classes, use --set task.regression=false."
                )
        return [float(label.replace(",", ".")) for label in labels]
