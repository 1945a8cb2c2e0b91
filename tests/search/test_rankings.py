"""Scores of rankings are pytrec_eval's. Mining, and reranking what an index finds."""

import json
import shutil

import numpy as np
import pytest
import pytrec_eval
import scipy.special
import scipy.stats
from helpers import read_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from labelled import encoder_in, index_in, reranker_in, text, tiny_config, write_lines

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.tasks.search.ranking import ranked, ranking_scores
from meshloom.tasks.shared.batches import rows_of

THEIRS = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}


def trec_scores(qrels, run):
    measures = {"ndcg_cut.10", "recall.10,100", "recip_rank"}
    by_query = pytrec_eval.RelevanceEvaluator(qrels, measures).evaluate(run).values()
    scores = {ours: np.mean([each[theirs] for each in by_query]) for ours, theirs in THEIRS.items()}
    return scores | {"mrr_at_10": np.mean([x["recip_rank"] * (x["recip_rank"] >= 0.1) for x in by_query])}


def assert_scores(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.integers(1, 150))
def test_graded_labels_and_ties_are_scored_as_in_trec_eval(seed, count):
    random = np.random.default_rng(seed)
    scores = random.integers(0, 20, count).astype(float)
    labels = random.choice([-1, 0, 0, 0, 1, 2, 3], count)
    ids = [f"{count - n:03}" for n in range(count)]
    qrels, run = ({"q": dict(zip(ids, x.tolist(), strict=True))} for x in (labels, scores))
    assert_scores(
        ranking_scores([(labels[ranked(scores, np.arange(count))], labels)]), trec_scores(qrels, run)
    )


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """Some documents have the same text, and so tie."""
    folder = tmp_path_factory.mktemp("beir")
    corpus = [{"_id": f"d{n}", "title": f"w{n % 50}" * (n % 2), "text": text(n % 50, 9)} for n in range(120)]
    write_lines(folder / "corpus.jsonl", corpus)
    write_lines(folder / "queries.jsonl", [{"_id": n, "text": text(n, 4) + " ."} for n in range(30)])
    (folder / "qrels").mkdir()
    for split, queries in (("train", range(10)), ("test", range(10, 30))):
        rows = [f"{n}\td{(n + 50 * k) % 120}\t{(n + k) % 3}" for n in queries for k in range(1 + n % 3)]
        (folder / f"qrels/{split}.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *rows]))
    return folder


def qrels_in(collection):
    qrels = {}
    for line in (collection / "qrels/test.tsv").read_text().splitlines()[1:]:
        query, document, label = line.split("\t")
        qrels.setdefault(query, {})[document] = int(label)
    return qrels


@pytest.fixture(scope="module")
def encoder(labelled):
    return ml.load(encoder_in(labelled), devices=1, recipe="embed")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_a_collection_is_scored_as_pytrec_eval_does(collection, encoder):
    corpus = read_rows(collection / "corpus.jsonl")
    texts = [f"{each['title']} {each['text']}".strip() for each in corpus]
    by_text = dict(zip(texts, unit(encoder.embed(texts)), strict=True))
    queries = unit(encoder.embed(collection / "queries.jsonl"))
    qrels = qrels_in(collection)
    run = {
        query: {x["_id"]: float(queries[int(query)] @ by_text[t]) for x, t in zip(corpus, texts, strict=True)}
        for query in qrels
    }
    scores = encoder.evaluate(collection)
    assert scores["examples"] == 20
    assert_scores(scores, trec_scores(qrels, run))


def test_scored_pairs_get_spearman_and_pairs_the_loss_of_one_batch(encoder):
    pairs = [{"sentence1": f"w{n} w3", "sentence2": f"w{n + 20} " + text(n, 7)} for n in range(20)]
    first, second = (unit(encoder.embed([each[key] for each in pairs])) for key in pairs[0])
    labels = np.arange(20) % 6 / 2
    scores = encoder.evaluate([each | {"score": x} for each, x in zip(pairs, labels, strict=True)])
    cosines = (first * second).sum(axis=1)
    assert scores["spearman"] == pytest.approx(scipy.stats.spearmanr(cosines, labels).statistic)
    differences = 20 * (cosines[:, None] - cosines)[labels[:, None] < labels]
    assert scores["loss"] == pytest.approx(np.log1p(np.exp(differences).sum()), rel=1e-4)
    expected = -np.diag(scipy.special.log_softmax(20 * first @ second.T, axis=1)).mean()
    assert encoder.evaluate(pairs)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def reranker(labelled):
    return ml.load(reranker_in(labelled), devices=1)


def test_a_reranker_ranks_within_each_query_wherever_its_rows_are(reranker):
    rows = [{"query": f"w{n % 5}", "document": f"w{n} w9", "label": n * n % 7 % 3} for n in range(70)]
    qrels, run = {}, {}
    for row, each in zip(rows, reranker.predict(rows), strict=True):
        qrels.setdefault(row["query"], {})[row["document"]] = row["label"]
        run.setdefault(row["query"], {})[row["document"]] = each["prediction"]
    assert_scores(reranker.evaluate(rows), trec_scores(qrels, run))
    lists = [{"query": query, "documents": list(x), "labels": list(x.values())} for query, x in qrels.items()]
    assert_scores(reranker.evaluate(lists), trec_scores(qrels, run))
    [pair] = reranker.predict([("w0", "w0 w9")])
    assert pair["prediction"] == pytest.approx(run["w0"]["w0 w9"], abs=1e-5)
    assert len(reranker.predict([{"query": "w0", "pos": "w1", "neg": ["", "w2"]}])[0]["prediction"]) == 3
    errors = [abs(2 * run[query][text] - label) for query in qrels for text, label in qrels[query].items()]
    assert reranker.evaluate(rows)["mae"] == pytest.approx(np.mean(errors), rel=1e-4)
    assert reranker.predict(lists)[2]["prediction"] == pytest.approx(list(run["w2"].values()), abs=1e-5)


@pytest.mark.system
def test_what_an_index_misses_counts_against_a_reranker(labelled, collection, encoder, reranker, tmp_path):
    corpus = [
        each | {"text": f"w{n} {each['text']}"}
        for n, each in enumerate(read_rows(collection / "corpus.jsonl"))
    ]
    folder = shutil.copytree(collection, tmp_path / "beir")
    write_lines(folder / "corpus.jsonl", corpus)
    ml.index(folder / "corpus.jsonl", encoder=encoder_in(labelled), out=tmp_path / "index", devices=1)
    texts = [f"{each['title']} {each['text']}".strip() for each in corpus]
    queries = [each["text"] for each in read_rows(folder / "queries.jsonl")]
    similarities = encoder.embed(queries) @ encoder.embed(texts).T
    qrels = qrels_in(folder)
    found, reranked = {}, {}
    for query in qrels:
        best = np.argsort(-similarities[int(query)])[:40]
        [scores] = reranker.predict([{"query": queries[int(query)], "documents": [texts[n] for n in best]}])
        found[query] = {f"d{n}": float(similarities[int(query), n]) for n in best}
        reranked[query] = dict(zip(found[query], scores["prediction"], strict=True))
    options = {"index": tmp_path / "index", "set": {"task.candidates": 40}, "devices": 1}
    scores = ml.evaluate(reranker_in(labelled), folder, **options)
    assert 0 < scores["recall_at_100"] < 0.7
    assert_scores(scores, trec_scores(qrels, reranked))
    assert scores["retriever_ndcg_at_10"] == pytest.approx(trec_scores(qrels, found)["ndcg_at_10"])


@pytest.mark.parametrize("margin", [0.1, None])
def test_mined_negatives_are_the_best_below_the_margin(labelled, encoder, tmp_path, margin):
    passages = [each["text"] for each in read_rows(labelled / "passages.jsonl")]
    records = [{"query": f"w{n % 4} w5", "positive": passages[n]} for n in range(6)]
    settings = {"task.index": index_in(labelled), "task.margin": margin, "task.mined": 2}
    job = task_job(tiny_config(labelled, "embed", settings, data=write_lines(tmp_path / "a.jsonl", records)))
    similarities = encoder.embed([each["query"] for each in records]) @ encoder.embed(passages).T
    for number, scores in enumerate(similarities):
        known = [n for n in range(6) if n % 4 == number % 4]
        limit = np.inf if margin is None else scores[known].min() - margin * abs(scores[known].min())
        best = [passages[n] for n in np.argsort(-scores) if n not in known and scores[n] <= limit][:2]
        mined = [row.token_ids()[1:-1] for row in rows_of(job.batches.examples, number)[2:]]
        assert sorted(mined) == sorted(job.tokenizer.encode(best))


@pytest.mark.system
def test_rag_takes_the_passages_that_its_reranker_likes_best(labelled, encoder, reranker, tmp_path):
    settings = {"task.reranker": reranker_in(labelled), "task.rerank_depth": 12, "train.steps": 2}
    run = ml.run(tiny_config(labelled, "rag", settings, out=tmp_path / "run"))
    passages = [each["text"] for each in read_rows(labelled / "passages.jsonl")]
    [answer] = ml.generate(run.out / "export", "w7 w8", devices=1)
    found = np.argsort(-encoder.embed(passages) @ encoder.embed(["w7 w8"])[0])[:12]
    [scores] = reranker.predict([{"query": "w7 w8", "documents": [passages[n] for n in found]}])
    expected = found[np.argsort(scores["prediction"])[::-1][:2]].tolist()
    assert [each["id"] for each in answer["passages"]] == [f"p{n}" for n in expected]
    assert expected != found[:2].tolist()
    with pytest.raises(ml.InputError, match="The data has changed"):
        ml.resume(run.out, set={"task.reranker": reranker_in(labelled, 1), "train.steps": 3})
    assert json.loads((run.out / "status.json").read_text())["step"] == 2


def test_whole_queries_are_held_out_and_sampled(labelled, collection, tmp_path):
    rows = [{"query": f"w{n % 10}", "document": f"w{n}", "label": n < 10} for n in range(50)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = {"eval.fraction": 0.25, "eval.max_examples": 7}
    job = task_job(tiny_config(labelled, "rerank", settings, data=data))
    assert (job.train.size, job.held_out["eval"].dataset.by_query.sizes.tolist()) == (35, [5, 5])
    job = task_job(tiny_config(labelled, "embed", {"eval.fraction": 0.3}, data=collection))
    assert len(job.held_out["eval"].dataset.judgements.corpus) == 120


@pytest.mark.parametrize(
    "case",
    [pytest.param("embed", marks=pytest.mark.system), pytest.param("rerank", marks=pytest.mark.exhaustive)],
)
def test_eval_of_a_run_reads_its_held_out_data_as_the_run_did(labelled, tmp_path, case):
    passages = [each["text"] for each in read_rows(labelled / "passages.jsonl")]
    rows = [{"query": f"w{n}", "positive": passages[n], "bad": f"w{n + 50} w3"} for n in range(20)]
    settings = {"task.negative_fields": "bad", "task.index": index_in(labelled), "task.candidates": 9}
    settings |= {"eval.fraction": 0.2, "train.steps": 1, "out": tmp_path / "run"}
    run = ml.run(tiny_config(labelled, case, settings, data=write_lines(tmp_path / "a.jsonl", rows)))
    scores = ml.evaluate(run.out, devices=1)
    for name in ("loss", "examples", "tokens", "ndcg_at_10"):
        assert scores[name] == pytest.approx(run.scores["eval"][name], rel=1e-4)
    assert scores["texts" if case == "embed" else "examples"] > 4 * 3 + 8, "the index gave nothing"


def test_a_query_gets_its_mined_negatives_once_for_the_binary_loss(labelled, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"query": "w1", "positive": f"w{n}"} for n in range(4)])
    settings = {"task.index": index_in(labelled), "task.margin": None}
    assert task_job(tiny_config(labelled, "rerank", settings, data=data)).train.size == 4 + 3
