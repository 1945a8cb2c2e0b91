"""Promise 14 for what comes in: any table gives its records, and what is left out is counted."""

import gzip
import json
import logging
import shutil
import tracemalloc

import datasets
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import losses, to_predict
from hypothesis import given
from hypothesis import strategies as st
from labelled import text, tiny_config, write_lines

import meshloom as ml
from meshloom.data import table as table_module
from meshloom.data.in_memory import as_paths
from meshloom.data.table import Table
from meshloom.jobs.task_job import task_job
from meshloom.readers.config import ReaderConfig
from meshloom.readers.rows import Row
from meshloom.readers.tables import TableFile
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.tokenizer import Tokenizer

RECORDS = [{"text": text(n, 9), "label": ["no", "yes"][n % 3 % 2]} for n in range(30)]
FRAME = pd.DataFrame(RECORDS)


def read(path, **options):
    return [dict(row.fields) for row in Table.read([str(path)], ReaderConfig(**options))]


def written(folder, name, content):
    (folder / name).write_bytes(content.encode())
    return folder / name


@pytest.fixture
def job(labelled):
    return lambda data, case="classify", **settings: task_job(
        tiny_config(labelled, case, settings, data=data)
    )


@pytest.fixture
def notices(caplog):
    """Only what a Python program shows without setting up its logging."""

    def taken():
        found = " ".join(each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING)
        caplog.clear()
        return found

    return taken


def workbook(folder):
    book = openpyxl.Workbook()
    for row in [["Reviews, March"], [], ["Text", "Label"], *(list(each.values()) for each in RECORDS)]:
        book.active.append(row)
    book.create_sheet("empty")
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def saved_to_disk(folder):
    datasets.Dataset.from_list(RECORDS).save_to_disk(folder / "saved", num_shards=2)
    return folder / "saved"


def json_of(orient):
    return lambda folder: written(folder, "a.json", FRAME.to_json(orient=orient, indent=1))


SOURCES = {
    "dicts": lambda _: RECORDS,
    "generator": lambda _: iter(RECORDS),
    "columns": lambda _: FRAME.to_dict("list"),
    "pandas": lambda _: FRAME.set_index(FRAME.index * 7).astype({"label": "category"}),
    "polars": lambda _: pl.DataFrame(RECORDS).with_columns(pl.col("label").cast(pl.Categorical)),
    "arrow": lambda _: pa.Table.from_pylist(RECORDS),
    "dataset": lambda _: datasets.Dataset.from_list([*RECORDS[::-1], RECORDS[0]]).select(range(29, -1, -1)),
    "workbook": workbook,
    "saved to disk": saved_to_disk,
    **{f"pandas' {orient}": json_of(orient) for orient in ("split", "index", "table", "records", "columns")},
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_table_gives_the_examples_of_its_csv(job, tmp_path, name):
    expected = job(written(tmp_path, "a.csv", FRAME.to_csv(index=False)))
    actual = job(SOURCES[name](tmp_path))
    assert (actual.fingerprints, actual.config.task) == (expected.fingerprints, expected.config.task)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=1, max_size=6))
def test_arrow_keeps_each_value_and_its_type(records):
    table = Table.of(Row(f"a:{n}", record, ("a",)) for n, record in enumerate(records))
    assert repr([row.fields for row in table]) == repr(records)


def test_a_part_of_a_table_keeps_its_rows_numbers_across_batches(monkeypatch):
    monkeypatch.setattr(table_module, "_BATCH_ROWS", 3)
    table = Table.of(Row("", {"n": n}, ("n",)) for n in range(20))
    part = table.only(range(2, 19)).only(np.array([0, 1, 7, 16])).only(range(1, 4))
    assert [(row.number, row.fields["n"]) for row in [*part, part[1]]] == [(3, 3), (9, 9), (18, 18), (9, 9)]


def test_strings_are_texts_unless_they_look_like_paths(tmp_path):
    assert as_paths(["trian.csv", "typo"], tmp_path) == ["trian.csv", "typo"]
    texts = ["see a.csv", "what?", "", "b.csv", None]
    assert read(*as_paths(texts, tmp_path)) == [{"text": each or ""} for each in texts]
    assert read(*as_paths([__file__], tmp_path, strings_are_texts=True)) == [{"text": __file__}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (7, "of type int"),
        ([("a", "b")], r"data\[0\] is of type tuple"),
        ({"text": "a", "label": "b"}, "a list for each column"),
        (FRAME[:0], "no records"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), "the splits 'train'"),
        ([*RECORDS, {"text": "a"}], r"data\[30\]: the label is missing"),
    ],
)
def test_data_that_is_no_table_is_named(job, data, message):
    with pytest.raises(ml.InputError, match=message):
        job(data)


