"""A compressed file reads like the plain one, and a damaged one is an error."""

import bz2
import gzip
import io
import lzma
import random
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from upath import UPath

from meshloom import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.formats.tfrecord import TfRecords, frame
from meshloom.readers.tables import TableFile
from meshloom.storage.files import open_bytes, suffix

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1}),
}
TEXT = bytes(random.Random(0).choices(b"abc \n", k=300))
each_codec = pytest.mark.parametrize("codec", COMPRESS)


def read(path, content):
    path.write_bytes(content)
    with open_bytes(path) as file:
        return file.read()


@each_codec
@pytest.mark.parametrize("name", ["data", "data.txt", "data.gz", "data.zst"])
def test_every_member_is_read_whatever_the_file_is_called(tmp_path, monkeypatch, codec, name):
    monkeypatch.delattr(subprocess, "Popen")
    members = [b"", TEXT, b"", b"the end"]
    assert read(tmp_path / name, b"".join(map(COMPRESS[codec], members))) == b"".join(members)


@each_codec
def test_a_file_object_of_fsspec_is_decompressed(codec):
    assert read(UPath(f"memory://compression/{codec}"), COMPRESS[codec](TEXT)) == TEXT


def test_zstd_may_start_with_a_skippable_frame_and_have_a_long_window(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = compressor.compress(TEXT) + compressor.flush()
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"  # As pzstd writes.
    assert read(tmp_path / "data", skippable + content) == TEXT


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"BZh is how bzip2 starts.\n"),
        ("a.txt", b"BZh9 and more.\n"),
        ("unpacked by a browser.gz", TEXT),
        ("starts as gzip.tfrecord", frame(bytes(0x8B1F))),
        ("starts as bzip2.tfrecord", frame(bytes(0x685A42))),
    ],
    ids=lambda value: value[:20],
)
def test_a_plain_file_that_resembles_a_compressed_one_is_read_as_it_is(tmp_path, name, content):
    assert read(tmp_path / name, content) == content


@each_codec
def test_a_cut_inside_any_member_is_an_error(tmp_path, codec):
    member = COMPRESS[codec](TEXT)
    for size in set(range(10, 2 * len(member))) - {len(member)}:
        with pytest.raises(InputError, match=f"data: the {codec} data is truncated or corrupt before byte"):
            read(tmp_path / "data", (member * 2)[:size])


@each_codec
def test_a_changed_byte_in_any_member_never_changes_the_text_silently(tmp_path, codec):
    whole = COMPRESS[codec](TEXT) * 2
    for index in range(10, len(whole)):
        damaged = bytearray(whole)
        damaged[index] ^= 0x10
        try:
            outcome = read(tmp_path / "data", damaged)
        except InputError as error:
            outcome = str(error)
        assert outcome == TEXT * 2 or f"the {codec} data is truncated or corrupt" in str(outcome), index


@each_codec
def test_parquet_and_tfrecords_are_read_inside_a_compressed_file(tmp_path, codec):
    path = tmp_path / "data"
    records = [{"text": f"row {number}"} for number in range(3000)]
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), parquet, row_group_size=1000)
    path.write_bytes(COMPRESS[codec](parquet.getvalue()))
    assert [row.fields for row in TableFile(path, ReaderConfig()).rows()] == records

    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"the {codec} data is truncated"):
        list(TableFile(path, ReaderConfig()).rows())

    path.write_bytes(COMPRESS[codec](frame(b"one") + frame(TEXT)))
    assert [record.payload for record in TfRecords(path).records()] == [b"one", TEXT]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.bz2", "a.b.csv.xz", "A.CSV.ZST"])
def test_the_extension_is_the_one_before_the_compression(name):
    assert suffix(Path(name)) == "csv"
