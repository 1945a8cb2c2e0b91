"""Bare zlib streams, which TensorFlow writes for TFRecords with the compression type ZLIB."""

import io
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from meshloom.errors import InputError

_CHUNK = 1 << 16


def inflated_start(head: bytes, size: int) -> bytes:
    """Up to `size` bytes of what a file's first bytes hold, or none if they are not zlib."""
    try:
        return zlib.decompressobj().decompress(head, size)
    except zlib.error:
        return b""


class ZlibReader(io.RawIOBase):
    """Of one stream, or of several that were joined. Python has such readers only for the other formats."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._stream = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            unread = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            compressed = unread or self._file.read(_CHUNK)
            if self._stream.eof:
                if not compressed:
                    return 0
                self._stream = zlib.decompressobj()
            try:
                inflated = self._stream.decompress(compressed, len(buffer))
            except zlib.error as error:
                raise self._damaged(str(error)) from None
            if inflated:
                buffer[: len(inflated)] = inflated
                return len(inflated)
            if not compressed and not self._stream.eof:
                raise self._damaged("the stream does not end")

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}: the zlib data is truncated or corrupt before byte {self._file.tell():,} "
            f"({cause}). Copy or write the file again."
        )
