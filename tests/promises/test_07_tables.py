"""Promise 7 for tables: a file reads as it was meant, or the error names its place."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from meshloom import InputError
from meshloom.data.table import Table
from meshloom.readers.config import ReaderConfig
from meshloom.readers.formats import json_rows

RECORDS = [("good, and warm", "pos"), ('a 5" nail; "so" bad', "neg"), ("déjà vu", "pos")]
OBJECTS = [{"text": text, "label": label} for text, label in RECORDS]


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    config = ReaderConfig(**options)
    text = config.text_column()
    label = config.label_column("label", ("label", "class", "target"))
    return [(row.text(text), row.text(label)) for row in Table.read([str(folder / name)], config)]


ROWS = [("text", "label"), *RECORDS]
CSV = written(ROWS)
BARE = "".join(f"{text}\t{label}\n" for text, label in ROWS)
FILES = {
    "plain.csv": CSV,
    "excel.csv": ("\ufeff" + written(ROWS, lineterminator="\r\n", delimiter=";")),
    "hinted.csv": "sep=|\n" + written(ROWS, delimiter="|"),
    "all quoted.csv": written(ROWS, quoting=csv.QUOTE_ALL),
    "titled.csv": "Reviews 2024\n\n" + CSV,
    "title with a comma.csv": "Reviews, 2024\n\n" + CSV,
    "padded title.csv": "Reviews,\n,\n" + CSV + ",\n\n",
    "cased.csv": CSV.replace("text,label", " TEXT ,Label"),
    "joined.csv": written([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "pandas.csv": written([("", *ROWS[0]), *((n, *row) for n, row in enumerate(RECORDS))]),
    "trailing.csv": written([(*row, "", "") for row in ROWS]),
    "windows.csv": CSV.encode("cp1252"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "bare.tsv": BARE,
    "quoted.tsv": written(ROWS, delimiter="\t"),
    "commas.tsv": CSV,
    "unicode text.txt": written(ROWS, delimiter="\t").encode("utf-16"),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "lines.txt": "\n".join(map(json.dumps, OBJECTS)),
    "list.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({key: dict(enumerate(o[key] for o in OBJECTS)) for key in OBJECTS[0]}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == RECORDS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    assert read(tmp_path, "data", content) == RECORDS
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read(tmp_path, "data", content[:-9])


def test_columns_can_be_named_or_numbered(tmp_path):
    assert (
        read(tmp_path, "a.csv", CSV.replace("text,label", "a,b"), text_field="A", label_field="b") == RECORDS
    )
    assert read(tmp_path, "a.csv", written(RECORDS), text_field="1", label_field="2") == RECORDS


def test_columns_of_one_name_are_told_apart_by_number(tmp_path):
    assert read(tmp_path, "a.csv", "x,x\na,b\n", text_field="1", label_field="2") == [("a", "b")]


def test_a_single_column_loses_no_record_to_a_header(tmp_path):
    def count(content):
        (tmp_path / "a.csv").write_text(content)
        return len(Table.read([str(tmp_path / "a.csv")], ReaderConfig()))

    assert (count("Review\nGreat movie!\nBad\n"), count("Great movie!\nBad\n")) == (2, 2)
    with pytest.raises(InputError, match="'Bad' may be a header or a record"):
        count("Bad\nGreat movie!\n")


def test_a_line_of_json_is_a_record_whatever_it_holds(tmp_path):
    line = json.dumps(OBJECTS[0] | {"spans": OBJECTS})
    assert read(tmp_path, "a.jsonl", line) == RECORDS[:1]


def test_a_row_of_totals_is_not_a_record_but_the_word_is(tmp_path):
    start = "text,label\na,2\nb,3\n"
    assert read(tmp_path, "a.csv", start + "Total,5\n") == [("a", "2"), ("b", "3")]
    assert read(tmp_path, "a.csv", start + "total,3\n")[-1] == ("total", "3")


def test_stray_quotes_in_a_tsv_never_join_rows(tmp_path):
    records = [('"he said', "0"), ("nothing", "1"), ('at all"', "0")]
    assert read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in records)) == records


TEXT = st.text('ab ,;|\t"\né', min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(TEXT, st.sampled_from("01")), min_size=1, max_size=14),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, records, separator, label_first):
    # With tabs, such a text can make a file that is also valid without quoting.
    assume(separator != "\t" or not any("\n" in text and "\t" in text for text, _ in records))
    rows = [row[::-1] if label_first else row for row in [ROWS[0], *records]]
    assert read(tmp_path_factory.getbasetemp(), "any.csv", written(rows, delimiter=separator)) == records


FAULTS = {
    "long.csv": ("text,label\na,0\nb, c,1\nd,0\n", r"long.csv:3: this row has 3 cells"),
    "short.csv": ("text,label\na,0\nb\nd,0\n", r"short.csv:3: this row has 1 cells"),
    "open.csv": ('text,label\na,0\n"b,1\nd,0\n', r"open.csv:3: a quote that opens here"),
    "header.csv": ("text,label\n", "no records, or only a header"),
    "empty.csv": ("\n \n", "the file is empty"),
    "names.csv": ("words,label\na b,0\n", r"names.csv:2: no column for the text; there is 'words', 'label'"),
    "two.csv": ("text,class,target\na,0,1\n", "'class' and 'target' could each be the label"),
    "twice.csv": ("text,label,label\na,0,1\n", "'label' and 'label.' could each be"),
    "field.jsonl": ('{"text": "a", "label": 0}\n\n{"text": "b"}', "field.jsonl:3: no column 'label'"),
    "list.jsonl": ('{"text": [], "label": 0}\n{}', r"list.jsonl:1: the text is \[\]"),
    "half.jsonl": ('{"text": "\\ud800", "label": 0}\n{}', "half.jsonl:1: .* surrogate"),
    "cut.jsonl": ('{"text": "a", "label": 0}\n{"text": "b', "cut.jsonl:2: not valid JSON"),
    "cut.json": ('[\n{"text": "a", "label": 0},\n', "cut.json:2: .* never ends"),
    "item.json": ('[\n{"text": "a", "label": 0},\n7]', "item.json:3: 7 is not a JSON object"),
    "ragged.conll": ("a O\nb\n", "ragged.conll:2: this line has 1 columns"),
    "book.xlsx": (b"PK\x03\x04", "workbook"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(name, tmp_path):
    with pytest.raises(InputError, match=FAULTS[name][1]):
        read(tmp_path, name, FAULTS[name][0])


def test_a_value_past_the_limit_is_refused_also_when_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_VALUE", 500)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, "a.json.gz", gzip.compress(json.dumps({"data": OBJECTS * 99}, indent=1).encode()))


# As counted by those who gathered the files.
PUBLISHED = {
    "glue/MRPC/train.tsv": 3668,
    "glue/MRPC/dev.tsv": 408,
    "glue/CoLA/train.tsv": 8551,
    "glue/CoLA/dev.tsv": 1043,
    "glue/STS-B/train.tsv": 5749,
    "glue/STS-B/dev.tsv": 1500,
    "glue/RTE/train.tsv": 2490,
    "glue/SST-2/dev.tsv": 872,
    "squad/dev-v2.0-part.json.gz": 6078,
    "ner/wnut17train.conll": 3394,
    "ner/emerging.test.annotated": 1287,
    "ner/eng.testb": 3453,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_have_their_published_counts(name, shared, cli):
    assert json.loads(cli("data", "count", shared / name, "--json")[1])["records"] == PUBLISHED[name]
    if name.startswith("glue"):
        lines = (shared / name).read_text("utf-8-sig").strip("\n").split("\n")[-PUBLISHED[name] :]
        rows = Table.read([str(shared / name)], ReaderConfig())
        assert ["\t".join(row.fields.values()) for row in rows] == lines
