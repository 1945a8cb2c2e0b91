"""The recipe `chat`: what carries loss, what is counted, and using the model afterwards."""

import datetime
import io
import json
import shutil

import numpy as np
import pytest
from helpers import losses
from labelled import write_lines
from peers import load, make, their_logits, torch, transformers

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.batches import only_row

END = "<|end_of_text|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    make("Llama", "ForCausalLM", folder, max_position_embeddings=128)
    return folder


@pytest.fixture(scope="module")
def instruct(base, tmp_path_factory):
    folder = shutil.copytree(base, tmp_path_factory.mktemp("instruct"), dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def job_of(init, folder, records, settings=None, *, recipe=ml.recipes.chat, **options):
    data = write_lines(folder / "data.jsonl", records)
    return task_job(recipe(init=init, data=data, devices=1, set=settings or {}, **options))


def learnt(job):
    """The text that carries loss in each example."""
    examples = job.train.dataset.examples
    rows = (only_row(examples, number) for number in range(len(examples)))
    return [job.tokenizer.readable(list(row.labels_by_index().values())) for row in rows]


@pytest.mark.parametrize(
    ("loss_on", "expected"),
    [
        ("assistant", f"two{END}four{END}"),
        ("last", f"four{END}"),
        ("all", f"s:be{END}\nu:one{END}\na:two{END}\nu:three{END}\na:four{END}\n"),
    ],
)
def test_the_loss_is_on_the_chosen_turns_with_their_end_tokens(instruct, tmp_path, loss_on, expected):
    records = [{"messages": turns("one", "two", "three", "four")}]
    job = job_of(instruct, tmp_path, records, {"task.loss_on": loss_on, "task.system": "be"})
    assert learnt(job) == [expected]
    theirs = transformers.AutoTokenizer.from_pretrained(instruct)
    ids = theirs.apply_chat_template(turns("one", "two", "three", "four", system="be"), return_dict=False)
    assert only_row(job.train.dataset.examples, 0).token_ids() == ids


def test_what_is_cut_or_left_out_is_counted_and_the_preview_shows_the_loss(instruct, tmp_path, caplog):
    unweighted = turns("q", "no", "q", "yes")
    unweighted[1]["weight"] = 0
    conversations = [turns("q", "x" * 40), turns("q" * 40, "a"), turns("q"), turns("q", " "), unweighted]
    conversations.append(turns("q", "", "q", f"b{END}"))
    caplog.set_level("INFO", "meshloom")
    job = job_of(instruct, tmp_path, [{"messages": each} for each in conversations], length=40)
    assert learnt(job) == ["x" * 32, f"yes{END}", f"b{END}{END}"]
    assert +job.train.dataset.notes == {
        "cut at --length": 1,
        "left out, as no answer starts within --length": 1,
        "left out with no answer": 2,
        "with an empty answer, which carries no loss": 1,
    }
    last = only_row(job.train.dataset.examples, 2)
    assert list(last.labels_by_index().values()).count(job.tokenizer.ids[END]) == 1, "text became a token"
    job.introduce()
    assert f"a:no{END}\nu:q{END}\na: {{yes{END}}}" in caplog.text
    assert "Spellings of control tokens were read as ordinary text" in caplog.text


def test_faults_of_a_conversation_or_a_template_name_the_line(base, instruct, tmp_path, caplog):
    records = [{"messages": turns("q", "a")}, {"messages": turns("q", "a", system="be")}]
    with pytest.raises(ml.InputError, match=r"data\.jsonl:3: .*turn 2"):
        job_of(instruct, tmp_path, [*records, {"messages": turns("q") * 2}])
    with pytest.raises(ml.InputError, match=r"no chat template.*task\.chat_template=chatml"):
        job_of(base, tmp_path, records)

    file = tmp_path / "template.jinja"
    refusal = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    )
    file.write_text(refusal + TEMPLATE)
    with pytest.raises(ml.InputError, match=r"data\.jsonl:2: .*not supported.*task\.merge_system=true"):
        job_of(base, tmp_path, records, {"task.chat_template": file})
    merged = job_of(base, tmp_path, records, {"task.chat_template": file, "task.merge_system": True})
    assert "u:be\n\nq" in merged.tokenizer.readable(only_row(merged.train.dataset.examples, 1).token_ids())

    file.write_text(TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    job_of(base, tmp_path, records, {"task.chat_template": file})
    assert "1 with a system turn that the template drops" in caplog.text


@pytest.mark.system
def test_a_run_keeps_its_template_and_its_date(base, tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text("{{ strftime_now('%d %b') }}{{ mood }}" + TEMPLATE)
    settings = {"task.chat_template": file, "task.template_variables": 'mood="calm"', "out": tmp_path / "run"}
    job = job_of(base, tmp_path, [{"messages": turns("q", "a")}], settings, steps=2, batch=1)
    assert datetime.date.today() - job.config.task.day <= datetime.timedelta(1)
    job = task_job(job.config.override({"task.date": "2020-02-29"}))
    assert job.tokenizer.readable(only_row(job.train.dataset.examples, 0).token_ids()).startswith(
        "29 Febcalm"
    )

    ml.run(job.config, stop_after=1)
    template = file.read_text()
    file.unlink()
    out = ml.run(job.config.override({"task.date": "auto"})).out  # Other ids would be refused.
    assert (out / "export/chat_template.jinja").read_text() == template


@pytest.mark.system
@pytest.mark.parametrize("lora", [pytest.param(None, marks=pytest.mark.exhaustive), 8])
def test_a_base_model_given_a_template_learns_its_new_tokens_and_stops(base, tmp_path, lora):
    records = [{"instruction": question, "input": "", "output": question[::-1]} for question in ("ab", "cde")]
    options = {"lora": lora, "steps": 60, "batch": 2, "lr": 0.03, "out": tmp_path / "run"}
    out = ml.run(job_of(base, tmp_path, records, {"task.chat_template": "chatml"}, **options).config).out
    assert losses(out)[-1] < 0.05

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "export")
    assert len(tokenizer) == len(transformers.AutoTokenizer.from_pretrained(base)) + 2
    prompt = tokenizer.apply_chat_template(turns("cde"), add_generation_prompt=True, return_tensors="pt")
    models = [load("AutoModelForCausalLM", out / "export")]
    if lora:
        models.append(pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(out / "adapter"))
    for model in models:
        ids = model.generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(ids) == "edc<|im_end|>"
    [answer] = ml.generate(out, "cde", chat=True, devices=1)
    assert (answer["text"], answer["ids"]) == ("edc", ids.tolist())


def their_answer(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load("AutoModelForCausalLM", folder).generate(**prompt, max_new_tokens=6)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_generate_predict_and_chat_answer_as_transformers_does(instruct, tmp_path, cli, monkeypatch):
    flags = ["--system", "be", "--max-new-tokens", 6, "--devices", 1]
    first = their_answer(instruct, turns("one", system="be"))
    second = their_answer(instruct, turns("one", first, "two\nlines", system="be"))
    assert json.loads(cli("generate", instruct, "one", *flags, "--json")[1])[0]["text"] == first
    data = write_lines(tmp_path / "data.jsonl", [{"messages": turns("one", "to be left out")}])
    assert json.loads(cli("predict", instruct, "--data", data, *flags)[1])["prediction"] == first

    monkeypatch.setattr("sys.stdin", io.StringIO("forgotten\n/clear\none\n\ntwo\\\nlines\n"))
    status, transcript, _ = cli("chat", instruct, *flags, "--json")
    assert (status, json.loads(transcript)) == (0, turns("one", first, "two\nlines", second))


def test_an_answer_may_be_json_and_is_no_prompt(instruct, tmp_path):
    answer = '[{"from": "Paris", "role": "user"}]'
    assert learnt(job_of(instruct, tmp_path, [{"instruction": "x", "output": answer}])) == [answer + END]
    with pytest.raises(ml.InputError, match="Prompt 1: it ends with the assistant's turn"):
        ml.generate(instruct, turns("q", "The answer is"), devices=1)


def test_a_model_without_a_template_cannot_chat(base, cli):
    status, _, error = cli("chat", base, "--devices", 1)
    assert (status, "has no chat template" in error) == (2, True)


def test_score_sums_a_completions_log_probabilities(base):
    prompts = ["w1 w", "", "a longer prompt", "x"]
    completions = [" w1", "abc", "!", ""]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = load("AutoModelForCausalLM", base)

    def expected(prompt, completion):
        before = tokenizer.encode(prompt)
        ids = before + tokenizer.encode(completion, add_special_tokens=False)
        log_probs = torch.tensor(their_logits(model, ids)).log_softmax(-1)
        return sum(float(log_probs[n - 1, ids[n]]) for n in range(len(before), len(ids)))

    loaded = ml.load(base, mesh="data=2,tensor=2", system="Only for chats.")
    np.testing.assert_allclose(
        loaded.score(prompts, completions), list(map(expected, prompts, completions)), rtol=1e-5
    )
    assert loaded.score([], []) == []
    for arguments, problem in [((["a"], ["b", "c"]), "1 prompts and 2"), (("a" * 200, "b"), "128 positions")]:
        with pytest.raises(ml.InputError, match=problem):
            loaded.score(*arguments)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"task.template": "{context}|{question}="}, f"4{END}"),
        (
            {"task.template": "{question}=", "task.target_template": "{answer} {{{context}}}"},
            f"4 {{sums}}{END}",
        ),
        ({"task.template": "{question}={answer}"}, f"2+2=4{END}"),
    ],
)
def test_lm_takes_a_template_over_any_columns(base, tmp_path, settings, expected):
    records = [{"context": "sums", "question": "2+2", "answer": 4}]
    job = job_of(base, tmp_path, records, settings, recipe=ml.recipes.lm)
    assert learnt(job) == [expected]
    prompt = settings["task.template"].format(**records[0])
    assert job.tokenizer.decode(only_row(job.train.dataset.examples, 0).token_ids()).startswith(prompt)