@pytest.mark.system
def test_a_run_on_a_frame_resumes_from_the_command_line_when_moved_and_without_its_cache(
    labelled, cli, tmp_path
):
    def config(name):
        options = {"data": FRAME, "eval_fraction": 0.2, "cache": tmp_path / "cache", "out": tmp_path / name}
        return tiny_config(labelled, "classify", {"train.steps": 4, "model.layers": 1}, **options)

    unbroken = ml.run(config("unbroken"))
    ml.run(config("run"), stop_after=2)
    shutil.rmtree(tmp_path / "cache")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert cli("resume", moved)[0] == 0
    np.testing.assert_array_equal(losses(moved), losses(unbroken.out))
    scores = json.loads(cli("eval", moved, "--devices", 1, "--json")[1])
    assert (scores["examples"], scores["loss"]) == (6, pytest.approx(unbroken.scores["eval"]["loss"]))
    held_out = FRAME.iloc[pd.read_csv(moved / "data/held-out.csv")["row"]]
    assert ml.evaluate(moved, held_out, devices=1)["loss"] == pytest.approx(scores["loss"])


def test_a_second_start_reads_and_tokenises_nothing_and_gives_the_same_notices(
    job, tmp_path, monkeypatch, notices
):
    file = written(tmp_path, "a.csv", FRAME.to_csv(index=False) + ",\n\u0151 " + "w1 " * 99 + ",no\n")
    first = job(file, **{"eval.fraction": 0.2})
    said = notices()
    for kind in ("no cell filled are skipped: 1", "1 truncated to 32 tokens", "1 of '\u0151'"):
        assert kind in said
    with monkeypatch.context() as patch:
        patch.setattr(TableFile, "rows", None)
        encode = Tokenizer.encode
        patch.setattr(
            Tokenizer,
            "encode",
            lambda self, texts, count=True: (
                pytest.fail("tokenised") if count else encode(self, texts, count=False)
            ),
        )
        second = job(file, **{"eval.fraction": 0.2})
    assert (second.fingerprints, notices()) == (first.fingerprints, said)
    assert not second.train.dataset.examples.labels.flags.writeable, "it is not mapped"
    assert job(file, **{"eval.fraction": 0.2, "data.length": 8}).fingerprints != first.fingerprints
    file.write_text(file.read_text().replace("yes", "no", 1))
    assert job(file, **{"eval.fraction": 0.2}).fingerprints != first.fingerprints


