"""Promise 7: readers neither lose nor invent records, and an error gives the place and the cause."""

import contextlib
import gzip
import json
import struct

import pytest
from helpers import bert_record, example_bytes, small_job
from hypothesis import given
from hypothesis import strategies as st

from meshloom import InputError
from meshloom.data.preview import count, preview
from meshloom.readers import text as text_files
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import find_sources
from meshloom.readers.formats import tfrecord
from meshloom.readers.formats.tfrecord import TfRecords, frame

DOCUMENTS = [["Café au lait, “naïve”.", "Second line"], ["Déjà vu"], ["a\tb", "€5"]]
TEXT = "\n\n".join("\n".join(lines) for lines in DOCUMENTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": "\n".join(d)}, ensure_ascii=False) + "\n" for d in DOCUMENTS)
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "gzip under a plain name": lambda text: gzip.compress(text.encode()),
}


def documents(*paths, **config):
    found = []
    for source in find_sources(map(str, paths), ReaderConfig(**config)):
        for passage in source.passages():
            if passage.opens_document:
                found.append([])
            found[-1].append(passage.text)
    return found


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("chunk", [3, 1 << 20])
@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("text", [TEXT, JSONL], ids=["text", "jsonl"])
def test_a_file_reads_the_same_however_it_was_saved(write, monkeypatch, text, saved_as, chunk):
    monkeypatch.setattr(text_files, "_CHUNK", chunk)
    assert documents(write(SAVED_AS[saved_as](text))) == DOCUMENTS


def test_without_blank_lines_each_line_is_a_document_unless_told_otherwise(write):
    assert documents(write("a\nb\u2028c\n\n")) == [["a"], ["b\u2028c"]]
    assert documents(write("a\nb\n"), documents="blank-lines") == [["a", "b"]]
    assert documents(write("a\nb\n\nc"), documents="lines") == [["a"], ["b"], ["c"]]


def test_windows_1252_comes_with_a_notice_and_other_encodings_must_be_named(write, cli):
    assert "read as Windows-1252" in cli("data", "count", write(TEXT.encode("cp1252")))[2]
    russian = write("Съешь этих мягких булок".encode("koi8-r"))
    status, _, error = cli("data", "count", russian)
    assert (status, "neither UTF-8 nor Windows-1252" in error, "data.encoding" in error) == (2, True, True)
    assert documents(russian, encoding="koi8-r") == [["Съешь этих мягких булок"]]


def test_folders_and_globs_give_each_file_once_in_order(write, tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.txt", ".hidden"):
        write(name, name)
    assert documents(tmp_path) == documents(tmp_path / "**") == [["a.txt"], ["b.txt"], ["sub/c.txt"]]
    assert documents(tmp_path / "b*", tmp_path / "a.txt") == [["b.txt"], ["a.txt"]]


GOOD = frame(b"first")
BAD_FILES = {
    "empty": (b"", "data: the file is empty"),
    "only blank": (b" \n\n", "data: the file is empty"),
    "binary": (bytes(range(256)), "data: this is a binary file"),
    "zip": (b"PK\x03\x04abc", "a zip archive"),
    "broken byte": ("é\r\nok\r\nb".encode() + b"\xff", r"data:3: byte 9 \(0xff\) is not valid UTF-8"),
    "half a character": ("é\né".encode()[:-1], r"data:2: byte 3 \(0xc3\)"),
    "late NUL": (b"text\n" * 2000 + b"a\0", "data:2001: a NUL byte"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-12], "data: the gzip data is truncated"),
    "cut json": (b'{"text": "a"}\n{"text": "b', "data:2: not valid JSON"),
    "title above json": (b'My data\n{"text": "a"}', "data:1: not valid JSON"),
    "deep json": (b'{"text": "a"}\n' + b"[" * 100_000, "data:2: not valid JSON"),
    "no field": (
        b'{"text": "a"}\n\n{"body": "b"}',
        r"data:3: no column 'text' for the text; there is 'body'",
    ),
    "not a string": (b'{"text": true}', "data:1: the text is true"),
    "surrogate": (b'{"text": "\\ud800"}', "data:1: .* surrogate"),
    "cut header": (GOOD + GOOD[:5], "record 2 at byte 21: truncated"),
    "cut payload": (GOOD + GOOD[:-6], "record 2 at byte 21: truncated, with 3 of its 5 bytes"),
    "flipped length": (GOOD + b"\x06" + GOOD[1:], "record 2 at byte 21: corrupt.*length"),
    "flipped payload": (GOOD + GOOD.replace(b"first", b"fir5t"), "record 2 at byte 21: corrupt.*data"),
    "100 GB record": (
        (size := struct.pack("<Q", 10**11)) + struct.pack("<I", tfrecord._checksum(size)),
        "claims 100,000,000,000 bytes",
    ),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_an_error_names_the_file_the_place_and_the_cause(write, fault):
    content, message = BAD_FILES[fault]
    with pytest.raises(InputError, match=message):
        count(*find_sources([str(write(content))], ReaderConfig()))


def test_a_line_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 3 << 20)
    with pytest.raises(InputError, match="data:2: this line is longer than 3,145,728"):
        documents(write(b"a\n" + b"b" * (4 << 20)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"masked_lm_ids": None}, "no feature 'masked_lm_ids'"),
        ({"input_ids": [131] * 12}, "input_ids holds the id 131, outside the vocabulary of 131"),
        ({"masked_lm_ids": [-1, 5, 0]}, "masked_lm_ids holds the id -1"),
        ({"masked_lm_positions": [2, 11, 0]}, "different positions among the 11 tokens"),
        ({"masked_lm_positions": [2, 2, 0]}, "different positions"),
        ({"input_mask": [1, 0] * 6}, "ones and then zeros"),
        ({"segment_ids": [0, 1]}, "differ in length"),
        ({"next_sentence_labels": [2]}, "only 0 and 1"),
        ({"input_ids": [1.0] * 12}, "must be an int64 list"),
    ],
)
def test_a_bad_example_is_named_and_leaves_no_cache(corpus, write, tmp_path, changes, message):
    settings = {"data.paths": write(bert_record() + bert_record(**changes)), "cache": tmp_path / "cache"}
    with pytest.raises(InputError, match=f"data: record 2 at byte {len(bert_record())}: .*{message}"):
        small_job(corpus, settings)
    assert not list((tmp_path / "cache").glob("*/*"))


