"""The rag recipe: its draws, its budget, its cache and its scores. test_each_recipe.py has its promises."""

import itertools
import json
import math
from collections import Counter

import h5py
import numpy as np
import pytest
from helpers import assert_same_trees, column, read_rows
from labelled import encoder_in, tiny_config, write_lines
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

import meshloom as ml
from meshloom.data.order import Order
from meshloom.data.table import Table
from meshloom.jobs.task_job import task_job
from meshloom.readers.config import ReaderConfig
from meshloom.retrieve.passages import Passage
from meshloom.retrieve.search import Hits
from meshloom.tasks.rag.questions import read_question
from meshloom.tasks.rag.sampling import at_random, draw
from meshloom.tasks.shared.batches import only_row


def job_of(labelled, settings=None, **options):
    return task_job(tiny_config(labelled, "rag", settings, **options))


def test_passages_are_drawn_without_replacement_by_the_softmax_of_their_scores():
    scores = np.array([0.9, 0.8, 0.5, 0.1], np.float32)
    count = 100_000
    hits = Hits(np.tile([7, 3, 9, 4], (count, 1)), np.tile(scores, (count, 1)))
    bits = Order(1000, seed=0).take(0, count).bits("passages")
    seen = Counter(map(tuple, draw(hits, bits, k=2, temperature=0.3).tolist()))
    p = dict(zip([7, 3, 9, 4], np.exp(scores / 0.3) / np.exp(scores / 0.3).sum(), strict=True))
    for a, b in itertools.combinations(p, 2):
        chance = p[a] * p[b] / (1 - p[a]) + p[b] * p[a] / (1 - p[b])
        assert abs(seen.pop((a, b)) - count * chance) < 4 * math.sqrt(count * chance)
    assert not seen
    assert set(map(tuple, draw(hits, bits, k=2, temperature=0).tolist())) == {(7, 3)}


def test_the_draws_are_those_of_format_1():
    hits = Hits(np.tile(np.arange(50), (2, 1)), np.zeros((2, 50), np.float32))
    drawn = draw(hits, Order(9, seed=1).take(8, 10).bits("passages"), k=2, temperature=1)
    assert [drawn.tolist(), at_random(["Why?"], 3, passages=1000).numbers.tolist()] == [
        [[10, 32], [5, 36]],
        [[455, 319, 667]],
    ]


def test_a_draw_depends_on_the_seed_the_epoch_and_the_example_alone(labelled):
    examples = job_of(labelled).train.dataset.examples

    def drawn(seed, epoch, size=41):
        selection = Order(41, seed).take(41 * epoch, 41 * epoch + 41)
        rows = [examples.passages(selection[np.arange(41)[n : n + size]]) for n in range(0, 41, size)]
        return np.concatenate(rows)[selection.index.argsort()].tolist()

    assert drawn(0, 0) == drawn(0, 0, size=5) != drawn(0, 1)
    assert drawn(0, 0) != drawn(1, 0)


def worded(job):
    """Each example's text before the tokens that carry loss, and those tokens."""
    examples = job.train.dataset.examples
    for number in range(len(examples)):
        row = only_row(examples, number)
        tokens = row.token_ids()
        first = row.indices[0] + 1
        assert row.labels_by_index() == dict(enumerate(tokens[first:], start=first - 1))
        yield [
            job.tokenizer.backend.decode(x, skip_special_tokens=False)
            for x in (tokens[:first], tokens[first:])
        ]


def test_passages_are_trimmed_first_and_only_the_answer_and_its_end_carry_loss(labelled, tmp_path):
    passages = write_lines(tmp_path / "p.jsonl", [{"title": "T", "text": "abcdefgh"}] * 2)
    ml.index(passages, encoder=encoder_in(labelled), out=tmp_path / "index", devices=1)
    answers = ["!", "0123456789", "0123456789" * 4]
    data = write_lines(tmp_path / "q.jsonl", [{"question": "Why", "answers": answers}, {"question": "None"}])
    settings = {"task.index": tmp_path / "index", "data.vocab_size": 257, "data.length": 40}  # Bytes.
    job = job_of(labelled, settings, data=data)
    assert list(worded(job)) == [
        ["c T: abcdefgh\n T: abcdefgh\nq Why\na", " !<|endoftext|>"],
        ["c T: abcdefgh\n T: ab\nq Why\na", " 0123456789<|endoftext|>"],
        ["q Why\na", " " + answers[2][:32]],
    ]
    assert +job.train.dataset.notes == {"with the answer truncated": 1, "skipped for having no answer": 1}
    plain = {
        f"task.{key}": None for key in ("question_marker", "context_marker", "answer_marker", "retrieval")
    }
    job = job_of(labelled, settings | plain | {"task.answers": "first"}, data=data)
    assert list(worded(job)) == [["Why\n", "!<|endoftext|>"]]


