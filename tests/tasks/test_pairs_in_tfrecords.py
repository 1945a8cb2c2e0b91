"""TFRecords of texts or of ids give an encoder-decoder the examples that the same pairs in a TSV do."""

import json
import zlib

import pytest
from helpers import CLS, PAD, SEP, VOCAB, WORDS, example_bytes
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.readers.formats.tfrecord import TfRecords, frame
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.loading import load_tokenizer

# The first target has one token, and the last pairs are truncated.
PAIRS = [(" ".join(WORDS[n : 3 + 7 * n]), " ".join(WORDS[n : 1 + 5 * n])) for n in range(7)]


def ids(words):
    return [VOCAB.index(word) for word in words.split()]


def as_ids(source, target):
    return {"inputs": [*ids(source), SEP], "targets": [*ids(target), SEP]}


FORMS = {
    "texts": lambda source, target: {"de": [source.encode()], "en": [target.encode()]},
    "texts among others": lambda source, target: {
        "article": [source.encode()],
        "summary": [target.encode()],
        "image": [b"\xff\xd8"],
    },
    "Tensor2Tensor": as_ids,
    "padded": lambda *pair: {name: [*values, PAD, PAD] for name, values in as_ids(*pair).items()},
    "SeqIO": lambda source, target: {
        "inputs": ids(source),
        "targets": ids(target),
        "inputs_pretokenized": [b"-"],
        "targets_pretokenized": [b"-"],
    },
}


def records(form=as_ids):
    return b"".join(frame(example_bytes(**form(*pair))) for pair in PAIRS)


def datasets(labelled, file, content, settings=None, *, recipe="translate"):
    file.write_bytes(content)
    job = task_job(tiny_config(labelled, recipe, settings, data=file, eval_data=file))
    (held_out,) = job.held_out.values()
    return job.train.dataset, held_out.dataset


@pytest.mark.parametrize(
    ("form", "recipe", "settings"),
    [*((form, "translate", {}) for form in FORMS), ("Tensor2Tensor", "seq2seq", {"task.prefix": "w9 "})],
    ids=str,
)
def test_the_examples_prompts_and_references_are_those_of_the_text(
    form, recipe, settings, labelled, tmp_path
):
    tsv = "".join(f"{source}\t{target}\n" for source, target in [("input", "target"), *PAIRS]).encode()
    expected = datasets(labelled, tmp_path / "pairs.tsv", tsv, settings, recipe=recipe)
    actual = datasets(labelled, tmp_path / "train-00001", records(FORMS[form]), settings, recipe=recipe)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.fingerprint, ours.notes) == (theirs.fingerprint, theirs.notes)
        assert (ours.prompts, ours.references) == (theirs.prompts, theirs.references)


def test_a_users_function_is_given_each_feature_as_a_list(labelled, tmp_path):
    (tmp_path / "mine.py").write_text("def pair(x):\n    return x['de'][0].decode(), x['en'][0].decode()\n")
    content = records(FORMS["texts"])
    expected, _ = datasets(labelled, tmp_path / "a", content)
    actual, _ = datasets(labelled, tmp_path / "b", content, {"task.preprocess": f"{tmp_path}/mine.py:pair"})
    assert actual.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        ({"inputs": [5, 131], "targets": [6]}, {}, "record 8 at byte .*the id 131 is outside"),
        ({"inputs": [5], "targets": [-1]}, {}, "record 8 at byte .*the id -1 is outside"),
        ({"inputs": [5, 6], "targets": [b"w1"]}, {}, "record 8 .*the target is not"),
        ({"inputs": [b"\xe9"], "targets": [b"w1"]}, {}, "record 8 .*data.encoding"),
        ({"inputs": [5], "targets": [6], "targets_segmentation": [1]}, {}, "record 8 .*packed"),
        ({"inputs": [5], "targets": [6]}, {"data.tokenizer": None}, "record 1 .*--tokenizer"),
        ({"inputs": [5], "targets": [6]}, {"task.classes": "no yes"}, "record 1 .*need text"),
        ({"inputs": [5], "targets": [6]}, {"task.template": "a {inputs}"}, "record 1 .*Make it text"),
    ],
)
def test_a_record_that_cannot_be_used_is_named(features, settings, message, labelled, tmp_path):
    with pytest.raises(ml.InputError, match=message):
        datasets(labelled, tmp_path / "train", records() + frame(example_bytes(**features)), settings)


def test_ids_that_have_barts_start_token_do_not_get_a_second(labelled, tmp_path):
    vocabulary = labelled / "vocab.txt"
    load_tokenizer(str(vocabulary)).save(tmp_path / "tokenizer")
    config = tmp_path / "tokenizer/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bos_token": "[CLS]"}))
    starts = ([CLS], [])
    content = b"".join(frame(example_bytes(inputs=[*each, 9, SEP], targets=[8, SEP])) for each in starts)
    (tmp_path / "train").write_bytes(content)
    settings = {"model.architecture": "bart", "data.tokenizer": tmp_path / "tokenizer"}
    job = task_job(ml.recipes.translate(size="tiny", data=tmp_path / "train", set=settings))
    rows = [only_row(job.train.dataset.examples, number).token_ids() for number in range(2)]
    assert rows == [[CLS, 9, SEP, CLS, 8, SEP]] * 2


def test_zlib_is_recognised_and_any_damage_to_it_is_an_error(labelled, tmp_path):
    plain, _ = datasets(labelled, tmp_path / "plain", records() * 2)
    whole = zlib.compress(records())
    joined, _ = datasets(labelled, tmp_path / "joined", whole + zlib.compress(records(), 1))
    assert joined.fingerprint == plain.fingerprint
    cut = [whole[:length] for length in range(1, len(whole))]
    changed = [whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :] for at in range(len(whole))]
    for content in [*cut, *changed, whole + b"\0"]:
        (tmp_path / "damaged").write_bytes(content)
        with pytest.raises(ml.InputError, match=r"truncated|corrupt"):
            list(TfRecords(tmp_path / "damaged").records())
