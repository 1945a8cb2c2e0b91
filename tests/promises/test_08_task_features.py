"""Promise 8 for the recipes with a head: the features are the data."""

import json

import numpy as np
import pytest
from helpers import CLS, SEP, example_bytes, to_predict
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.readers import documents as running_text
from meshloom.readers.formats.tfrecord import frame
from meshloom.tasks.shared.batches import only_row


def job_on(labelled, case, file, content, settings=None):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return task_job(tiny_config(labelled, case, settings, data=file))


def as_held_out(job):
    """Its training data, with the records and the references that only an evaluation keeps."""
    features = job.setup.features
    return features.dataset(features.read(job.config.data, "eval"), job.tokenizer, "eval")


def words_of(dataset):
    return [sentence.words for sentence in dataset.records]


def examples_of(job):
    """Each example's tokens, and its targets by position."""
    examples = job.train.dataset.examples
    for number in range(len(examples)):
        row = only_row(examples, number)
        yield row.token_ids(), row.labels_by_index()


def test_every_token_of_a_context_is_in_a_window_and_each_span_maps_back(labelled):
    job = task_job(tiny_config(labelled, "qa", {"task.overlap": 6}))
    examples = examples_of(job)
    encode = job.tokenizer.encode
    assert max(len(windows) for _, windows in as_held_out(job).records) > 2
    for question, windows in as_held_out(job).records:
        seen = {}
        found = 0
        for (start, offsets), (tokens, targets) in zip(windows, examples, strict=False):
            assert tokens[:start] == [CLS, *encode([question.text])[0], SEP]
            seen |= dict(zip(map(tuple, offsets.tolist()), tokens[start:-1], strict=True))
            first, last = (next(at for at, bits in targets.items() if bits & side) for side in (1, 2))
            if first:
                found += 1
                assert (
                    question.context[offsets[first - start, 0] : offsets[last - start, 1]]
                    == question.answers[0].text
                )
        assert list(seen.values()) == encode([question.context])[0]
        assert bool(found) == bool(question.answers)


QUESTION = {"question": "w1", "context": "w2 w3 w4 w3"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps(QUESTION | {"answers": {"text": ["w3"], "answer_start": [9]}})),
        ("a.json", json.dumps([QUESTION | {"answers": [{"text": " w3", "answer_start": 8}]}])),
        ("a.csv", "Question,Context,Answer,answer_start\nw1,w2 w3 w4 w3,w3,9.0\n"),
    ],
)
def test_flat_questions(labelled, tmp_path, name, content):
    [(_, targets)] = examples_of(job_on(labelled, "qa", tmp_path / name, content))
    assert {at: bits for at, bits in targets.items() if bits} == {6: 3}


def test_an_answer_that_is_not_where_it_says_is_refused(labelled, tmp_path):
    content = json.dumps(QUESTION | {"answers": [{"text": "w3", "answer_start": 4}]})
    with pytest.raises(ml.InputError, match=r"a\.jsonl:1: answer_start is 4, where the context has '3 '"):
        job_on(labelled, "qa", tmp_path / "a.jsonl", content)


def features(**changes):
    ids = {"input_ids": [CLS, 9, SEP, 10, 125, 11, SEP, 0], "input_mask": [1] * 7 + [0]}
    return frame(example_bytes(**ids | {"segment_ids": [0, 0, 0, 1, 1, 1, 1, 0]} | changes))


def test_the_records_of_run_squad(labelled, tmp_path):
    content = b"".join(features(start_positions=[a], end_positions=[b]) for a, b in [(3, 4), (0, 0)])
    job = job_on(labelled, "qa", tmp_path / "train.tf_record", content)
    assert as_held_out(job).references == [["w5a"], []]
    tokens, targets = next(examples_of(job))
    assert (tokens, targets[3], targets[4]) == ([CLS, 9, SEP, 10, 125, 11, SEP], 1, 2)


def squad_window(question, context, answer=(0, 0), **more):
    """Full with three tokens of context."""
    padding = [0] * (3 - len(context))
    ids = [CLS, question, SEP, *context, SEP]
    return features(
        input_ids=ids + padding,
        input_mask=[1] * len(ids) + padding,
        segment_ids=[0, 0, 0] + [1] * (len(context) + 1) + padding,
        start_positions=answer[:1],
        end_positions=answer[1:],
        **more,
    )