def test_a_cut_entry_of_the_cache_is_made_again(job, tmp_path):
    file = written(tmp_path, "a.csv", FRAME.to_csv())
    first = job(file, cache=tmp_path / "cache").fingerprints
    for name in ("batches", "ids"):
        [path] = tmp_path.glob(f"cache/tables/*/{name}")
        path.write_bytes(path.read_bytes()[:8])
    assert job(file, cache=tmp_path / "cache").fingerprints == first


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.json.gz"])
def test_a_preview_reads_only_the_start(cli, tmp_path, name):
    head, line = (
        ("text,label\n", "a,b\n")
        if "csv" in name
        else ("[" * ("json." in name), '{"text": "a", "label": "b"}\n')
    )
    damaged_at_its_end = gzip.compress((head + line * (8_000_000 // len(line))).encode(), 1)[:-9]
    (tmp_path / name).write_bytes(damaged_at_its_end)
    [file] = json.loads(cli("data", "preview", tmp_path / name, "--json")[1])["files"]
    assert file["records"] == [{"text": "a", "label": "b"}] * 3


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_rows(job, tmp_path):
    def peak(rows):
        file = written(tmp_path, f"{rows}.csv", "text,label\n" + "w1,a\nw2,b\n" * (rows // 2))
        tracemalloc.start()
        job(file)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)  # Imports.
    assert peak(44_000) - peak(22_000) < 22_000 * 100  # A row in Python takes over 500 bytes.


def test_parquet_that_inflates_is_refused(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(6000, np.int32), ["a" * 10**6])
    pyarrow.parquet.write_table(
        pa.table({"text": repeated}), tmp_path / "a", compression="zstd", store_schema=False
    )
    with pytest.raises(ml.InputError, match="over 10,000 times its size"):
        sum(1 for _ in TableFile(tmp_path / "a", ReaderConfig()).rows())


INTENTS = "".join(f"some text {n},intent_{n % 40}\n" for n in range(200))


@pytest.mark.parametrize(
    ("name", "content", "options", "count", "first"),
    [
        ("a.csv", 'text\n"good, really"\n""\n\nbad\n', {}, 3, {"text": "good, really"}),
        ("a.tsv", 'text\n""\nbad\n', {}, 2, {"text": ""}),
        ("a.csv", INTENTS, {"text_field": "1"}, 200, {"1": "some text 0", "2": "intent_0"}),
        (
            "a.csv",
            "text,label,2023\ngood,pos,1\nbad,neg,2\n",
            {},
            2,
            {"text": "good", "label": "pos", "2023": "1"},
        ),
        (
            "a.csv",
            'Reviews, March\r\n\r\ntext,label\r\n"a, b",1\r\nc,0\r\n',
            {},
            2,
            {"text": "a, b", "label": "1"},
        ),
        ("a.csv", "Reviews,March\ntext,label\na,1\nc,0\n", {}, 2, {"text": "a", "label": "1"}),
        ("a.csv", 'text,label\r\n"a\r\nb\rc\nd",1\r\n', {}, 1, {"text": "a\r\nb\rc\nd", "label": "1"}),
        ("a.tsv", "text\tlabel\n" + "a\t1\n" * 300 + '"b ""c"""\t0\n', {}, 301, {"text": "a", "label": "1"}),
        (
            "a.conll",
            "1\tAna\tB-PER\n2\tsat\tO\n",
            {},
            1,
            {"1": ["1", "2"], "tokens": ["Ana", "sat"], "tags": ["B-PER", "O"]},
        ),
        ("no extension", "id,text\n1,a\n", {}, 1, {"id": "1", "text": "a"}),
    ],
    ids=range(10),
)
def test_a_file_that_once_lost_or_changed_a_record(tmp_path, name, content, options, count, first):
    records = read(written(tmp_path, name, content), **options)
    assert (len(records), records[0]) == (count, first)


def test_an_older_run_reads_such_files_as_it_did(tmp_path):
    assert len(read(written(tmp_path, "a.csv", INTENTS), legacy_tables=True)) == 199
    crlf = written(tmp_path, "a.csv", 'text\r\n"a\r\nb"\r\n""\r\n')
    assert read(crlf, legacy_tables=True) == [{"text": "a\nb"}]


def test_a_workbook_with_two_sheets_asks_which(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path))
    for row in (["text", "n", "note"], ["=not a formula_x000D_", 7.0]):
        book["empty"].append(row)
    book["empty"]["A2"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ml.InputError, match=r"'Sheet', 'empty'.*data\.sheet"):
        read(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", sheet="Empty") == [{"text": "=not a formula\r", "n": "7", "note": ""}]


def test_pairs_as_pandas_writes_them_have_no_third_language(job, tmp_path):
    file = written(tmp_path, "a.csv", pd.DataFrame({"de": ["w1 w2", "w3"], "en": ["w4", "w5"]}).to_csv())
    assert (
        job(file, "translate").config.data.text_field,
        len(job(file, "translate").train.dataset.examples),
    ) == ("de", 2)


def test_a_query_and_its_document_are_a_pair(job):
    assert job([{"query": "w1", "document": "w2", "label": n % 2} for n in range(4)]).config.task.pairs


@pytest.mark.parametrize(
    ("case", "record"),
    [
        ("classify", {"text": "w1", "label": "a"}),
        ("completions", {"instruction": "w1", "response": "w2"}),
        ("seq2seq", {"input": "w1", "target": "w2"}),
        ("qa", {"question": "w1", "passage": "w2", "answer": "w2"}),
        ("tag", {"tokens": ["w1", "w2"], "tags": ["O", "B-X"]}),
        ("lm", {"text": "w1 w2 w3"}),
    ],
)
def test_an_unused_column_of_text_is_named(job, tmp_path, notices, case, record):
    others = {"background": "two words", "id": "x-17", "day": "2024-01-02 10:00"}
    job(
        write_lines(
            tmp_path / "a.jsonl",
            [record | others | {"label": x} if "label" in record else record | others for x in "ab"],
        ),
        case,
    )
    assert "a.jsonl:1: the text in 'background' is not used" in notices()


@pytest.mark.parametrize(
    ("case", "record", "name"),
    [
        ("classify", {"text": "w1"}, "label"),
        ("completions", {"prompt": "w1"}, "completion"),
        ("seq2seq", {"input": "w1"}, "target"),
        ("qa", {"question": "w1", "context": "a b"}, "answer"),
        ("tag", {"tokens": ["w1"]}, "tags"),
    ],
)
def test_records_with_no_label_are_all_counted_or_left_out(job, tmp_path, notices, case, record, name):
    records = [*(record | {name: x} for x in ["a", None, "b", None]), record]
    file = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(
        ml.InputError, match=r"a.jsonl:2: .* missing.*no label: 3 \(also .*:4, .*:5\).*unlabelled=skip"
    ):
        job(file, case)
    assert len(job(file, case, **{"data.unlabelled": "skip"}).train.dataset.examples) == 2
    assert "3 left out with no label" in notices()


def test_wrong_offsets_are_all_counted_moved_or_left_out(job, notices):
    def question(start, answer="w1"):
        return {"question": "w9", "context": "w1 w2 w3 w4 w1 w5", "answer": answer, "answer_start": start}

    data = [question(12), question(10), question(2), question(0, "w7")]
    with pytest.raises(
        ml.InputError, match=r"data\[1\]: answer_start is 10.*wrong offset: 2.*nearest.*its text: 1"
    ):
        job(data, "qa")
    moved = job(data, "qa", **{"data.wrong_offsets": "nearest"})
    assert "2 offsets moved to the nearest match; 1 left out with an answer" in notices()
    assert moved.fingerprints == job([question(12), question(12), question(0)], "qa").fingerprints
    assert job(data, "qa", **{"data.wrong_offsets": "skip"}).fingerprints == job(data[:1], "qa").fingerprints


def with_names(records, **features):
    return datasets.Dataset.from_list(
        records, datasets.Features({"text": datasets.Value("string"), **features})
    )


def test_the_names_in_a_schema_are_the_labels_in_their_order(job, tmp_path):
    names = datasets.ClassLabel(names=["worse", "bad", "good"])
    data = with_names([{"text": "w1", "label": n} for n in (2, 0, -1)], label=names)
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, tmp_path / "a.parquet"):
        made = job(source, **{"data.unlabelled": "skip"})
        assert (made.config.task.labels, list(made.train.dataset.references)) == (
            tuple(names.names),
            ["good", "worse"],
        )


def test_a_target_in_a_schema_is_its_name_and_a_frames_gap_is_no_target(job, notices):
    named = with_names(
        [{"text": "w1", "target": n} for n in (1, 0)], target=datasets.ClassLabel(names=["w2", "w3"])
    )
    frame = pd.DataFrame({"text": ["w1"] * 3, "target": ["w3", None, "w2"]})
    with_gap = job(frame, "seq2seq", **{"data.unlabelled": "skip"})
    assert "1 left out with no label" in notices()
    assert job(named, "seq2seq").fingerprints == with_gap.fingerprints


def test_tags_go_by_their_names_whatever_order_the_model_has(job):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "B-LOC"]))
    made = job(
        with_names([{"text": "w1 w2", "tags": [1, 2]}], tags=tags), "tag", **{"task.labels": "B-LOC,O,B-PER"}
    )
    assert made.train.dataset.examples.labels.tolist() == [2, 0]


