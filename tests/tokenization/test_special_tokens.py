"""Special tokens come from a folder's files, and from their spelling only where those are silent."""

import json

import pytest
import tokenizers
from labelled import tiny_config, write_lines
from tokenizers import decoders, normalizers

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.loading import load_tokenizer

TOKENS = ["<|endoftext|>", "[go]", "[end]", "[turn]", "?", *"abcdefgh"]
USUAL, GO, END, TURN = range(4)
NAMED = {"bos_token": "[go]", "eos_token": "[end]"}


def write_tokenizer(folder, *, adds_bos=False, **files):
    model = tokenizers.models.WordLevel({token: id_ for id_, token in enumerate(TOKENS)}, "?")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(TOKENS[:4])
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("[go] $A", None, [("[go]", GO)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "eos", "stop_ids"),
    [
        ({}, USUAL, (USUAL,)),
        ({"tokenizer_config": NAMED}, END, (END,)),
        ({"special_tokens_map": {"eos_token": {"content": "[end]", "lstrip": False}}}, END, (END,)),
        ({"config": {"eos_token_id": [TURN, END]}}, TURN, (TURN, END)),
        ({"config": {"eos_token_id": 50_256}}, USUAL, (USUAL,)),
        ({"config": {"eos_token_id": 7}}, USUAL, (7,)),
        ({"tokenizer_config": NAMED, "config": {"eos_token_id": TURN}}, END, (TURN,)),
        ({"config": {"eos_token_id": END}, "generation_config": {"eos_token_id": [TURN]}}, END, (TURN,)),
    ],
)
def test_the_end_tokens_are_those_that_the_files_name_and_survive_saving(tmp_path, files, eos, stop_ids):
    tokenizer = load_tokenizer(str(write_tokenizer(tmp_path / "in", **files)))
    tokenizer.save(tmp_path / "out")
    for each in (tokenizer, load_tokenizer(str(tmp_path / "out"))):
        assert (each.special("eos"), each.stop_ids) == (eos, stop_ids)


def test_a_model_stops_at_its_own_end_token_and_its_export_keeps_it(shared, tmp_path):
    folder = shared.parent / "faults/models/own_end_token"
    ml.export(folder, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == 4
    for model in (folder, tmp_path / "out"):
        assert ml.generate(model, "ask", max_new_tokens=6, devices=1)[0]["ids"] == [2, 4]


def job_with(labelled, tmp_path, case, records, settings=None):
    files = {"tokenizer_config": NAMED, "config": {"eos_token_id": TURN}}
    folder = write_tokenizer(tmp_path / "tokenizer", adds_bos=True, **files)
    data = write_lines(tmp_path / "data.jsonl", records)
    return task_job(tiny_config(labelled, case, {"data.tokenizer": folder} | (settings or {}), data=data))


def rows_of(job):
    examples = job.train.dataset.examples
    return [only_row(examples, number).token_ids() for number in range(len(examples))]


def ids(text):
    return [TOKENS.index(token) for token in text.split()]


@pytest.mark.parametrize("length", [8, 9, 10, 11])  # So that a window's edge falls on each separator.
def test_each_document_starts_with_the_token_that_its_tokenizer_adds(labelled, tmp_path, length):
    texts = ["a b c d e f g", "", "h", "a b c", "d", "e f g h a b c d e f g h"]
    job = job_with(labelled, tmp_path, "lm", [{"text": each} for each in texts], {"data.length": length})
    expected = ids(" [end] ".join(f"[go] {each}" for each in texts if each))
    assert rows_of(job) == [expected[start : start + length] for start in range(0, len(expected), length)]
    assert job.config.task.add_bos is True
    assert job.tokenizer.stop_ids == (TURN, END)  # It is taught to end with the second.


@pytest.mark.parametrize(
    ("add_bos", "expected"),
    [
        ("auto", ["[go] d e f g h a [end]", "[go] b [end]"]),
        (False, ["c d e f g h a [end]", "[end] b [end]"]),
    ],
)
def test_a_prompt_keeps_its_start_token_when_it_is_truncated(labelled, tmp_path, add_bos, expected):
    records = [{"prompt": "a b c d e f g h", "completion": "a"}, {"prompt": "", "completion": "b"}]
    job = job_with(labelled, tmp_path, "completions", records, {"data.length": 8, "task.add_bos": add_bos})
    assert rows_of(job) == list(map(ids, expected))


def test_the_start_token_comes_before_the_passages(labelled, tmp_path):
    [row] = rows_of(job_with(labelled, tmp_path, "rag", [{"question": "b", "answer": "d"}]))
    assert (row[:2], row[-4:], row.count(GO)) == (ids("[go] c"), ids("b a d [end]"), 1)


@pytest.mark.parametrize("style", ["as Llama 2 was released", "as transformers 5 saves it"])
def test_a_continuation_has_the_tokens_and_spaces_of_the_joined_text(labelled, tmp_path, style):
    pieces = ["</s>", "▁", "a", "b", "▁a", "▁b"]
    model = tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
    backend = tokenizers.Tokenizer(model)
    if "released" in style:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    backend.save(str(file := tmp_path / "tokenizer.json"))

    records = [{"prompt": "a b", "completion": " b a"}, {"prompt": "a", "completion": "b"}]
    data = write_lines(tmp_path / "data.jsonl", records)
    job = task_job(tiny_config(labelled, "completions", {"data.tokenizer": file}, data=data))
    assert rows_of(job) == [[*backend.encode(text).ids, 0] for text in ("a b b a", "ab")]
    assert job.setup.generation.text(None, [5, 4]) == " b a"

    as_in_format_1 = task_job(job.config.override({"task.space_before_parts": True}))
    assert rows_of(as_in_format_1)[1] == [4, 5, 0]