# Google's run_squad.py flags a question without an answer, and the Model Garden's any window without one.
@pytest.mark.parametrize("of_a_miss", [{}, {"is_impossible": [0]}, {"is_impossible": [1]}], ids=str)
def test_a_window_that_misses_the_answer_is_not_a_question_without_one(labelled, tmp_path, of_a_miss):
    windows = [squad_window(9, [10, 11, 12], **of_a_miss), squad_window(9, [12, 13], (4, 4))]
    job = job_on(labelled, "qa", tmp_path / "v1", b"".join(windows))
    dataset = as_held_out(job)
    assert job.config.task.no_answer is False
    assert (dataset.references, dataset.notes["without an answer"]) == ([["w8"]], 0)
    assert [targets[0] for _, targets in examples_of(job)] == [3, 0]  # The miss points at [CLS], as there.
    logits = np.zeros((7 + 6, 2))
    logits[7 + 4] = 1
    assert [each["prediction"] for each in job.setup.scores.predictions(dataset, logits)] == ["w8"]
    assert (
        job_on(labelled, "qa", tmp_path / "shuffled", b"".join(windows[::-1])).config.task.no_answer is False
    )

    windows.append(squad_window(20, [10, 11], is_impossible=[1]))
    job = job_on(labelled, "qa", tmp_path / "v2", b"".join(windows))
    assert (job.config.task.no_answer, as_held_out(job).references) == (True, [["w8"], []])


def test_an_answer_that_no_window_holds_does_not_make_a_question_impossible(labelled, tmp_path):
    job = job_on(labelled, "qa", tmp_path / "v1", squad_window(9, [10, 11], is_impossible=[0]))
    assert job.config.task.no_answer is False


def test_the_records_of_run_classifier_leave_out_padding_and_have_their_ids_checked(labelled, tmp_path):
    content = b"".join(features(label_ids=[n % 2], is_real_example=[int(n < 3)]) for n in range(5))
    job = job_on(labelled, "classify", tmp_path / "a", content)
    assert (list(job.train.dataset.references), job.train.dataset.notes["left out as padding"]) == (
        ["0", "1", "0"],
        2,
    )
    with pytest.raises(ml.InputError, match=r"record 6 at byte .*the id 131, outside"):
        job_on(
            labelled, "classify", tmp_path / "a", content + features(label_ids=[0], input_ids=[CLS, 131] * 4)
        )


def test_googles_own_records_hold_the_labels_of_their_source(labelled, shared, tmp_path):
    vocabulary = [f"t{n}" for n in range(30_522)]
    vocabulary[0] = "[PAD]"
    vocabulary[100:104] = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    records, text = (
        task_job(
            tiny_config(labelled, "classify", {"data.tokenizer": tmp_path / "vocab.txt"}, data=shared / name)
        )
        for name in ("tfrecord/mrpc_eval.tf_record", "tfrecord/mrpc_dev.tsv")
    )
    assert list(records.train.dataset.references) == list(text.train.dataset.references)
    assert text.train.dataset.references.count("1") == 279


def test_each_word_is_tagged_once_at_its_first_piece(labelled):
    job = task_job(tiny_config(labelled, "tag", {"data.length": 12}))
    pairs = [line.split() for line in (labelled / "tags.conll").read_text().splitlines() if line]
    expected = [(job.tokenizer.encode([word])[0][0], tag) for word, tag in pairs]
    labels = job.config.task.labels
    assert [
        (tokens[at], labels[n]) for tokens, targets in examples_of(job) for at, n in targets.items()
    ] == expected
    assert job.train.dataset.notes["cut into several windows"] > 10


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("iob1", '-DOCSTART- -X- O\n\n#1 NN I-PER\n\ufe0f NN I-PER\n" NN B-PER\n\nw1 NN O\n\n\n'),
        ("header.tsv", 'word\ttag\n#1\tB-PER\n\ufe0f\tI-PER\n"\tB-PER\n\nw1\tO'),
        ("rows.tsv", 'tokens\ttags\n#1 \ufe0f "\tB-PER I-PER B-PER\nw1\tO'),
        ("pandas.csv", """tokens,tags\n"['#1', '\ufe0f', '""']",['B-PER' 'I-PER' 'B-PER']\n['w1'],['O']"""),
        ("tabs.txt", '# sent_id = 1\n#1\tB-PER\n\ufe0f\tI-PER\n"\tB-PER\n\t\nw1\tO'),
        (
            "a.jsonl",
            '{"tokens": ["#1", "\ufe0f", "\\""], "ner_tags": ["B-PER", "I-PER", "B-PER"]}\n'
            '{"tokens": ["w1"], "ner_tags": ["O"]}',
        ),
    ],
)
def test_the_layouts_of_tagged_words(labelled, tmp_path, name, content):
    dataset = as_held_out(job_on(labelled, "tag", tmp_path / name, content))
    assert words_of(dataset) == [["#1", "\ufe0f", '"'], ["w1"]]
    assert dataset.references == [["B-PER", "I-PER", "B-PER"], ["O"]]
    assert len(dataset.examples.labels) == 4


