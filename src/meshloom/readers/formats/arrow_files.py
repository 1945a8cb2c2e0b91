"""Parquet, and Arrow's own files, as `datasets` and Feather write them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from meshloom.errors import InputError, require
from meshloom.readers.rows import Row
from meshloom.storage.files import open_bytes

MAX_EXPANSION = 10_000
_ALWAYS_ALLOWED = 1 << 28  # Bytes, once decoded.
_BYTES_AT_ONCE = 1 << 24
_ROWS_AT_ONCE = 1024


def read_arrow(path: Path, *, is_parquet: bool) -> Iterator[Row]:
    allowed = max(MAX_EXPANSION * path.stat().st_size, _ALWAYS_ALLOWED)
    number = 0
    try:
        with open_bytes(path) as file:
            schema, batches = _parquet_batches(file) if is_parquet else _arrow_batches(file)
            columns = tuple(schema.names)
            class_names = _class_names(schema)
            for batch in (part for whole in batches for part in _decoded(whole, schema)):
                allowed -= batch.nbytes
                require(
                    allowed > 0,
                    f"{path}: its values repeat until they are over {MAX_EXPANSION:,} times its size, which "
                    "is the limit. Check what wrote it, or save it as JSON Lines.",
                )
                for record in batch.to_pylist():
                    number += 1
                    yield Row(f"{path}: row {number}", record, columns, class_names)
    except InputError:
        raise
    except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise InputError(f"{path}: not a whole {kind} file ({error}). Copy it again.") from None


def _parquet_batches(file: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    from pyarrow import parquet  # Slow to import.

    schema = parquet.read_schema(file)
    # As dictionaries, the repeats of a long text take no memory until they are counted.
    texts = [field.name for field in schema if _is_text(field.type) or pa.types.is_binary(field.type)]
    table = parquet.ParquetFile(file, read_dictionary=texts, pre_buffer=False, buffer_size=1 << 20)
    return schema, table.iter_batches(16 * _ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(file: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(file)
        return stream.schema, iter(stream)
    whole = pa.ipc.open_file(file)
    return whole.schema, map(whole.get_batch, range(whole.num_record_batches))


def _decoded(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """In parts of bounded size."""
    import pyarrow.compute as pc  # Slow to import.

    batch.validate(full=True)
    whole = list(map(_without_views, batch.columns))
    dictionaries = [column.dictionary for column in whole if pa.types.is_dictionary(column.type)]
    texts = [each for each in dictionaries if _is_text(each.type) or pa.types.is_binary(each.type)]
    longest = sum(pc.max(pc.binary_length(each)).as_py() or 0 for each in texts)
    rows = min(max(_BYTES_AT_ONCE // (longest + 1), 1), _ROWS_AT_ONCE)
    for start in range(0, len(batch), rows):
        columns = [column.slice(start, rows) for column in whole]
        columns = [
            each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in columns
        ]
        yield pa.record_batch(columns, names=schema.names)


def _without_views(column: pa.Array) -> pa.Array:
    """Polars stores texts as views, which few of Arrow's functions take."""
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(column.indices, _without_views(column.dictionary))
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of the `ClassLabel` features of `datasets`, alone or in lists."""

    def names_in(feature: Any) -> list[str]:
        if isinstance(feature, list):
            return names_in(feature[0])
        return names_in(feature["feature"]) if "feature" in feature else list(map(str, feature["names"]))

    found = {}
    for column in schema.names:
        with contextlib.suppress(LookupError, TypeError, ValueError):
            found[column] = names_in(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column])
    return found
