"""Data that is given in Python. It is saved as an ordinary file, so that a run can name it and resume."""

import glob
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, require
from meshloom.storage.checksums import digest
from meshloom.storage.paths import PathLike

Data = PathLike | Sequence[PathLike] | Any
"""Paths; or a list of texts or dicts, a pandas or Polars frame, an Arrow table or a `datasets.Dataset`."""

_EXTENSIONS = r"txt|csv|tsv|jsonl?|ndjson|parquet|arrow|xlsx|conllu?|tf_?records?|sgm|gz|bz2|xz|zst"
_KINDS = "Give paths, a list of texts or of dicts, a DataFrame, an Arrow table or a Dataset."


class SurelyPath(str):
    """A string that is never taken for a text. Unlike a Path, it leaves s3:// as it is."""

    def __fspath__(self) -> str:
        return self


def as_paths(data: Data, folder: Path, *, strings_are_texts: bool = False) -> list[str]:
    """Data that is in memory is written to `folder`, under a name that follows from its content."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Iterator | set | frozenset):
        data = list(data)
    if isinstance(data, list | tuple) and _are_paths(data, strings_are_texts):
        return [str(os.fspath(path)) for path in data]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        file = _write(data, Path(scratch))
        return [str(file.replace(folder.absolute() / f"in-memory-{digest(file)[:24]}{file.suffix}"))]


def _are_paths(items: Sequence[Any], strings_are_texts: bool) -> bool:
    """Strings are paths if at least half of them look it, so that one misspelt name is no text."""
    if not items or any(isinstance(item, os.PathLike) for item in items):
        require(all(isinstance(item, str | os.PathLike) for item in items), f"The data mixes kinds. {_KINDS}")
        return True
    if strings_are_texts or not all(isinstance(item, str) for item in items):
        return False
    sample = items[:100]
    return 2 * sum(map(_looks_like_path, sample)) >= len(sample)


def _looks_like_path(text: str) -> bool:
    name = os.path.expanduser(re.sub(r"\A\w[\w.-]*=", "", text))  # noqa: PTH111
    if "\0" in name or len(name) > 4096:
        return False
    if re.fullmatch(rf"(?i)(s3|gs)://.*|[^\s:]*([/*][^\s:]*|\.({_EXTENSIONS}))", name):
        return True
    return os.path.exists(name) or ("*" in name and any(glob.iglob(name, recursive=True)))  # noqa: PTH110, PTH207


def _write(data: Any, folder: Path) -> Path:
    import pyarrow as pa

    is_frame = (
        hasattr(data, "columns") or hasattr(data, "column_names") or isinstance(data, pa.RecordBatchReader)
    )
    if isinstance(data, Mapping):
        data = _from_columns(data)
    elif is_frame:
        try:
            return _write_arrow(data, folder / "data.arrow")
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            require(hasattr(data, "iloc"), f"This {type(data).__name__} cannot be read ({error}). {_KINDS}")
            data = (
                data.astype(object).where(data.notna(), None).to_dict("records")
            )  # A column of mixed types.
    elif isinstance(data, pa.Array | pa.ChunkedArray):
        data = data.to_pylist()
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise InputError(f"The data is of type {type(data).__name__}. {_KINDS}")
    file = folder / "data.jsonl"
    with file.open("w") as lines:
        lines.writelines(map(_line, data, range(sys.maxsize)))
    require(file.stat().st_size, "The data has no records.")
    return file


def _from_columns(columns: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    splits = [repr(name) for name, value in columns.items() if hasattr(value, "column_names")]
    require(not splits, f"The data has the splits {', '.join(splits)}. Give one of them.")
    lengths = {len(x) if hasattr(x, "__len__") and not isinstance(x, str) else None for x in columns.values()}
    require(
        len(lengths) == 1 and None not in lengths,
        "A dict of data needs a list for each column, all of one length. Put a single record in a list.",
    )
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _write_arrow(data: Any, file: Path) -> Path:
    import pyarrow as pa

    if hasattr(data, "with_format"):  # A Dataset, whose own table may hold rows that it has dropped.
        schema = data.features.arrow_schema
        parts = data.with_format("arrow").iter(4096)
    else:
        table = pa.table(data)
        # A frame that was shuffled or filtered brings its unnamed index.
        table = table.select(
            [n for n, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
        )
        schema = table.schema
        parts = [table]
    rows = 0
    with pa.ipc.new_stream(file, schema) as writer:
        for part in parts:
            writer.write_table(part.select(schema.names).cast(schema), max_chunksize=4096)
            rows += len(part)
    require(rows, "The data has no records.")
    return file


def _line(record: Any, number: int) -> str:
    if record is None or isinstance(record, str | float):
        record = {"text": "" if record is None or record != record else record}  # NaN marks a missing one.
    if not isinstance(record, Mapping):
        raise InputError(
            f"data[{number}] is of type {type(record).__name__}. Make each record a text or a dict."
        )
    return json.dumps({str(name): value for name, value in record.items()}, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
