"""Damaged bytes never reach a batch: a user's store is refused, and the cache is made again."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_trees, bert_record, small_job
from hypothesis import given, settings
from hypothesis import strategies as st
from labelled import tiny_config

from meshloom.data.store import encode, shards
from meshloom.data.store.reader import Store, stored_table
from meshloom.errors import InputError
from meshloom.jobs.task_job import task_job
from meshloom.storage import checked
from meshloom.storage.cache import cached


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(checked, "PAGE", 64)


def flip(path, at=None):
    """One bit, in place, so that a mapping of the file sees it."""
    at = path.stat().st_size // 3 if at is None else at
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def read_all(store):
    return [store.read("tokens", 0, store.tokens), store.read("starts_line", 0, store.tokens)], [
        *store.document_bounds()
    ]


@pytest.fixture(params=["new", "format 1"])
def prepared(request, corpus, cli, tmp_path):
    if request.param == "new":
        cli("data", "prepare", corpus.text, "--tokenizer", corpus.vocab, "--out", tmp_path / "store")
    else:
        with tarfile.open(Path(__file__).parents[1] / "fixtures/runs-format-1.tar.xz") as stored:
            stored.extractall(tmp_path, [x for x in stored if x.name.startswith("store")], filter="data")
    return tmp_path / "store"


def test_damage_anywhere_in_a_prepared_store_names_the_shard_and_the_fix(prepared, tmp_path):
    (shard,) = prepared.glob("*.bin")
    expected = read_all(Store(prepared, cache=tmp_path / "cache"))
    for at in range(1, shard.stat().st_size, 61):
        flip(shard, at)
        for cache in (None, tmp_path / "cache"):
            with pytest.raises(InputError, match=f"{shard}: damaged.*prepare or copy it again"):
                read_all(Store(prepared, cache=cache))
        flip(shard, at)
    assert_same_trees(read_all(Store(prepared)), expected)


def test_a_damaged_manifest_is_refused(prepared):
    manifest = json.loads((prepared / "store.json").read_text())
    manifest["shards"][0]["tokens"] -= 10
    (prepared / "store.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"store\.json: damaged or edited"):
        Store(prepared)


@pytest.mark.parametrize("prepared", ["new"], indirect=True)
def test_a_stores_damaged_tokenizer_is_refused(prepared):
    path = prepared / "tokenizer.json"
    path.write_text(path.read_text().replace('"w17"', '"v17"'))
    with pytest.raises(InputError, match=r"tokenizer\.json: damaged or edited"):
        Store(prepared)


def test_a_start_checks_only_the_pages_that_it_reads(prepared, tmp_path, monkeypatch):
    Store(prepared, cache=tmp_path).read("tokens", 0, 1)  # Format 1's checksums are worked out once.
    monkeypatch.setattr(shards.Checksums, "accept", lambda *_: pytest.fail("a whole shard was read"))
    pages = []
    monkeypatch.setattr(shards, "is_intact", lambda *x: pages.append(x[1]) or checked.is_intact(*x))
    store = Store(prepared, cache=tmp_path)
    for _ in range(2):
        store.read("tokens", 60, 70)
    assert pages == [1, 2]


def first_batches(job):
    return [job.batches[step].arrays for step in range(min(len(job.batches), 8))]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("lm", "stores/*/*.bin"),
        ("lm", "stores/*/store.json"),
        ("lm", "indexes/*.bin"),
        ("lm", "indexes/*.crc"),
        ("lm", "tokenizers/*.json"),
        ("classify", "tables/*/ids"),
        ("classify", "tables/*/batches"),
        ("classify", "tables/*/entry.json"),
        ("translate", "tables/*/targets"),
    ],
)
def test_a_damaged_cache_is_made_again_once_and_the_batches_are_the_same(
    labelled, tmp_path, caplog, case, pattern
):
    def batches():
        job = task_job(tiny_config(labelled, case, {"cache": tmp_path}))
        if case == "classify":
            list(job.train.dataset.records)
        return first_batches(job), job.fingerprints

    expected = batches()
    paths = list(tmp_path.glob(pattern))
    for path in paths:
        flip(path)
    for _ in range(2):
        actual = batches()
        assert_same_trees(actual[0], expected[0])
        assert actual[1] == expected[1]
    assert caplog.text.count("is damaged") == len(paths) > 0


@pytest.mark.parametrize("records", [False, True])
def test_damage_to_the_cache_in_mid_run_is_mended(corpus, tmp_path, monkeypatch, caplog, records):
    monkeypatch.setattr(encode, "SHARD_SIZE", 2000)
    data = shutil.copy(corpus.text, tmp_path / "data")
    if records:
        data.write_bytes(b"".join(bert_record(masked_lm_ids=[11, 10 + n, 0]) for n in range(60)))
    chosen = {"cache": tmp_path / "cache", "data.paths": data}
    expected = first_batches(small_job(corpus, chosen))
    job = small_job(corpus, chosen)
    damaged, lost, *_ = tmp_path.glob("cache/stores/*/*.bin")
    flip(damaged, 3)
    lost.unlink()
    assert_same_trees(first_batches(job), expected)
    assert caplog.text.count("is damaged") == 2


def test_a_shard_is_not_mended_from_files_that_have_changed(corpus, tmp_path):
    data = shutil.copy(corpus.text, tmp_path / "data")
    chosen = {"cache": tmp_path / "cache", "data.paths": data}
    small_job(corpus, chosen)
    job = small_job(corpus, chosen)
    flip(next(tmp_path.glob("cache/stores/*/*.bin")))
    data.write_text(data.read_text().replace("w1 ", "w2 "))
    with pytest.raises(InputError, match=r"\.bin: damaged"):
        first_batches(job)


def test_an_entry_is_mended_when_it_is_read_unless_its_data_has_changed(tmp_path, caplog):
    numbers = np.arange(100)
    rows, later = (cached(tmp_path, "key", lambda x: x.append("a", numbers)).rows("a", int) for _ in range(2))
    (path,) = tmp_path.glob("tables/*/a")
    flip(path, 400)
    assert (rows[np.array([0, 99])].tolist(), caplog.text) == ([0, 99], "")
    assert (rows[50], later[50], caplog.text.count("is damaged")) == (50, 50, 1)
    rows = cached(tmp_path, "key", lambda x: x.append("a", numbers + 1)).rows("a", int)
    flip(path, 400)
    with pytest.raises(InputError, match="the data no longer gives"):
        rows[50]
    assert not path.exists()


@settings(max_examples=40)
@given(at=st.integers(0, 100 * 3 * 8 - 1), values=st.lists(st.integers(-1, 310), min_size=1, max_size=4))
def test_a_search_in_a_damaged_table_finds_what_it_would_have(tmp_path_factory, at, values):
    rows = np.arange(300).reshape(-1, 3)
    path = tmp_path_factory.mktemp("table") / "table.bin"
    stored_table(path, width=3, build=lambda: iter([rows]))
    flip(path, at)
    table = stored_table(path, width=3, build=lambda: iter([rows]))
    found = table.searchsorted(values, column=1)
    np.testing.assert_array_equal(found, np.searchsorted(rows[:, 1], values))
    np.testing.assert_array_equal(table[found - 1], rows[found - 1])
    assert table[at // 24].tolist() == rows[at // 24].tolist()