def test_universal_dependencies(labelled, tmp_path):
    words = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET"), ("2.1", "x", "X")]
    content = "# text = du\n" + "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in words)
    dataset = as_held_out(job_on(labelled, "tag", tmp_path / "a", content))
    assert (words_of(dataset), dataset.references) == ([["de", "le"]], [["ADP", "DET"]])


@pytest.mark.parametrize(
    "lines", [["Ann lives here ."], ["a b", "c d"], ["a b", "", "c d"], ["Ann", "Bob"]], ids=str
)
def test_sentences_of_one_length_are_not_taken_for_columns(labelled, tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    dataset = to_predict(task_job(tiny_config(labelled, "tag")), tmp_path / "a.txt")
    assert words_of(dataset) == [line.split() for line in lines if line]


def test_a_blank_answer_is_missing_unless_questions_may_have_none(labelled, tmp_path):
    content = "question,context,answer\nw1,w2 w3,w3\nw1,w2,\n"
    with pytest.raises(ml.InputError, match=r"a\.csv:3: the answer is blank"):
        job_on(labelled, "qa", tmp_path / "a.csv", content)
    job = job_on(labelled, "qa", tmp_path / "a.csv", content, {"task.no_answer": True})
    assert as_held_out(job).references == [["w3"], []]


def test_an_unknown_tag_is_named_with_its_own_line(labelled, tmp_path):
    with pytest.raises(ml.InputError, match=r"a:4: the label 'VERB' is not one of"):
        job_on(labelled, "tag", tmp_path / "a", "a DET\n\nb NOUN\nc VERB\n", {"task.labels": "DET,NOUN"})


def test_running_text_is_tokenised_as_if_it_were_whole(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(running_text, "_PASSAGE", 20)
    whole = (
        "\n \n"
        + "".join(f"{' ' * (n % 3)}w{n} it's{' ' * (n % 4)}" + "\n" * (1 + n % 5 // 3) for n in range(60))
        + "end"
    )
    job = job_on(labelled, "lm", tmp_path / "a.txt", "\ufeff" + whole.replace("\n", "\r\n"))
    assert [token for tokens, _ in examples_of(job) for token in tokens] == job.tokenizer.encode([whole])[0]


def test_documents_are_joined_by_the_end_token_and_targets_are_the_next_tokens(labelled, tmp_path):
    texts = ["w1 w2\n\n w3 " * 9, "", "<|endoftext|>", "x", "y " * 40]
    job = job_on(labelled, "lm", tmp_path / "a.jsonl", "".join(json.dumps({"text": t}) + "\n" for t in texts))
    expected = [token for ids in job.tokenizer.encode(texts) if ids for token in (0, *ids)][1:]
    assert expected.count(0) == 3
    assert [token for tokens, _ in examples_of(job) for token in tokens] == expected
    assert all(targets == dict(enumerate(tokens[1:])) for tokens, targets in examples_of(job))


def test_a_long_pair_loses_the_start_of_its_prompt_and_the_end_of_its_completion(labelled, tmp_path):
    pairs = [("a b c d e f g h i j k l", "!"), ("a", "a b c d e f g h i j k l"), ("", "!")]
    content = "input,output\n" + "".join(f"{a},{b}\n" for a, b in pairs)
    job = job_on(labelled, "completions", tmp_path / "a.csv", content, {"data.length": 8})
    (long,), (mark,), (short,) = job.tokenizer.encode([pairs[0][0]]), *job.tokenizer.encode(["!", "a"])
    assert list(examples_of(job)) == [
        ([*long[-6:], mark, 0], {5: mark, 6: 0}),
        ([short, *long[:7]], dict(enumerate(long[:7]))),
        ([0, mark, 0], {0: mark, 1: 0}),
    ]
    assert job.train.dataset.notes == {"with the prompt truncated": 1, "with the completion truncated": 1}
