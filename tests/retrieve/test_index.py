"""Passages into an index, and the search in it."""

import csv
import json
import shutil

import numpy as np
import pytest
from labelled import encoder_in, index_in, text, write_lines

import meshloom as ml
from meshloom.mesh.layout import OneDevice
from meshloom.mesh.local import local_devices
from meshloom.readers.config import ReaderConfig
from meshloom.retrieve import build, search
from meshloom.retrieve.encoder import Encoder
from meshloom.retrieve.index import Index
from meshloom.retrieve.passages import Passage, read_passages


def read(*paths, words=100):
    return [passage for _, passage in read_passages(paths, ReaderConfig(), words=words)]


def test_tables_of_passages_read_alike(tmp_path):
    expected = [Passage("7", 'She said "go", and\twent.', "A, b"), Passage("x_2", "Plain", "")]
    with (tmp_path / "dpr.tsv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [("id", "text", "title"), *((each.id, each.text, each.title) for each in expected)]
        csv.writer(file, delimiter="\t").writerows(rows)
    records = [{"_id": 7, "Title": "A, b", "text": expected[0].text}, {"_id": "x_2", "text": "Plain"}]
    assert read(tmp_path / "dpr.tsv") == read(write_lines(tmp_path / "beir.jsonl", records)) == expected
    assert read(write_lines(tmp_path / "untitled first.jsonl", records[::-1])) == expected[::-1]
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n\n{"text": b}\n')
    with pytest.raises(ml.InputError, match=r"broken.jsonl:3: not valid JSON.*at line 3"):
        read(tmp_path / "broken.jsonl")


def test_pages_and_plain_text_are_cut_into_chunks_that_lose_no_word(tmp_path):
    paragraphs = ["Loom\n", "a b\n", "Section::::Use.\n", "BULLET::::c\n", "d e f g h i\n"]
    page = {"_id": "9", "wikipedia_id": "9", "wikipedia_title": "Loom", "text": paragraphs}
    assert read(write_lines(tmp_path / "kilt.json", [page | {"anchors": [{"text": "a"}]}]), words=4) == [
        Passage("9_1", "a b c", "Loom", "9", (1, 3)),
        Passage("9_2", "d e f", "Loom", "9", (4, 4)),
        Passage("9_3", "g h i", "Loom", "9", (4, 4)),
    ]
    whole = "\n\n".join(text(n, 23) for n in range(20))
    paths = [tmp_path / x / "a.txt" for x in "xy"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(whole)
    passages = read(*paths, words=9)
    assert " ".join(each.text for each in passages).split() == 2 * whole.split()
    assert max(len(each.text.split()) for each in passages) == 9
    assert len({each.id for each in passages}) == len(passages)


def test_the_shared_collections_are_read_whole(shared):
    assert len(read(shared / "eli5/clapnq_small_passages.tsv")) == 1292
    assert len(read(shared / "eli5/psgs_w100_pyserini_100.jsonl")) == 100


@pytest.mark.parametrize(
    ("pooling", "modules", "mesh"),
    [
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
            ["Normalize"],
            "fsdp=2,tensor=2",
        ),
        ({"pooling_mode_cls_token": True}, [], "data=1"),
        ({"pooling_mode": "max"}, [], "data=1"),
    ],
)
def test_vectors_are_those_of_transformers_pooled_as_the_encoder_says(
    labelled, tmp_path, pooling, modules, mesh
):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    folder = shutil.copytree(encoder_in(labelled), tmp_path / "encoder")
    (folder / "Pooling").mkdir()
    for name, content in {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": kind.removeprefix("Transformer")}
            for kind in ("Transformer", "Pooling", *modules)
        ],
        "Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 9},
        "config_sentence_transformers.json": {
            "prompts": {"query": "w1 ", "document": "w2 w3 "},
            "similarity_fn_name": "dot",
        },
    }.items():
        (folder / name).write_text(json.dumps(content))
    built = ml.index(labelled / "passages.jsonl", encoder=folder, out=tmp_path / "index", mesh=mesh)
    index = Index.open(built["out"])
    model, tokenizer = (
        getattr(transformers, f"Auto{x}").from_pretrained(folder) for x in ("Model", "Tokenizer")
    )
    for passage, vector in zip(index.at(range(30)), index.vectors, strict=True):
        tokens = tokenizer(f"w2 w3 {passage.text}", truncation=True, max_length=9, return_tensors="pt")
        x = model(**tokens).last_hidden_state[0].detach().numpy()
        expected = (
            x.mean(0) / np.linalg.norm(x.mean(0))
            if modules
            else x.max(0)
            if "pooling_mode" in pooling
            else x[0]
        )
        np.testing.assert_allclose(vector, expected, atol=1e-4)
    assert built["truncated"] == sum(len(tokenizer(p.text).input_ids) > 7 for p in index.at(range(30))) > 0
    assert index.record.encoders["question"]["habits"]["prefix"] == "w1 "