def test_truncated_and_skipped_examples_are_counted(corpus, write):
    records = small_job(corpus, {"data.paths": write(bert_record() * 3), "data.length": 8}).batches.examples
    assert str(records) == "3 examples from TFRecords; 3 truncated to 8 tokens, dropping 3 masks"
    lines = write('{"text": "w1 w2"}\n{"text": ""}\n{"text": "\\u200b"}\n{"Text": "w3"}\n', "a.jsonl")
    text = small_job(corpus, {"data.paths": lines}).batches.examples
    assert str(text) == "2 examples from 3 tokens in 4 documents; 2 skipped as empty"


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=5), st.booleans())
def test_records_come_back_as_written(tmp_path_factory, payloads, compressed):
    path = tmp_path_factory.getbasetemp() / "written"
    content = b"".join(map(frame, payloads))
    path.write_bytes(gzip.compress(content) if compressed else content)
    [source] = find_sources([str(path)], ReaderConfig())
    assert [record.payload for record in source.records()] == payloads


@given(
    st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b\x08", b'{"text":', GOOD]),
    st.binary(max_size=60),
    st.booleans(),
)
def test_arbitrary_bytes_give_records_or_an_input_error(tmp_path_factory, start, rest, framed):
    path = tmp_path_factory.getbasetemp() / "arbitrary"
    path.write_bytes(frame(rest) if framed else start + rest)
    with contextlib.suppress(InputError):
        [source] = find_sources([str(path)], ReaderConfig())
        assert count(source)["records"] == len(preview(source, limit=99)["records"]) > 0


def test_features_keep_their_types(write):
    [record] = TfRecords(write(frame(example_bytes(a=[1, -2, 2**40], b=[0.5])))).records()
    assert record.features() == {"a": [1, -2, 2**40], "b": [0.5]}


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("tfrecord/bert_pretrain_a.tfrecord", 60),
        ("tfrecord/mrpc_train.tf_record.gz", 3668),
        ("tfrecord/nucleus_reads.tfrecord.gz", 4),
        ("tfrecord/tf_written_gzip.tfrecord", 2),
        ("text/bert_sample_text.txt", 3),
    ],
)
def test_real_files_have_their_known_counts(shared, cli, name, records):
    assert json.loads(cli("data", "count", shared / name, "--json")[1])["records"] == records


def test_latin_1_prose_loses_no_word(shared):
    path = shared / "text/candide-19942-8.txt"
    words = [word for lines in documents(path) for line in lines for word in line.split()]
    assert words == path.read_text("latin-1").split()
