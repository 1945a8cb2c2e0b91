"""From files to pairs of texts: finding the two columns, or filling in templates."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.readers.formats.tfrecord import Record
from meshloom.readers.parallel import is_sgml, read_parallel, read_sources
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import TableFile
from meshloom.storage.files import expand, require_data
from meshloom.tasks.seq2seq.config import TextConfig
from meshloom.tasks.seq2seq.token_ids import PairIds, find_ids, with_listed_ids
from meshloom.tasks.shared.faults import SkippedLabel, Unlabelled, usable
from meshloom.tasks.shared.labels import target_text
from meshloom.tasks.shared.templates import fill_template, template_columns, with_prompt
from meshloom.tasks.shared.user_code import call

log = logging.getLogger(__name__)

_SOURCES = (
    "input",
    "source",
    "src",
    "inputs",
    "text",
    "prompt",
    "question",
    "document",
    "article",
    "sentence",
)
_TARGETS = (
    "target",
    "tgt",
    "targets",
    "output",
    "translation",
    "reference",
    "summary",
    "completion",
    "answer",
)
_LANGUAGE = r"[a-zA-Z]{2}([-_][a-zA-Z]{2,4})?|[a-z]{3}([-_][A-Z][a-z]{3})?|[A-Za-z]+(ish|an|ese|ch|ic)"


class Pair(NamedTuple):
    source: str
    target: str
    is_empty: bool
    """Whether the source was, before it got its prefix."""
    ids: PairIds | None = None
    """Of a record that has them in place of texts. Then `source` is only the prefix."""

    @property
    def has_target(self) -> bool:
        return bool(self.ids.target if self.ids else self.target)


def read_pairs(data: DataConfig, *, labelled: bool) -> Iterator[Row]:
    if data.target_paths and labelled:
        return read_parallel(data.paths, data.target_paths, data)
    require_data(data.paths)
    files = (TableFile(path, data) for path in expand(data.paths))
    return (row for file in files for row in _rows(file, data, labelled=labelled))


def _rows(file: TableFile, data: DataConfig, *, labelled: bool) -> Iterator[Row]:
    is_text = file.format in ("text, one record a line", "CoNLL", "CSV or TSV")
    if file.format == "text, one record a line" or (is_text and is_sgml(file.path, data)):
        require(
            not labelled,
            f"{file.path} has texts, but no targets. Name the file of those with --target-data, or for "
            "held-out data with --eval-target-data. For a table, use --set data.format=tsv or csv.",
        )
        return read_sources(file.path, data)
    if file.format == "CoNLL" and data.format == "auto":  # Pairs of single words look like tagged ones.
        file = replace(file, config=replace(data, format="tsv"))
    if file.format == "TFRecord":
        return map(with_listed_ids, file.rows())
    rows = file.rows()
    first = next(rows)
    if (
        file.format in ("CSV or TSV", "Excel")
        and data.header is None
        and _header_is_a_pair(file, first, data)
    ):
        return replace(file, config=replace(file.config, header=False)).rows()
    rows = itertools.chain([first], rows)
    # The hub's translation sets have {"translation": {"de": ..., "en": ...}}.
    if isinstance(languages := first.fields.get("translation"), dict):
        return (_translation(row, tuple(languages)) for row in rows)
    return rows


def _without_index(row: Row) -> tuple[str, ...]:
    """Its columns, but for the one that pandas writes first and without a name."""
    has_names = len(row.columns) > 2 and not any(map(str.isdecimal, row.columns[1:]))
    return row.columns[1:] if has_names and row.columns[0] in ("1", "Unnamed: 0") else row.columns


def _translation(row: Row, languages: tuple[str, ...]) -> Row:
    texts = row.fields.get("translation")
    if not isinstance(texts, dict):
        raise row.error("this has no `translation` with a text for each language, as the first has. Add it.")
    return Row(row.location, texts, languages)


def _header_is_a_pair(file: TableFile, row: Row, data: DataConfig) -> bool:
    """The first pair of a file without a header can pass for one, and would be lost."""
    by_name = [column for column in pair_columns(data) if not (column.named or "").isdecimal()]
    names = [name for name in row.columns if not name.isdecimal()]
    if not names or any(map(row.has, by_name)):
        return False
    if any(re.search(r"[.!?]$|(\S+\s+){3}", name) for name in names):
        return True
    if len(names) == 2 and not all(re.fullmatch(_LANGUAGE, name) for name in names):
        log.warning(
            "%s: %r and %r are read as a header. If they are a pair, use --set data.header=false.",
            file.path,
            *names,
        )
    return False


def pair_columns(data: DataConfig) -> tuple[Column, Column]:
    return data.text_column("input", _SOURCES), data.label_column("target", _TARGETS)


def pairs(
    table: Table, data: DataConfig, text_config: TextConfig, notes: Counter[str], *, labelled: bool
) -> Iterator[Pair]:
    found: dict[tuple[str, ...], tuple[Column, Column]] = {}

    def read(row: Row) -> Pair | None:
        if function := text_config.preprocess:
            record = Record(row.payload, Path(), 0, 0).features() if row.payload else dict(row.fields)
            fields = call(function, record, location=row.location)
            if fields is None and not labelled:
                raise row.error(f"{function} leaves this out, but every record needs a prediction.")
            if fields is None:
                notes[f"left out by {function}"] += 1
                return None
            row = _processed(row, fields, function)
        if row.columns not in found:
            found[row.columns] = _find_columns(row, data, text_config)
        source_column, target_column = found[row.columns]
        ids = (
            None
            if text_config.template
            else find_ids(row, source_column, target_column if labelled else None)
        )
        if ids:
            if text_config.target_template or text_config.classes:
                raise row.error("this holds ids, and target_template and classes need text. Leave them out.")
            return Pair(text_config.prefix, "", is_empty=not ids.source, ids=ids)
        if text_config.template:
            source = fill_template(text_config.template, row, "template")
        else:
            source = row.text(source_column)
        target = _target(row, target_column, data, text_config) if labelled else ""
        return Pair(text_config.prefix + source.strip(), target.strip(), is_empty=not source.strip())

    return (pair for _, pair in usable(table, read, data, notes) if pair is not None)


def used_columns(row: Row, data: DataConfig, text_config: TextConfig) -> list[Column] | None:
    if text_config.preprocess:
        return None
    templates = (text_config.template, text_config.target_template)
    columns = [
        x
        for x, template in zip(_find_columns(row, data, text_config), templates, strict=True)
        if not template
    ]
    return columns + [column for template in templates for column in template_columns(template)]


def _processed(row: Row, fields: object, function: str) -> Row:
    if isinstance(fields, tuple | list) and len(fields) == 2:
        fields = {"input": fields[0], "target": fields[1]}
    if not isinstance(fields, Mapping):
        raise row.error(f"{function} gave a {type(fields).__name__}. Return a dict, (input, target) or None.")
    return Row(row.location, fields, tuple(map(str, fields)))


def _find_columns(row: Row, data: DataConfig, text_config: TextConfig) -> tuple[Column, Column]:
    if row.columns in (("source",), ("source", "target")) and data.text_field not in row.columns:
        data = replace(data, text_field=None, label_field=None)  # Those name the columns of other files.
    source_column, target_column = pair_columns(data)
    if not row.has(target_column) and target_column.named is None:
        target_column = target_column._replace(usual=("label",))
    names = _without_index(row)
    if len(names) != 2 or text_config.template or text_config.target_template:
        return source_column, target_column
    # Of two columns, one that is known leaves the other.
    source = row.find(source_column)
    target = row.find(target_column)
    if source is None and source_column.named is None:
        source = next(name for name in names if name != target)
        source_column = source_column._replace(named=source)
    if target is None and target_column.named is None:
        target_column = target_column._replace(named=next(name for name in names if name != source))
    return source_column, target_column


def is_direction_guessed(row: Row, data: DataConfig, text_config: TextConfig) -> bool:
    """Whether only their order says which of two named columns is the source."""
    is_stated = data.text_field or data.label_field or text_config.template or text_config.preprocess
    has_two_names = len(_without_index(row)) == 2 and row.columns != ("1", "2")
    return has_two_names and not is_stated and not any(map(row.has, pair_columns(data)))


def with_direction(row: Row, data: DataConfig, text_config: TextConfig) -> DataConfig:
    """A guess goes in the settings, so that all later files are read the same way."""
    if not is_direction_guessed(row, data, text_config):
        return data
    source, target = (row.find(column) for column in _find_columns(row, data, text_config))
    log.warning(
        "Going from %r to %r. For the other way, use --set data.text_field=%s.", source, target, target
    )
    return replace(data, text_field=source, label_field=target)


def with_template(prompt: str, text_config: TextConfig) -> str:
    """A prompt as a source. It fills a template that has one field."""
    return text_config.prefix + with_prompt(text_config.template, prompt)


def _target(row: Row, column: Column, data: DataConfig, text_config: TextConfig) -> str:
    if text_config.target_template:
        text = fill_template(text_config.target_template, row, "target_template").strip()
    else:
        text = target_text(row, column).strip()
        if text in data.skip_labels:
            raise SkippedLabel
        if text == "-1" and text_config.classes and text not in text_config.classes:
            raise Unlabelled(f"{row.location}: the target is missing (-1).")
    if not text_config.classes or text in text_config.classes:
        return text
    number = re.fullmatch(r"(\d{1,6})(\.0*)?", text)
    if not number or int(number[1]) >= len(text_config.classes):
        raise row.error(
            f"the target {text[:40]!r} is not one of the classes, nor the number of one. Add it to them."
        )
    return text_config.classes[int(number[1])]