def test_a_text_to_predict_on_may_be_empty_in_every_recipe(job, labelled, tmp_path):
    file = written(tmp_path, "a.csv", 'text\n""\n')
    for case in ("tag", "seq2seq", "completions"):
        dataset = to_predict(task_job(tiny_config(labelled, case)), file)
        assert len(dataset.records or dataset.prompts) == 1


def test_each_class_has_its_share_of_the_held_out_part_on_any_mesh(job):
    records = [{"text": text(n, 9), "label": "rare" if n % 20 == 3 else "common"} for n in range(200)]

    def held_out(**settings):
        made = job(records, **{"eval.fraction": 0.2, **settings})
        train, part = (set(x.dataset.row_numbers.tolist()) for x in (made.train, made.held_out["eval"]))
        assert (train & part, train | part) == (set(), set(range(200)))
        assert (len(part), sum(n % 20 == 3 for n in part)) == (40, 2)
        return part

    assert (
        held_out()
        == held_out(**{"execution.mesh": "data=2,fsdp=2"})
        == held_out(**{"train.seed": 5, "eval.seed": 0})
    )
    assert held_out() != held_out(**{"train.seed": 5})


@pytest.mark.parametrize("case", ["lm", "spans"])
def test_a_fraction_of_running_text_shares_no_window_with_the_rest(labelled, case):
    def windows(split):
        rows = [only_row(split.dataset.examples, n) for n in range(split.size)]
        return sorted(row.token_ids() for row in rows)

    whole, parted = (task_job(tiny_config(labelled, case, x)) for x in ({}, {"eval.fraction": 0.25}))
    assert sorted(windows(parted.train) + windows(parted.held_out["eval"])) == windows(whole.train)
    assert parted.held_out["eval"].size == round(whole.train.size / 4)


def test_a_run_with_nothing_held_out_says_so(job, notices):
    job(RECORDS).introduce()
    assert "will not be scored" in notices()
    job(RECORDS, **{"eval.fraction": 0.1}).introduce()
    assert "will not be scored" not in notices()
