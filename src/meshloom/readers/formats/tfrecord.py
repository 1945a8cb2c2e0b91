"""TFRecord files and the `tf.train.Example` messages in them, without TensorFlow."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from google.protobuf import message

from meshloom.errors import InputError
from meshloom.readers.formats.protobuf import example_class
from meshloom.readers.formats.zlib_streams import ZlibReader, inflated_start
from meshloom.storage.files import open_bytes, suffix

MAX_RECORD = 256 << 20
MAX_EXAMPLE = 16 << 20  # As Python's numbers, it takes some dozen times as much.
_HEADER = struct.Struct("<QI")  # The payload's length, and the checksum of that length.
_FOOTER = struct.Struct("<I")  # The payload's checksum.

Features = dict[str, list[int] | list[float] | list[bytes]]


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as TensorFlow stores it."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def starts_with_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _checksum(head[:8])


def is_tfrecord(path: Path, head: bytes) -> bool:
    # The name counts too, so that a file with a damaged first header is reported as such.
    has_the_name = bool(re.fullmatch(r"tf_?records?(-\d+-of-\d+)?", suffix(path)))
    return starts_with_record(head) or _is_zlib(head) or has_the_name


def _is_zlib(head: bytes) -> bool:
    """By what it holds, since zlib's own header is two bytes that a text or a record may start with."""
    return not starts_with_record(head) and starts_with_record(inflated_start(head, _HEADER.size))


@contextmanager
def _open_records(path: Path) -> Iterator[BinaryIO]:
    with open_bytes(path) as file:
        head = file.read(8192)
    with open_bytes(path) as file:
        yield io.BufferedReader(ZlibReader(file, path)) if _is_zlib(head) else file


def frame(payload: bytes) -> bytes:
    """A payload as one record of a file."""
    length = len(payload).to_bytes(8, "little")
    return _HEADER.pack(len(payload), _checksum(length)) + payload + _FOOTER.pack(_checksum(payload))


@dataclass(frozen=True)
class Record:
    payload: bytes
    path: Path
    number: int
    offset: int

    @property
    def location(self) -> str:
        return f"{self.path}: record {self.number} at byte {self.offset:,}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.location}: {problem}")

    def features(self) -> Features:
        if len(self.payload) > MAX_EXAMPLE:
            raise self.error(f"over the limit of {MAX_EXAMPLE >> 20} MiB for an example. Write shorter ones.")
        try:
            example = example_class().FromString(self.payload)
            entries = {entry.key.decode(): entry.value for entry in example.features.feature}
        except (message.DecodeError, UnicodeDecodeError):
            raise self.error("not a tf.train.Example. Check what wrote this file.") from None
        return {
            name: list(entry.ints.value or entry.floats.value or entry.strings.value)
            for name, entry in sorted(entries.items())
        }

    def fields(self, encoding: str | None) -> dict[str, Any]:
        """As a table has them. A single string is a text, and beside a text, a single number is no list."""
        fields: dict[str, Any] = dict(self.features())
        singles = {name: values[0] for name, values in fields.items() if len(values) == 1}
        if not any(isinstance(value, bytes) for value in singles.values()):
            return fields
        for name, value in singles.items():
            try:
                fields[name] = value.decode(encoding or "utf-8") if isinstance(value, bytes) else value
            except UnicodeError:  # It may be an image, which is a fault only if a task reads it.
                fields[name] = value
        return fields


@dataclass(frozen=True)
class TfRecords:
    path: Path

    def __str__(self) -> str:
        return "TFRecord"

    def records(self) -> Iterator[Record]:
        """Each record, with both of its checksums verified."""
        number = 1
        offset = 0

        def damaged(problem: str) -> InputError:
            return Record(b"", self.path, number, offset).error(f"{problem}. Copy or write the file again.")

        with _open_records(self.path) as file:
            while header := file.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise damaged("truncated inside its header")
                if not starts_with_record(header):
                    raise damaged("corrupt, as the checksum of its length does not match")
                length = _HEADER.unpack(header)[0]
                if length > MAX_RECORD:
                    raise damaged(f"it claims {length:,} bytes, and the limit is {MAX_RECORD:,}")
                payload = file.read(length)
                footer = file.read(_FOOTER.size)
                if len(footer) < _FOOTER.size:
                    raise damaged(f"truncated, with {len(payload):,} of its {length:,} bytes and no checksum")
                if _FOOTER.unpack(footer)[0] != _checksum(payload):
                    raise damaged("corrupt, as the checksum of its data does not match")
                yield Record(payload, self.path, number, offset)
                number += 1
                offset += _HEADER.size + length + _FOOTER.size
