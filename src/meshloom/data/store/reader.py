"""The token store: text that was tokenised once, in shards that are memory-mapped or read by range."""

import bisect
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.hashing import Ints
from meshloom.data.store.manifest import BOOLEAN, MANIFEST, Shard, read_manifest
from meshloom.data.store.shards import Checksums, LocalShard, Mappings, RemoteShard
from meshloom.errors import require
from meshloom.storage.cached_files import cached_file
from meshloom.storage.checked import CheckedArray
from meshloom.storage.checksums import fingerprint
from meshloom.storage.page_cache import PARALLEL_REQUESTS, PageCache
from meshloom.storage.paths import is_remote

Restore = Callable[[Shard], None]


def is_store(path: Path) -> bool:
    return path.is_dir() and (path / MANIFEST).is_file()


class Store:
    """The shards of one or more prepared folders, read as one run of tokens.

    A damaged shard is an error, unless `restorers` has a way to write those of its folder again.
    """

    def __init__(
        self, *folders: Path, cache: Path | None = None, restorers: Mapping[Path, Restore] | None = None
    ) -> None:
        manifests = [read_manifest(folder) for folder in folders]
        self.folders = folders
        self.kind = manifests[0].kind
        self.tokenizer = manifests[0].tokenizer
        self.is_remote = any(map(is_remote, folders))
        self._cache = cache
        self._mappings = Mappings()
        self._pages = PageCache()
        weakref.finalize(self, self._pages.close)
        self._files: list[LocalShard | RemoteShard] = []
        for folder, manifest in zip(folders, manifests, strict=True):
            for key in ("kind", "tokenizer"):
                require(
                    getattr(manifest, key) == getattr(self, key),
                    f"{folder} and {folders[0]} differ in their {key}. Prepare them together.",
                )
            restore = (restorers or {}).get(folder)
            self._files += [self._open(folder, shard, restore) for shard in manifest.shards]
        self.shards = [shard for manifest in manifests for shard in manifest.shards]
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self._starts[-1]
        self.documents = sum(shard.documents for shard in self.shards)
        self.fingerprint = fingerprint([shard.sha256 for shard in self.shards])

    def read(self, column: str, start: int, stop: int) -> NDArray[Any]:
        """A column's entries for the tokens from `start` up to `stop`."""
        shard = bisect.bisect_right(self._starts, start) - 1
        first, end = self._starts[shard : shard + 2]
        values = self._read(shard, column, start - first, min(stop, end) - first)
        return values if stop <= end else np.concatenate([values, self.read(column, end, stop)])

    def read_ahead(self, column: str, starts: Ints, stops: Ints) -> None:
        """Start to fetch what `read` will be asked for."""
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            last = min(bisect.bisect_left(self._starts, stop), len(self.shards))
            for shard in range(bisect.bisect_right(self._starts, start) - 1, last):
                first, end = self._starts[shard : shard + 2]
                self._read_ahead(shard, column, max(start, first) - first, min(stop, end) - first)

    def document_bounds(self, *, along_with: Sequence[str] = ()) -> Iterator[tuple[Ints, Ints]]:
        """The first token of every document and the token after its last, a shard's worth at a time.

        `along_with` are the columns that the caller reads as it goes.
        """
        starts = np.zeros(0, np.int64)
        asked = 0
        for index, shard in enumerate(self.shards):
            while asked < min(index + PARALLEL_REQUESTS, len(self.shards)):
                for column in ("documents", *along_with):
                    self._read_ahead(asked, column, 0, self.shards[asked].entries(column))
                asked += 1
            offsets = self._read(index, "documents", 0, shard.documents).astype(np.int64)
            starts = np.concatenate([starts[-1:], self._starts[index] + offsets])
            if len(starts) > 1:
                yield starts[:-1], starts[1:]
        yield starts[-1:], np.array([self.tokens])

    def _open(self, folder: Path, shard: Shard, restore: Restore | None) -> LocalShard | RemoteShard:
        path = folder / shard.file
        checksums = Checksums(shard, self._cache)
        if is_remote(path):
            return RemoteShard(path, checksums, self._pages, size=shard.bytes)
        return LocalShard(
            path, checksums, self._mappings, restore=restore and functools.partial(restore, shard)
        )

    def _read(self, shard: int, column: str, start: int, stop: int) -> NDArray[Any]:
        content = self._files[shard].read(*self.shards[shard].byte_range(column, start, stop))
        dtype, _ = self.shards[shard].columns[column]
        if dtype == BOOLEAN:
            first_bit = start % 8
            return np.unpackbits(content)[first_bit : first_bit + stop - start].view(bool)
        return content.view(dtype)

    def _read_ahead(self, shard: int, column: str, start: int, stop: int) -> None:
        self._files[shard].read_ahead(*self.shards[shard].byte_range(column, start, stop))


def stored_table(path: Path, *, width: int, build: Callable[[], Iterator[Ints]]) -> CheckedArray:
    """A table of integers in the cache, which is written from blocks of rows unless it is there and sound."""
    file = cached_file(path, lambda file: file.writelines(rows.astype("<i8").tobytes() for rows in build()))
    return CheckedArray(file, "<i8", (width,))
