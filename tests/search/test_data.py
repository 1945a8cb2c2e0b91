"""The forms of queries and documents, and what is refused."""

import json

import pytest
from labelled import tiny_config, write_lines

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.batches import rows_of


def first_texts(labelled, data, case="embed", **settings):
    job = task_job(tiny_config(labelled, case, settings, data=data))
    first, second, *others = (job.tokenizer.decode(x.token_ids()) for x in rows_of(job.batches.examples, 0))
    return job, [first, second, *sorted(others)]


FORMS = {
    "a.jsonl": json.dumps({"anchor": "w1", "positive": "w2 w3", "negative_1": "w4", "negative_2": "w5"}),
    "b.jsonl": json.dumps({"query": "w1", "pos": ["w2 w3"], "neg": ["w4", "w5"]}),
    "c.jsonl": json.dumps({"query": "w1", "docs": ["w4", "w2 w3", "w5"], "labels": [0, 1, 0]}),
    "d.json": json.dumps(
        [
            {
                "question": "w1",
                "positive_ctxs": [{"title": "w2", "text": "w3"}],
                "negative_ctxs": [{"text": "w4"}],
                "hard_negative_ctxs": [{"title": None, "text": "w5"}],
            }
        ]
    ),
    "e.csv": "\ufeffQuery;Positive;Negatives\r\nw1;w2 w3;['w4', 'w5']\r\n\r\n",
    "f.csv": "query,positive,negative 1,negative 2,negative 3\nw1,w2 w3,w4,,w5\n",
    "g.tsv": "w1\tw2 w3\tw4\tw5\nw6\tw2 w3\tw4\tw7\n",
    "h.csv": "query,title,text,relevant\nw1,w2,w3,1\nw1,,w4,0\nw1,w5,,0\nw1,,w5,0\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_list(labelled, tmp_path, name):
    (tmp_path / name).write_text(FORMS[name])
    settings = {"task.loss": "in_batch", "data.unlabelled": "skip"}
    assert first_texts(labelled, tmp_path / name, **settings)[1] == ["w1", "w2 w3", "w4", "w5"]


def test_labelled_rows_are_scored_pairs_unless_they_are_to_be_lists(labelled, tmp_path):
    data = tmp_path / "a.csv"
    data.write_text("query,document,label\nw1,w2,yes\nw6,w7,no\nw1,w4,no\n")
    job, texts = first_texts(labelled, data)
    assert (job.config.task.loss, job.train.size, texts) == ("cosent", 3, ["w1", "w2"])
    job, texts = first_texts(labelled, data, **{"task.loss": "in_batch"})
    assert (job.train.size, texts) == (1, ["w1", "w2", "w4"])
    assert job.train.dataset.notes["negatives left out, as their query has no positive"] == 1


GOOD = {"query": "w1", "document": "w2", "label": 1}


@pytest.mark.parametrize(
    ("case", "records", "settings", "message"),
    [
        ("embed", [GOOD, GOOD | {"query": " "}], {}, r"a.jsonl:2: the query is empty.*data.unlabelled=skip"),
        ("embed", [GOOD, GOOD | {"label": None}], {}, "a.jsonl:2: the label is missing"),
        ("embed", [GOOD | {"label": "entailment"}], {}, "a.jsonl:1: the label 'entailment' is not a number"),
        ("embed", [GOOD | {"document": ["w1", "w2"]}], {}, "2 documents and 1 labels"),
        ("embed", [{"query": "w1", "other": "w2"}], {}, "no column for the document.*data.pair_field"),
        ("embed", [GOOD | {"label": 0}], {"task.loss": "in_batch"}, "no document here is relevant"),
        ("embed", [{"query": "w1", "doc": "w2"}], {"task.loss": "cosent"}, "needs pairs whose scores differ"),
        ("embed", [GOOD], {"task.matryoshka": "64"}, "a vector has only 32"),
        ("embed", [GOOD], {"task.similarity": "manhattan"}, "similarity_fn_name is manhattan"),
        ("embed", [GOOD], {"train.batch_tokens": 99}, "Use --batch"),
        ("embed", [GOOD], {"task.dense": "8", "lora.rank": 2, "lora.full": "2_Dense"}, "cannot hold a dense"),
        ("embed", [{"query-id": 1, "corpus-id": 2, "score": 1}], {}, "Put queries.jsonl in its folder"),
        ("embed", [{"query-id": 1, "corpus-id": 2, "query": 7, "doc": 8}] * 2, {}, "'query' has numbers"),
        ("embed", [GOOD], {"task.matryoshka": "8", "task.similarity": "dot"}, "compares cosines"),
        ("listwise", [GOOD, GOOD | {"document": "w3", "label": 0}], {"task.negatives": 0}, "needs negatives"),
        ("rerank", [GOOD, GOOD], {}, "nothing to rank.*--index"),
        ("rerank", [GOOD, GOOD | {"label": -1}], {}, "a.jsonl:2: the label -1 is not from 0 to 1"),
        ("listwise", [GOOD, GOOD | {"query": "w3", "label": 0}], {}, "No query has documents with different"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(labelled, tmp_path, case, records, settings, message):
    with pytest.raises(ml.InputError, match=message):
        task_job(tiny_config(labelled, case, settings, data=write_lines(tmp_path / "a.jsonl", records)))


def test_judgements_follow_their_corpus_and_name_an_id_that_it_lacks(labelled, tmp_path):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n1\ta\t1\n1\tb\t0\n")
    write_lines(tmp_path / "queries.jsonl", [{"_id": "1", "text": "w1"}])
    for word in ("w2", "w3"):
        write_lines(
            tmp_path / "corpus.jsonl", [{"_id": "a", "title": "w9", "text": word}, {"_id": "b", "text": "w4"}]
        )
        assert first_texts(labelled, tmp_path)[1] == ["w1", f"w9 {word}", "w4"]
    write_lines(tmp_path / "corpus.jsonl", [{"_id": "a", "text": "w2"}])
    with pytest.raises(ml.InputError, match=r"train.tsv:3: .*corpus.jsonl has no id 'b'"):
        first_texts(labelled, tmp_path)


def test_pairs_whose_labels_are_all_1_are_positives(labelled, tmp_path):
    job, _ = first_texts(labelled, write_lines(tmp_path / "a.jsonl", [GOOD, GOOD | {"query": "w3"}]))
    assert job.config.task.loss == "in_batch"


def test_numbers_that_may_be_labels_are_named(labelled, tmp_path, caplog):
    first_texts(
        labelled, write_lines(tmp_path / "a.jsonl", [{"doc_id": 4, "query": "w1", "doc": "w2", "ok": 0}])
    )
    assert "a.jsonl:1: 'ok' is not read" in caplog.text


def test_a_first_row_of_sentences_is_no_header(labelled, tmp_path):
    (tmp_path / "a.tsv").write_text("w1 w2 w3 w4\tw5 w6\nw7\tw8\n")
    assert first_texts(labelled, tmp_path / "a.tsv")[1] == ["w1 w2 w3 w4", "w5 w6"]


@pytest.mark.parametrize(
    "content",
    [
        "1\t7\t1\n1\t8\t0\n",
        "1 0 7 1\n1 0 8 0\n",
        "1\tQ0\t7\t2\n1\tQ0\t8\t-1\n",
        "qid,pid,rel\n1.0,7.0,1\n1.0,8.0,0\n",
    ],
)
def test_judgements_as_trec_and_pandas_write_them(labelled, tmp_path, content):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/train.tsv").write_text(content)
    (tmp_path / "qrels/test.tsv").write_text("1\t8\t1\n")
    write_lines(tmp_path / "queries.jsonl", [{"_id": "1", "text": "w1"}])
    write_lines(tmp_path / "corpus.jsonl", [{"_id": "7", "text": "w2"}, {"_id": "8", "text": "w4"}])
    job, texts = first_texts(labelled, tmp_path / "qrels")
    assert (job.train.size, texts) == (1, ["w1", "w2", "w4"])
