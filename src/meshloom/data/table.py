"""A table: records from any source, as batches of Arrow that are in the cache or in memory."""

import bisect
import contextlib
import copy
import datetime
import decimal
import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

import msgpack
import numpy as np

from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Row
from meshloom.readers.tables import TableFile
from meshloom.storage.cache import Entry, cached
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import expand, require_data

_BATCH_ROWS = 4096
_BATCH_BYTES = 1 << 24
_SCALARS = {str, int, float, bool, bytes, datetime.date, datetime.datetime, decimal.Decimal}


def read_rows(patterns: Sequence[str], config: ReaderConfig) -> Iterator[Row]:
    require_data(patterns)
    return itertools.chain.from_iterable(TableFile(path, config).rows() for path in expand(patterns))


class Table(Sequence[Row]):
    """It holds one batch of rows in memory at a time."""

    def __init__(self, entry: Entry, *, key: str | None = None, first_number: int = 0) -> None:
        self.key = key
        """Stands for these records in the cache, if they are there."""
        self.source = ""
        """A hash of its files' content."""
        self._entry = entry
        self._first_number = first_number
        self._offsets, self._starts = entry.facts["offsets"], entry.facts["starts"]
        self._chosen: Sequence[int] | np.ndarray = range(self._starts[-1])
        self._batch = functools.lru_cache(1)(functools.partial(_read_batch, entry, first_number))

    @classmethod
    def of(cls, rows: Iterable[Row], *, first_number: int = 0) -> Self:
        entry = Entry()
        _write(entry, rows)
        return cls(entry, first_number=first_number)

    @classmethod
    def read(cls, patterns: Sequence[str], config: ReaderConfig) -> Self:
        return cls.of(read_rows(patterns, config))

    @classmethod
    def cached(cls, rows: Callable[[], Iterable[Row]], *, cache: Path | None, key: Any, source: str) -> Self:
        key = fingerprint(key, source)
        table = cls(cached(cache, key, lambda entry: _write(entry, rows())), key=key if cache else None)
        table.source = source
        return table

    def only(self, indices: range | np.ndarray) -> Self:
        """Some of its rows, in order. Each keeps its number."""
        part = copy.copy(self)
        if isinstance(indices, range):
            part._chosen = self._chosen[indices.start : indices.stop]
            name = str(indices)
        else:
            chosen = self._chosen
            part._chosen = indices + chosen.start if isinstance(chosen, range) else np.take(chosen, indices)
            name = hashlib.sha256(indices.astype(np.int64, copy=False).data).hexdigest()
        part.key = self.key and fingerprint(self.key, name)
        return part

    @property
    def numbers(self) -> np.ndarray:
        return np.asarray(self._chosen) + self._first_number

    def numbered(self, number: int) -> Row:
        """The row with this `Row.number`."""
        return self._at(number - self._first_number)

    def first_of_each_kind(self, count: int = 200) -> Iterator[list[Row]]:
        """The first few rows of each file that has other columns than the one before."""
        return (self._batch(batch)[:count] for batch in self._entry.facts["new_columns"])

    def __len__(self) -> int:
        return len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(self._at, self._chosen[index]))
        return self._at(self._chosen[index])

    def __iter__(self) -> Iterator[Row]:
        for batch, (start, stop) in enumerate(itertools.pairwise(self._starts)):
            first, last = (bisect.bisect_left(self._chosen, edge) for edge in (start, stop))
            if first < last:
                rows = self._batch(batch)
                yield from map(rows.__getitem__, (np.asarray(self._chosen[first:last]) - start).tolist())

    def _at(self, position: int) -> Row:
        batch = bisect.bisect_right(self._starts, position) - 1
        return self._batch(batch)[position - self._starts[batch]]


def _write(entry: Entry, rows: Iterable[Row]) -> None:
    offsets = [0]
    starts = [0]
    new_columns = []
    for _, of_one_kind in itertools.groupby(rows, lambda row: (row.columns, row.class_names)):
        new_columns.append(len(starts) - 1)
        while batch := take_rows(of_one_kind, rows=_BATCH_ROWS, size=_BATCH_BYTES):
            try:
                encoded = _to_arrow(batch)
            except ValueError as error:
                raise batch[0].error(
                    f"a record from here on cannot be stored ({error}). Simplify it."
                ) from None
            entry.append("batches", encoded)
            offsets.append(offsets[-1] + len(encoded))
            starts.append(starts[-1] + len(batch))
    entry.facts = {"offsets": offsets, "starts": starts, "new_columns": new_columns[:100]}


def take_rows(source: Iterator[Row], *, rows: int, size: int) -> list[Row]:
    """The next `rows`, or fewer if those have about `size` bytes."""
    taken = []
    for row in itertools.islice(source, rows):
        taken.append(row)
        size -= sum(map(sys.getsizeof, row.fields.values()))
        if size < 0:
            break
    return taken


def _to_arrow(rows: Sequence[Row]) -> Any:
    """Each batch has its own schema, as JSON's records need not agree on their fields or types."""
    import pyarrow as pa  # Running text need not wait for it.

    names = list(rows[0].fields)
    is_regular = all(list(row.fields) == names for row in rows)
    fields = zip(*(row.fields.values() for row in rows), strict=True) if is_regular else []
    irregular = [None if is_regular else row.fields for row in rows]
    locations, word_lines, payloads = zip(
        *((x.location, x.word_lines or None, x.payload) for x in rows), strict=True
    )
    arrays = [_to_array(values) for values in (locations, word_lines, payloads, irregular, *fields)]
    header = {"columns": rows[0].columns, "class_names": rows[0].class_names, "names": names}
    kinds = [kind for kind, _ in arrays]
    batch = pa.record_batch([array for _, array in arrays], names=kinds, metadata={"header": _pack(header)})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _to_array(values: Sequence[Any]) -> tuple[str, Any]:
    """Values that are not of one plain type are packed, since Arrow would convert or refuse them."""
    import pyarrow as pa

    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 and kinds <= _SCALARS:
        with contextlib.suppress(OverflowError, ValueError):
            return "plain", pa.array(values)
    return "packed", pa.array(map(_pack, values), pa.large_binary(), size=len(values))


def _read_batch(entry: Entry, first_number: int, number: int) -> list[Row]:
    import pyarrow as pa

    start, stop = entry.facts["offsets"][number : number + 2]
    options = pa.ipc.IpcReadOptions(use_threads=False)
    batch = pa.ipc.open_stream(entry.read("batches", start, stop), options=options).read_next_batch()
    header = _unpack(batch.schema.metadata[b"header"])
    locations, word_lines, payloads, records, *fields = (
        array.to_pylist() if kind == "plain" else list(map(_unpack, array.to_pylist()))
        for kind, array in zip(batch.schema.names, batch.columns, strict=True)
    )
    if fields:
        records = [dict(zip(header["names"], values, strict=True)) for values in zip(*fields, strict=True)]
    columns = tuple(header["columns"])
    numbers = itertools.count(first_number + entry.facts["starts"][number])
    return [
        Row(location, record or {}, columns, header["class_names"], number, lines or (), payload)
        for location, record, number, lines, payload in zip(
            locations, records, numbers, word_lines, payloads, strict=False
        )
    ]


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, default=str, unicode_errors="surrogatepass")


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, unicode_errors="surrogatepass", strict_map_key=False)
