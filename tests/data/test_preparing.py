"""Preparing a store in shares, after a kill, and from token ids."""

import json
import sys

import pytest
from helpers import assert_same_trees, finish, small_job, spawn

from meshloom.data.store import encode, prepare


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def files(corpus, tmp_path, monkeypatch):
    """Three parts, of several shards each."""
    monkeypatch.setattr(encode, "SHARD_SIZE", 900)
    (tmp_path / "text").mkdir()
    for number in range(3):
        (tmp_path / f"text/{number}.txt").write_text(corpus.text.read_text().replace(" .", f" w{number} ."))
    return tmp_path / "text"


@pytest.fixture
def prepare_into(files, corpus, cli, tmp_path):
    return lambda name, *flags: cli(
        "data", "prepare", files, "--tokenizer", corpus.vocab, "--out", tmp_path / name, "--json", *flags
    )


@pytest.mark.parametrize("workers", [2, 3, 7])
def test_the_store_is_the_same_however_the_work_is_shared(prepare_into, tmp_path, workers, monkeypatch):
    prepare_into("whole")
    written = []
    monkeypatch.setattr(
        prepare, "write_shard", lambda p, c, f=prepare.write_shard: written.append(p) or f(p, c)
    )
    results = [
        json.loads(prepare_into("shared", "--task", f"{n}/{workers}")[1]) for n in reversed(range(workers))
    ]
    assert [result["complete"] for result in results] == [False] * (workers - 1) + [True]
    assert contents(tmp_path / "shared") == contents(tmp_path / "whole")
    assert len(written) == len(set(written)) > 15


def test_preparing_goes_on_after_a_kill(prepare_into, corpus, cli, tmp_path, monkeypatch):
    prepare_into("whole")
    calls = []

    def write_shard(path, columns, write=prepare.write_shard):
        calls.append(path)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return write(path, columns)

    monkeypatch.setattr(prepare, "write_shard", write_shard)
    assert prepare_into("killed")[0] == 130
    assert "unfinished store" in cli("train", "bert-pretrain", "--data", tmp_path / "killed")[2]
    assert prepare_into("killed")[0] == 0
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")
    assert len(calls) == len(set(calls)) + 1, "only the interrupted shard is done again"


def test_a_repaired_file_leaves_no_stale_shard_and_a_finished_store_is_not_overwritten(
    prepare_into, files, tmp_path
):
    good = (files / "2.txt").read_bytes()
    (files / "2.txt").write_bytes(good * 3 + b"\0")
    assert prepare_into("store")[0] == 2
    (files / "2.txt").write_bytes(good)
    (files / "0.txt").write_text("w5 w6")
    assert prepare_into("store")[0] == prepare_into("store")[0] == prepare_into("fresh")[0] == 0
    assert {p.name for p in (tmp_path / "store").iterdir()} == {
        p.name for p in (tmp_path / "fresh").iterdir()
    }
    (files / "0.txt").write_text("w7")
    assert "holds another store" in prepare_into("store")[2]


def test_token_ids_give_the_examples_of_their_text(corpus, cli, tmp_path):
    settings = {"task.next_sentence": False}
    from_text = small_job(corpus, settings)
    documents = from_text.tokenizer.encode(corpus.text.read_text().split("\n\n"))
    path = tmp_path / "ids.jsonl"
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    from_ids = small_job(corpus, settings | {"data.paths": path})
    assert_same_trees(from_ids.batches[2].arrays, from_text.batches[2].arrays)

    assert "holds ids" in cli("data", "prepare", path)[2]
    path.write_text('{"input_ids": [5]}\n{"input_ids": [5, 131]}')
    assert (
        "ids.jsonl:2: the id 131 is outside" in cli("data", "prepare", path, "--tokenizer", corpus.vocab)[2]
    )


@pytest.mark.system
def test_three_processes_prepare_the_store_that_one_does(corpus, tmp_path):
    for number in range(3):  # The spaces make each file a part of its own, and cost nothing to tokenise.
        (tmp_path / f"{number}.txt").write_text(
            f"{corpus.text.read_text()}w{number}{' ' * encode.SHARD_SIZE}"
        )
    command = ["data", "prepare", tmp_path / "*.txt", "--tokenizer", corpus.vocab, "--out"]
    assert finish(spawn(*command, tmp_path / "one"))[0] == 0
    assert finish(spawn("launch", "-n", 3, "--", *command, tmp_path / "three"))[0] == 0
    assert len(list((tmp_path / "one").glob("*.bin"))) >= 3
    assert contents(tmp_path / "three") == contents(tmp_path / "one")


def test_clearing_stale_shards_spares_other_files(prepare_into, tmp_path):
    (tmp_path / "store/progress").mkdir(parents=True)
    (tmp_path / "store/model.bin").write_text("mine")
    assert prepare_into("store")[0] == 0
    assert (tmp_path / "store/model.bin").read_text() == "mine"


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "upath", None)
    status, _, err = cli("data", "count", "s3://bucket/text")
    assert (status, "pip install 'meshloom[s3]'" in err) == (2, True)
