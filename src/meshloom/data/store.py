"""The token store: text that was tokenised once, in shards that are memory-mapped or read by range.

A shard is a file of columns, one after another. `documents` holds the offset of each document that starts in
the shard, and every other column has one entry for each token. A document may run on into the next shard.
"""

import bisect
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.hashing import Ints
from meshloom.errors import InputError, require
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import open_atomically, write_atomically
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import file_sizes, is_remote, read_range

FORMAT = 1
MANIFEST = "store.json"
PAGE = 256 << 10  # A store on object storage is read in pages, each about a block of the order.
_CACHED_PAGES = 8192

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Shard:
    file: str
    bytes: int
    sha256: str
    tokens: int
    documents: int
    columns: dict[str, tuple[str, int]]
    """Each column's dtype and first byte. Booleans are packed eight to a byte."""


def write_shard(path: Path, columns: Columns) -> Shard:
    content = bytearray()
    offsets = {}
    for name, values in columns.items():
        offsets[name] = (values.dtype.str, len(content))
        content += (np.packbits(values) if values.dtype == bool else values).tobytes()
        content += bytes(-len(content) % 8)
    write_atomically(path, bytes(content))
    return Shard(
        file=path.name,
        bytes=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
        tokens=len(columns["tokens"]),
        documents=len(columns["documents"]),
        columns=offsets,
    )


def write_manifest(folder: Path, shards: Sequence[Shard], *, kind: str, tokenizer: str) -> None:
    """Written last: a folder is a store once it has this file."""
    manifest = {"format": FORMAT, "kind": kind, "tokenizer": tokenizer, "shards": [asdict(s) for s in shards]}
    write_atomically(folder / MANIFEST, json.dumps(manifest) + "\n")


def is_store(path: Path) -> bool:
    return path.is_dir() and (path / MANIFEST).is_file()


class Store:
    """The shards of one or more prepared folders, read as one run of tokens."""

    def __init__(self, *folders: Path) -> None:
        manifests = [_read_manifest(folder) for folder in folders]
        self.folders = folders
        self.kind: str = manifests[0]["kind"]
        self.tokenizer: str = manifests[0]["tokenizer"]
        self._paths: list[Path] = []
        for folder, manifest in zip(folders, manifests, strict=True):
            for key in ("kind", "tokenizer"):
                require(
                    manifest[key] == manifests[0][key],
                    f"{folder} and {folders[0]} differ in their {key}. Prepare them together.",
                )
            self._paths += [folder / shard.file for shard in manifest["shards"]]
        self.shards: list[Shard] = [shard for manifest in manifests for shard in manifest["shards"]]
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self._starts[-1]
        self.documents = sum(shard.documents for shard in self.shards)
        self.fingerprint = fingerprint([shard.sha256 for shard in self.shards])
        self._page = functools.lru_cache(_CACHED_PAGES)(self._fetch)
        self._mapped = functools.lru_cache(256)(self._map)  # Each mapping holds a file descriptor.

    def read(self, column: str, start: int, stop: int) -> NDArray[Any]:
        """A column's entries for the tokens from `start` up to `stop`."""
        shard = bisect.bisect_right(self._starts, start) - 1
        first, end = self._starts[shard : shard + 2]
        values = self._read(shard, column, start - first, min(stop, end) - first)
        return values if stop <= end else np.concatenate([values, self.read(column, end, stop)])

    def document_bounds(self) -> Iterator[tuple[Ints, Ints]]:
        """The first token of every document and the token after its last, a shard's worth at a time."""
        starts = np.zeros(0, np.int64)
        for index, shard in enumerate(self.shards):
            offsets = self._read(index, "documents", 0, shard.documents).astype(np.int64)
            starts = np.concatenate([starts[-1:], self._starts[index] + offsets])
            if len(starts) > 1:
                yield starts[:-1], starts[1:]
        yield starts[-1:], np.array([self.tokens])

    def _read(self, shard: int, column: str, start: int, stop: int) -> NDArray[Any]:
        name, offset = self.shards[shard].columns[column]
        dtype = np.dtype(name)
        if dtype == np.bool_:
            bits = np.unpackbits(self._bytes(shard, offset + start // 8, offset + (stop + 7) // 8))
            first_bit = start % 8
            return bits[first_bit : first_bit + stop - start].view(bool)
        return self._bytes(shard, offset + start * dtype.itemsize, offset + stop * dtype.itemsize).view(dtype)

    def _bytes(self, shard: int, start: int, stop: int) -> NDArray[np.uint8]:
        if not is_remote(self._paths[shard]):
            return self._mapped(shard)[start:stop]
        pages = range(start // PAGE, -(-stop // PAGE))
        parts = [self._page(shard, n)[max(start - n * PAGE, 0) : stop - n * PAGE] for n in pages]
        return np.frombuffer(b"".join(parts), np.uint8)

    def _map(self, shard: int) -> NDArray[np.uint8]:
        return np.asarray(np.memmap(self._paths[shard], np.uint8, "r"))

    def _fetch(self, shard: int, page: int) -> bytes:
        return read_range(self._paths[shard], page * PAGE, min((page + 1) * PAGE, self.shards[shard].bytes))


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json_object(folder / MANIFEST)
    require(
        manifest.get("format") == FORMAT,
        f"{folder}: a store of format {manifest.get('format')}, where {FORMAT} is known. Upgrade meshloom.",
    )
    fix = "Delete the folder, and prepare or copy it again."
    try:
        shards = [Shard(**shard) for shard in manifest["shards"]]
        manifest = {"kind": manifest["kind"], "tokenizer": manifest["tokenizer"], "shards": shards}
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST}: not a store's manifest ({error!r}). {fix}") from None
    sizes = file_sizes(folder)
    for shard in shards:
        require(sizes.get(shard.file) == shard.bytes, f"{folder / shard.file}: missing or cut short. {fix}")
    return manifest


def stored_table(path: Path, *, width: int, build: Callable[[], Iterator[Ints]]) -> Ints:
    """A memory-mapped table of integers, which is written from blocks of rows if it is not there yet."""
    if not path.exists():
        with open_atomically(path) as file:
            for rows in build():
                file.write(rows.astype("<i8").tobytes())
    return np.asarray(np.memmap(path, "<i8", "r")).reshape(-1, width)
