"""Work on tables that is done once: its arrays, its small results and its notices, kept under a key."""

import contextlib
import functools
import hashlib
import json
import logging
import mmap
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import DTypeLike

from meshloom.notices import held_notices
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import sync, write_atomically

_RECORD = "entry.json"
_BLOCK = 1 << 24


class Entry:
    """Flat arrays that are appended to and then read. In a folder they are memory-mapped."""

    def __init__(self, folder: Path | None = None) -> None:
        self.facts: dict[str, Any] = {}
        """Anything that JSON can hold."""
        self._folder = folder
        self._contents: dict[str, Any] = defaultdict(bytearray)

    def append(self, name: str, content: Any) -> None:
        if self._folder is None:
            self._contents[name] += memoryview(content).tobytes()
        else:
            with (self._folder / name).open("ab") as file:
                file.write(content)

    def array(self, name: str, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._content(name), dtype)

    def read(self, name: str, start: int, stop: int) -> bytes:
        """A copy, for a pass through more than should stay in memory."""
        content = self._content(name)
        part = bytes(content[start:stop])
        if isinstance(content, mmap.mmap):
            content.madvise(mmap.MADV_DONTNEED)
        return part

    def digest(self, *names: str) -> str:
        digest = hashlib.sha256()
        for name in names:
            for start in range(0, len(self._content(name)), _BLOCK):
                digest.update(self.read(name, start, start + _BLOCK))
        return digest.hexdigest()[:24]

    def _content(self, name: str) -> Any:
        path = self._folder and self._folder / name
        if name not in self._contents and path and path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                self._contents[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._contents[name]


def cached(cache: Path | None, key: Any, fill: Callable[[Entry], None]) -> Entry:
    """The entry that `fill` makes, or made for this key. Its notices are given again each time."""
    if cache is None:
        entry = Entry()
        fill(entry)
        return entry
    folder = cache / "tables" / fingerprint(source_hash(), key)
    if (record := _whole_record(folder)) is None:
        with filelock.FileLock(folder.with_suffix(".lock")):  # One process on a machine does it for all.
            record = _whole_record(folder) or _filled(folder, fill)
    for name, notice in record["notices"]:
        logging.getLogger(name).warning("%s", notice)
    entry = Entry(folder)
    entry.facts = record["facts"]
    return entry


def _whole_record(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        record = json.loads((folder / _RECORD).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in record["sizes"].items()):
            return record
    return None


def _filled(folder: Path, fill: Callable[[Entry], None]) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    entry = Entry(folder)
    try:
        with held_notices() as held:
            fill(entry)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        for each in held:  # They may explain the error.
            logging.getLogger(each.name).warning("%s", each.getMessage())
        raise
    for file in folder.iterdir():
        sync(file)
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    notices = [(each.name, each.getMessage()) for each in held]
    text = json.dumps({"facts": entry.facts, "notices": notices, "sizes": sizes})
    write_atomically(folder / _RECORD, text)
    return json.loads(text)


@functools.cache
def source_hash() -> str:
    """A hash of the library's source, so that no change to it can meet a stale entry."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(os.fsencode(path.relative_to(root)) + path.read_bytes())
    return digest.hexdigest()
