"""Promise 7 on any bytes: each reader gives records or a clear error, in bounded time and memory."""

import bz2
import gzip
import io
import lzma
import resource
import struct
import subprocess
import sys
import time
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshloom.data.table import Table
from meshloom.errors import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import recognise
from meshloom.readers.formats import tfrecord
from meshloom.readers.parallel import read_parallel
from meshloom.readers.tables import TableFile
from meshloom.retrieve.passages import read_passages


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a b", "ü"]}), file)
    return file.getvalue()


def arrow():
    file = io.BytesIO()
    table = pyarrow.table({"text": ["a b", "ü"], "label": [[1], None]})
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def workbook():
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["a", 1]):
        book.active.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


FILES = {
    "a.txt": "One line.\nAnother, déjà.\n\nA second document.\n".encode(),
    "a.csv": b'id,text,label\r\n1,"a, ""b""\nc",yes\r\n2,d,no\r\n',
    "a.tsv": b'id\ttext\ttitle\n1\t"a\tT\n2\tb c\tU\n',
    "a.jsonl": b'{"text": "a", "id": 1}\n{"text": ["b"], "wikipedia_id": "2", "wikipedia_title": "T"}\n',
    "a.json": b'{"data": [{"paragraphs": [{"context": "a", "qas": [{"id": "1", "question": "b"}]}]}]}',
    "columns.json": b'{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}',
    "a.conll": b"-DOCSTART- O\n\n# id = 1\nOslo B-LOC\nis O\n\nLima B-LOC\n",
    "a.sgm": b'<srcset><doc docid="d">\n<seg id="1">a & b</seg>\n<seg id="2">c</seg>\n</doc></srcset>\n',
    "a.tfrecord": tfrecord.frame(b"\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x07") * 2,
    "a.parquet": parquet(),
    "a.arrow": arrow(),
    "a.xlsx": workbook(),
    "split.json": b'{"columns": ["text", "label"],\n"index": [0],\n"data": [["a", 1]]}',
    "list.json": b'[\n{"text": "a",\n"label": [[0, 1, "X"]]},\n{"text": "b"}\n]\n',
}
PIECES = [
    *(bytes([byte]) for byte in b'\n\r\t,;"{}[]<>#\0\xff'),
    b"\xef\xbb\xbf",
    b"null",
    b"\\ud800",
    b"sep=;\n",
]


def as_text(path):
    source = recognise(path, ReaderConfig())
    if isinstance(source, tfrecord.TfRecords):
        return [record.features() for record in source.records()]
    return list(source.passages())


def as_table(path):
    file = TableFile(path, ReaderConfig())
    return file.has_a_word_on_each_line(tagged=True), list(Table.of(file.rows()))


READERS = {
    "text": as_text,
    "table": as_table,
    "pairs": lambda path: list(read_parallel([str(path)], [str(path)], ReaderConfig())),
    "passages": lambda path: list(read_passages([path], ReaderConfig(), words=3)),
}


@st.composite
def damaged(draw, whole):
    content = bytearray(whole)
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(content)))
        size = draw(st.sampled_from([0, 1, 3, 20, 10**4]))
        content[start : start + size] = draw(st.sampled_from(PIECES) | st.binary(max_size=6)) * draw(
            st.integers(1, 3)
        )
    return bytes(content)


def problems(path):
    """Anything but an InputError is raised."""
    for read in READERS.values():
        try:
            read(path)
        except InputError as error:
            yield str(error)


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=100, deadline=5000)
@given(data=st.data())
def test_any_bytes_give_records_or_an_error_that_names_the_file(tmp_path_factory, name, data):
    content = data.draw(damaged(FILES[name]) | st.binary(max_size=200))
    wrap = data.draw(
        st.sampled_from([bytes, bytes, bytes, gzip.compress, bz2.compress, lzma.compress, tfrecord.frame])
    )
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(wrap(content))
    assert [problem for problem in problems(path) if name not in problem] == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("quotes.csv", "text\n" + '",' * 60 + "!\n"),
        ("repeats.csv", "a," * 5000 + "\n" + "1," * 5000),
        ("wide.csv", ",".join(f"c{n}" for n in range(200_000)) + "\n1\n"),
        ("spaces.txt", "a\tb" + " " * 300_000 + "c\n"),
        ("sparse.json", "{" + ",".join(f'"a{n}": {{"k{n}": 1}}' for n in range(30_000)) + "}"),
        ("nested.json", "[" * 200_000 + "]" * 200_000),
        ("comments.txt", "# hello\n"),
        ("cell.tsv", 'id\ttext\n1\t"' + "a " * 100_000 + '"\n'),
    ],
    ids=lambda value: value[:12],
)
def test_files_that_invite_backtracking_or_quadratic_work_end(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    start = time.process_time()
    assert [problem for problem in problems(tmp_path / name) if name not in problem] == []
    assert time.process_time() - start < 30  # They take under a second, or else hours.


def refusal(path):
    """Of every reader, in a process with 2 GB and 30 seconds of a core."""
    done = subprocess.run([sys.executable, __file__, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.system
@pytest.mark.parametrize(("name", "unit"), [("a.txt", b"word "), ("a.csv", b"a,"), ("a.jsonl", b"caf\xe9 ")])
def test_a_line_of_a_gigabyte_is_refused(tmp_path, name, unit):
    (tmp_path / name).write_bytes(gzip.compress(unit * (10**7 // len(unit)), 1) * 100)
    assert ["longer than" in line for line in refusal(tmp_path / name)] == [True] * len(READERS)


@pytest.mark.system
def test_a_record_that_claims_100_gigabytes_is_refused(tmp_path):
    length = struct.pack("<Q", 10**11)
    (tmp_path / "a.tfrecord").write_bytes(length + tfrecord.frame(length)[-4:] + b"x")
    found = refusal(tmp_path / "a.tfrecord")
    assert (len(found), "claims 100,000,000,000 bytes" in found[0]) == (len(READERS), True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    print(*problems(Path(sys.argv[1])), sep="\n")
