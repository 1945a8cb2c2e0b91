"""Text keeps its characters in every encoding that is detected, and detecting one reads little."""

import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshloom import InputError
from meshloom.data.config import DataConfig
from meshloom.data.corpus import Files
from meshloom.readers import text as text_files
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import recognise
from meshloom.readers.tables import TableFile
from meshloom.readers.text import read_lines

MEGABYTE = ("x" * 1023 + "\n") * 1024
WESTERN = [
    "café",
    "€5",
    "it’s",
    "“Hi”",
    "¿Qué? São João, Þórður, Œuvre",
    "JOSÉ’S\ndéjà vu",  # In Windows-1252, the first two non-ASCII bytes are also valid UTF-8.
    "GIF89a is a format, voilà",
    "\x1b[1mcafé",
    '<?xml version="1.0" encoding="koi8-r"?> café',
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.txt"


def read(path, content, encoding=None):
    path.write_bytes(content)
    return "".join(line for _, line in read_lines(path, encoding, end="\n"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", WESTERN)
def test_a_tiny_file_keeps_its_text_and_only_windows_1252_gets_a_notice(path, caplog, text, encoding):
    assert read(path, text.encode(encoding)) == text
    assert bool(caplog.records) == (encoding == "cp1252")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.integers(3, 9))
def test_valid_utf_8_is_never_misread_wherever_a_chunk_ends(tmp_path_factory, text, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_CHUNK", chunk)
        assert read(tmp_path_factory.getbasetemp() / "any.txt", text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_after_megabytes_of_ascii(path, caplog, encoding):
    text = (MEGABYTE * 3)[:-1] + "€ and é\n"  # In UTF-8, the euro sign lies across two chunks.
    assert read(path, text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9\n" + "déjà vu".encode(), r"a.txt:1: byte 3 \(0xe9\) is not valid UTF-8"),
        (MEGABYTE.encode() * 3 + "é\n".encode() + b"\xe9", r"a.txt:3074: byte 3,145,731 \(0xe9\)"),
        (b"\xef\xbb\xbfok\ncaf\xe9\n", r"a.txt:2: byte 9 \(0xe9\) is not valid UTF-8"),
        ("こんにちは、世界。".encode("shift-jis"), r"neither UTF-8 nor Windows-1252.*data\.encoding"),
        (b"caf\xe9\n" + b"ascii\n" * 600_000 + "naïve\n".encode() * 9, "UTF-8 after line .* but not before"),
    ],
    ids=["before any valid one", "late", "after a mark", "Shift JIS", "long before any valid one"],
)
def test_a_broken_byte_is_an_error_with_its_line_and_offset(path, content, message):
    with pytest.raises(InputError, match=message):
        read(path, content)


def test_a_mark_overrides_a_named_encoding_which_overrides_detection(path, caplog):
    assert read(path, "é".encode("utf-16"), "latin-1") == "é"
    assert read(path, "é".encode(), "latin-1") == "Ã©"
    assert not caplog.records


def test_a_mark_is_never_text(path, caplog):
    assert read(path, b"\xff\xfe") == ""
    assert read(path, b"a\n" + "b".encode("utf-8-sig")) == "a\nb"
    assert not caplog.records


def test_the_notice_comes_once_however_often_the_file_is_read(path, caplog):
    path.write_bytes("café\n".encode("cp1252"))
    list(recognise(path, ReaderConfig()).passages())
    [notice] = caplog.messages
    assert "read as Windows-1252, which gives 'café" in notice
    assert "data.encoding" in notice


@pytest.mark.parametrize(
    ("name", "start", "limit"),
    [
        ("paragraphs.txt", "a\n\nb\n", 3),
        ("a.jsonl", "", 2),
        ("a.csv", "", 3),
        ("lines.txt", "", 20),  # The search for a blank line gives up after 16 million characters.
    ],
)
def test_recognising_an_ascii_file_reads_a_bounded_part(tmp_path, monkeypatch, name, start, limit):
    (tmp_path / name).write_text(start + MEGABYTE * 40)
    sizes = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            content = super().read(size)
            sizes.append(len(content))
            return content

    monkeypatch.setattr(Path, "open", lambda path, mode: Counted(path))
    recognise(tmp_path / name, ReaderConfig())
    assert 0 < sum(sizes) < limit << 20
    sizes.clear()
    assert TableFile(tmp_path / name, ReaderConfig()).format
    assert 0 < sum(sizes) < 2 << 20


@pytest.mark.parametrize(
    ("name", "verbatim", "released"),
    [
        ("a.txt", False, "2aaefd389a825c31397db358"),
        ("a.txt", True, "95ddcb94a5265e00e42ec544"),
        ("a.jsonl", False, "658f95350e30a7101f340709"),
    ],
)
def test_a_store_that_is_in_the_cache_keeps_its_key(tmp_path, name, verbatim, released):
    (tmp_path / name).write_bytes('{"text": "é"}\n'.encode() if name == "a.jsonl" else b"text\na b\n")
    assert (
        Files([str(tmp_path / name)], DataConfig(verbatim=verbatim), cache=tmp_path).fingerprint == released
    )
