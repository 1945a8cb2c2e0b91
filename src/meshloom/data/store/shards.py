"""Reading a shard's bytes, from a disk or an object store, with each page checked before it is used.

A page that has no checksum, or fails it, is settled by the hash of the whole shard.
"""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.store.manifest import FIX, Shard
from meshloom.errors import InputError
from meshloom.storage.checked import bytes_of, is_intact, mapped, page_checksums, pages_of
from meshloom.storage.page_cache import PageCache
from meshloom.storage.paths import read_range_async

Bytes = NDArray[np.uint8]

_MAPPED_SHARDS = 256  # Each mapping holds a file descriptor.


class Checksums:
    """Those of a shard's pages. If the manifest has none, they are worked out once and kept in `cache`."""

    def __init__(self, shard: Shard, cache: Path | None) -> None:
        self._shard = shard
        self._kept = cache and cache / "checksums" / shard.sha256

    @functools.cached_property
    def known(self) -> bytes:
        if not self._shard.page_checksums and self._kept:
            with contextlib.suppress(OSError):
                return self._kept.read_bytes()
        return bytes.fromhex(self._shard.page_checksums)

    def accept(self, whole: Any) -> bool:
        """Whether this is the shard. If so, its pages' checksums are known from now on."""
        if hashlib.sha256(whole).hexdigest() != self._shard.sha256:
            return False
        self.known = page_checksums(whole)
        if not self._shard.page_checksums and self._kept:
            with contextlib.suppress(OSError):  # They only save time, and wrong ones only cost it.
                self._kept.parent.mkdir(parents=True, exist_ok=True)
                self._kept.write_bytes(self.known)
        return True


class Mappings:
    """The shards that were last read."""

    def __init__(self) -> None:
        self.of = functools.lru_cache(_MAPPED_SHARDS)(mapped)


class LocalShard:
    def __init__(
        self, path: Path, checksums: Checksums, mappings: Mappings, *, restore: Callable[[], None] | None
    ) -> None:
        """`restore` writes a damaged shard again."""
        self._path = path
        self._checksums = checksums
        self._mappings = mappings
        self._restore = restore
        self._checked = 0  # A bit for each page.

    def read(self, start: int, stop: int) -> Bytes:
        for page in pages_of(start, stop):
            if not self._checked >> page & 1:
                self._check(page)
                self._checked |= 1 << page
        return self._mappings.of(self._path)[start:stop]

    def read_ahead(self, start: int, stop: int) -> None:
        """A disk answers soon enough."""

    def _check(self, page: int) -> None:
        content = self._mappings.of(self._path)
        if is_intact(content[bytes_of(page)], page, self._checksums.known) or self._checksums.accept(content):
            return
        if self._restore:
            self._restore()
        self._mappings.of.cache_clear()
        if not self._checksums.accept(self._mappings.of(self._path)):
            raise _damaged(self._path)


class RemoteShard:
    def __init__(self, path: Path, checksums: Checksums, pages: PageCache, *, size: int) -> None:
        self.path = path
        self._checksums = checksums
        self._pages = pages
        self._size = size
        self._reading_whole = asyncio.Lock()

    def read(self, start: int, stop: int) -> Bytes:
        pages = pages_of(start, stop)
        parts = []
        for page, content in zip(pages, self._pages.read(self, pages), strict=True):
            first = bytes_of(page).start
            parts.append(content[max(start - first, 0) : stop - first])
        return np.frombuffer(b"".join(parts), np.uint8)

    def read_ahead(self, start: int, stop: int) -> None:
        self._pages.read_ahead(self, pages_of(start, stop))

    async def fetch(self, page: int) -> bytes:
        span = bytes_of(page)
        if not self._checksums.known:
            async with self._reading_whole:  # Once, however many of its pages are wanted together.
                if not self._checksums.known:
                    return (await self._fetch_whole())[span]
        content = await read_range_async(self.path, span.start, min(span.stop, self._size))
        if is_intact(content, page, self._checksums.known):
            return content
        return (await self._fetch_whole())[span]  # The damage may have happened on the way.

    async def _fetch_whole(self) -> bytes:
        whole = await read_range_async(self.path, 0, self._size)
        if not self._checksums.accept(whole):
            raise _damaged(self.path)
        return whole


def _damaged(path: Path) -> InputError:
    return InputError(f"{path}: damaged, as its bytes do not have the checksum in store.json. {FIX}")