def test_e5_is_known_by_its_name_and_a_question_is_the_same_to_the_bit_in_any_company(labelled, tmp_path):
    folder = shutil.copytree(encoder_in(labelled), tmp_path / "e5-small-v2")
    encoder = Encoder(str(folder), "question", {}, layout=OneDevice(), cache=tmp_path)
    assert encoder.config.prefix == "query: "
    texts = [text(n, 9) for n in range(21)]
    np.testing.assert_array_equal(encoder.alone(texts), [encoder.alone([each])[0] for each in texts])


def test_indexing_goes_on_after_a_kill_and_gives_the_same_bytes(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BLOCK", 8)
    options = {"encoder": encoder_in(labelled), "devices": 1}
    seen = []

    def die(done, total):
        if done == 16:
            with (tmp_path / "killed/vectors.f32").open("ab") as file:
                file.write(b"half a block")
            raise KeyboardInterrupt

    ml.index(labelled / "passages.jsonl", out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        ml.index(labelled / "passages.jsonl", out=tmp_path / "killed", on_progress=die, **options)
    with pytest.raises(ml.InputError, match="only 16 of its 30 passages"):
        Index.open(str(tmp_path / "killed"))
    with pytest.raises(ml.InputError, match="another passage encoder"):
        ml.index(labelled / "passages.jsonl", out=tmp_path / "killed", passage_prefix="w1", **options)
    with pytest.raises(ml.InputError, match="an index of other passages"):
        ml.index(labelled / "text.txt", out=tmp_path / "killed", **options)
    ml.index(
        labelled / "passages.jsonl",
        out=tmp_path / "killed",
        on_progress=lambda n, _: seen.append(n),
        **options,
    )
    assert seen == [16, 24]
    for name in ("vectors.f32", "index.json"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "the file is empty"),
        ([{"id": 1, "text": " "}], "The collection is empty"),
        (
            [{"id": n % 3, "text": "a"} for n in range(4)],
            r"p.jsonl:4: the id '0' is also that of .*p.jsonl:1",
        ),
        ([{"id": 1, "words": "a"}], "p.jsonl:1: no column for the passage"),
    ],
)
def test_a_bad_collection_is_named_before_anything_is_embedded(labelled, tmp_path, records, message):
    passages = write_lines(tmp_path / "p.jsonl", records)
    with pytest.raises(ml.InputError, match=message):
        ml.index(passages, encoder=encoder_in(labelled), out=tmp_path / "index", devices=1)
    assert [path.name for path in (tmp_path / "index").iterdir()] in ([], [".lock"])


def test_the_command_reports_what_it_built(labelled, cli):
    flags = ["--encoder", encoder_in(labelled), "--out", index_in(labelled), "--json"]
    status, out, _ = cli("index", labelled / "passages.jsonl", *flags)
    assert (status, json.loads(out)["passages"], json.loads(out)["width"]) == (0, 30, 16)


def numpys(vectors, queries, count):
    scores = (queries[:, None].astype(np.float64) * vectors).sum(axis=2)
    return np.argsort(-scores, axis=1, kind="stable")[:, :count], np.sort(scores)[:, ::-1][:, :count]


@pytest.mark.parametrize("mesh", ["data=1", "fsdp=3", "data=2,fsdp=2,tensor=2"])
def test_exact_search_is_split_over_the_devices_and_finds_what_numpy_does(mesh, monkeypatch):
    monkeypatch.setattr(search, "SHARD_SIZE", 64)
    random = np.random.default_rng(0)
    devices = local_devices(ml.Layout(mesh))
    vectors, queries = random.normal(size=(2, 383, 8)).astype(np.float32)
    vectors[100:140] = vectors[5]  # More ties than there are spare candidates, and as many that nearly tie.
    vectors[200:240] = vectors[6] + random.normal(size=(40, 8)) * 1e-7
    exact = search.Exact(vectors, devices)
    held = [sum(len(shard) for shard in exact.shards if shard.devices() == {device}) for device in devices]
    assert (sum(held), max(held) - min(held) < 8) == (383, True)
    hits = search.nearest(exact, vectors, queries[:200], 7)
    numbers, scores = numpys(vectors, queries[:200], 7)
    np.testing.assert_array_equal(hits.numbers, numbers)
    np.testing.assert_allclose(hits.scores, scores, rtol=1e-6)


def test_approximate_search_finds_most_and_looks_further_when_its_cells_hold_too_few(tmp_path):
    random = np.random.default_rng(0)
    points = random.normal(size=(40, 32))[np.arange(4100) % 40] + random.normal(size=(4100, 32)) / 2
    vectors, queries = np.split(points.astype(np.float32), [4000])
    search.write_approximate(vectors, tmp_path / "cells", on_progress=lambda *_: None)
    assert (tmp_path / "cells").stat().st_size < vectors.nbytes / 2.5
    found = search.nearest(search.Approximate(tmp_path / "cells", probes=8), vectors, queries, 10).numbers
    assert (
        np.mean([np.isin(a, b) for a, b in zip(found, numpys(vectors, queries, 10)[0], strict=True)]) >= 0.95
    )
    many = search.nearest(search.Approximate(tmp_path / "cells", probes=1), vectors, queries, 500).numbers
    assert {len(set(row) - {-1}) for row in many} == {500}