def test_live_and_cached_retrieval_give_the_same_batches_and_a_cache_knows_its_own(labelled, tmp_path):
    cached = {"task.retrieval": "cached", "task.retrieved": tmp_path / "found.h5"}
    live, *others = job_of(labelled), job_of(labelled, cached), job_of(labelled, cached)
    for job, step in itertools.product(others, range(20)):
        assert_same_trees(job.batches[step].arrays, live.batches[step].arrays)
        assert job.train.dataset.fingerprint == live.train.dataset.fingerprint
    assert (
        job_of(labelled, {"task.retrieval": "random"}).train.dataset.fingerprint
        != live.train.dataset.fingerprint
    )
    with h5py.File(tmp_path / "found.h5") as file:
        assert file["ids"].asstr()[3].tolist() == [f"p{number}" for number in file["numbers"][3]]
        assert file["scores"].shape == (41, 10)

    ml.index(labelled / "text.txt", encoder=encoder_in(labelled), out=tmp_path / "other", devices=1)
    for change, message in [
        ({"data.max_examples": 40}, "found.h5 was made for other questions"),
        ({"task.index": tmp_path / "other"}, "found.h5 was made with another index"),
        ({"task.candidates": 11}, "holds 10 passages for each question, not 11"),
        ({"task.retrieved": labelled / "text.txt"}, "cannot be used as HDF5"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            job_of(labelled, cached | change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.k": 11}, "task.k is 11, but passages are drawn from only the best 10"),
        ({"task.k": 31, "task.candidates": 40}, "the index has 30"),
        ({"data.length": 8}, r"questions.jsonl:2: this question has 9 tokens"),
        ({"task.index": None}, "needs --index DIR"),
        ({"task.index": "nowhere"}, "no index there"),
        ({"task.search": "approximate"}, "with --approximate"),
        ({"data.label_field": "reply"}, "no column 'reply' for the answers"),
    ],
)
def test_bad_input_is_named_before_training(labelled, settings, message):
    with pytest.raises(ml.InputError, match=message):
        job_of(labelled, settings)


def test_an_index_refuses_questions_from_another_encoder(labelled):
    with pytest.raises(ml.InputError, match="encoder1 is not the question encoder"):
        job_of(labelled, {"task.encoder": encoder_in(labelled, 1)})


def test_kilts_files_give_their_answers_and_pages(shared):
    def questions(name):
        rows = Table.read([str(shared / f"eli5/eli5-{name}-kilt.jsonl")], ReaderConfig())
        return [read_question(row, ReaderConfig(), labelled=True) for row in rows]

    counts = [
        sum(len(q.answers) for q in questions(name)) for name in ("train", "dev", "test_without_answers")
    ]
    assert counts == [15, 28, 0]
    first = questions("dev")[0]
    assert first.is_answered_by(Passage("1", "", page="242855"))
    assert first.is_answered_by(Passage("1", "", "Futures contract"))
    assert not first.is_answered_by(Passage("242855", "", "Loom"))


@pytest.mark.system
def test_a_run_logs_scores_predicts_and_generates_with_its_passages(labelled, tmp_path, cli):
    data = labelled / "questions.jsonl"
    out = tmp_path / "run"
    settings = {"out": out, "eval.data": data, "eval.batch": 41, "train.steps": 23, "optimizer.lr": 0.02}
    scores = ml.run(tiny_config(labelled, "rag", settings | {"model.layers": 1})).scores["eval"]
    rows = read_rows(out / "metrics.jsonl")
    average = column(rows[:20], "loss").mean()
    for row in rows[20:]:
        average = 0.95 * average + 0.05 * row["loss"]
    assert (rows[-1]["average_loss"], rows[-1]["average_perplexity"]) == pytest.approx(
        (average, math.exp(average))
    )

    where = ["--devices", 1, "--batch", 41]
    lines = json.loads(
        cli("predict", out / "export", "--data", data, "--format", "kilt", "--json", *where)[1]
    )
    outputs = [line["output"][0] for line in lines]
    questions = read_rows(data)
    assert [(line["id"], line["input"]) for line in lines] == [(q["id"], q["question"]) for q in questions]
    scorer = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer())
    pairs = list(zip(questions, outputs, strict=True))
    assert scores["rouge_l"] == np.mean(
        [scorer.score(q["answer"], o["answer"])["rougeL"].fmeasure for q, o in pairs]
    )
    assert (
        scores["recall"]
        == np.mean([q["passage_id"] in [p["id"] for p in o["provenance"]] for q, o in pairs])
        > 0
    )
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))

    shown = cli("generate", out, *(q["question"] for q in questions), *where)[1].split("\n\n")[0]
    best = outputs[0]["provenance"][0]
    assert shown.startswith(f"{outputs[0]['answer']}\n  [{best['id']}] {best['text']}\n")


def test_lists_in_cells_read_as_pandas_and_json_write_them(tmp_path):
    rows = [
        "ID,Question,Answers,passage_ids",
        """7,Why,"['a b', 'c']","[1, 2.0]\"""",
        '8,How,[1] says so,"p1, p2"',
    ]
    (tmp_path / "q.csv").write_text("\n".join(rows))
    table = Table.read([str(tmp_path / "q.csv")], ReaderConfig())
    read = [read_question(row, ReaderConfig(), labelled=True) for row in table]
    assert [(q.id, q.answers, q.gold_ids) for q in read] == [
        ("7", ["a b", "c"], {"1", "2"}),
        ("8", ["[1] says so"], {"p1", "p2"}),
    ]
