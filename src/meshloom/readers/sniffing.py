"""What a file's first bytes and its name say about it."""

import re
from pathlib import Path

from meshloom.errors import InputError, require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.encoding import marked_encoding
from meshloom.readers.tfrecord import starts_with_record
from meshloom.storage.files import open_bytes

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"%PDF-": "a PDF",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh\d1AY&SY": "bzip2",
    rb"\xfd7zXZ": "xz",
    rb"(?s).{257}ustar(\0| {2}\0)": "a tar archive",
}


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        head = file.read(8192)
    require(head, f"{path}: the file is empty. Remove it from the data, or write it again.")
    return head


def suffix(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def is_tfrecord(path: Path, head: bytes) -> bool:
    # The name counts too, so that a file with a damaged first header is reported as such.
    return starts_with_record(head) or bool(re.fullmatch(r"tf_?records?(-\d+-of-\d+)?", suffix(path)))


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def refuse_binary(path: Path, head: bytes, reading: ReaderConfig) -> None:
    fix = "Give plain text, CSV, TSV, JSON, Parquet or TFRecords, with or without gzip."
    for magic, kind in _OTHER_FORMATS.items():
        require(not re.match(magic, head), f"{path}: this binary file is {kind}, not text. {fix}")
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x19]", head))
    if not (reading.encoding or marked_encoding(head)) and (b"\0" in head or controls > 2 + len(head) // 50):
        raise InputError(
            f"{path}: this is a binary file, not text. {fix} "
            "If it is UTF-16 without a byte-order mark, use --set data.encoding=utf-16-le."
        )
