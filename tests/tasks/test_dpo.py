"""The recipe `dpo`: its losses, its shared prompts and its reference."""

import json
import math
import shutil

import numpy as np
import pytest
from helpers import losses
from labelled import text, write_lines
from peers import load, make, their_logits, torch, transformers

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.reference import reference_checksum
from meshloom.jobs.task_job import task_job
from meshloom.tasks.shared.batches import only_row

PAIRS = [
    {"prompt": text(n, 3), "chosen": f" {text(n + 1, 4)}", "rejected": f" no {text(n, 2)}"} for n in range(9)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a window, which must go by the positions in a prompt and one answer."""
    folder = tmp_path_factory.mktemp("dpo")
    make("Mistral", "ForCausalLM", folder / "start")
    write_lines(folder / "pairs.jsonl", PAIRS)
    return folder


def config_of(folder, settings=None, **options):
    options = {"init": folder / "start", "data": folder / "pairs.jsonl", "batch": 4, "devices": 1} | options
    return ml.recipes.dpo(**options, set=settings or {})


@pytest.fixture(scope="module")
def trained(folder):
    settings = {"checkpoint.every": 1, "checkpoint.keep": 9, "optimizer.schedule": "constant"}
    return ml.run(
        config_of(folder, settings, steps=3, lr=3e-3, eval_data=folder / "pairs.jsonl", out=folder / "run")
    )


def their_log_probs(folder):
    """Of each answer by itself, after its own copy of the prompt; and the answers' lengths."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = load("AutoModelForCausalLM", folder)

    def of(prompt, answer):
        before = tokenizer.encode(prompt)
        ids = [*before, *tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        log_probs = torch.tensor(their_logits(model, ids)).log_softmax(-1)
        return sum(float(log_probs[n - 1, ids[n]]) for n in range(len(before), len(ids))), len(ids) - len(
            before
        )

    found = np.array([[of(pair["prompt"], pair[key]) for key in ("chosen", "rejected")] for pair in PAIRS])
    return found[..., 0], found[..., 1]


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "sigmoid_norm"])
def test_losses_and_rewards_are_those_of_the_papers(folder, trained, loss):
    reference, lengths = their_log_probs(folder / "start")
    ratios = their_log_probs(trained.out / "export")[0] - reference
    margins = 0.3 * (ratios[:, 0] - ratios[:, 1])
    per_token = (ratios / lengths) @ [1, -1]
    expected = {
        "sigmoid": np.logaddexp(0, -margins),
        "ipo": (per_token - 1 / 0.6) ** 2,
        "sigmoid_norm": np.logaddexp(0, -0.3 * per_token),
    }
    settings = {"task.loss": loss, "task.beta": 0.3}
    scores = ml.evaluate(trained.out / "export", folder / "pairs.jsonl", devices=1, set=settings)
    assert scores["loss"] == pytest.approx(expected[loss].mean(), rel=1e-4)
    assert scores["reward_margin"] == pytest.approx(margins.mean(), rel=1e-4)
    assert scores["reward_accuracy"] == pytest.approx((margins > 0).mean())
    assert scores["chosen_reward"] == pytest.approx(0.3 * ratios[:, 0].mean(), rel=1e-4)


def test_a_prompt_is_computed_once_and_the_first_loss_is_ln_2(folder, trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "start")
    prompts = sum(len(tokenizer.encode(pair["prompt"])) for pair in PAIRS)
    assert trained.scores["eval"]["tokens"] == prompts + their_log_probs(folder / "start")[1].sum()
    assert losses(trained.out)[0] == pytest.approx(math.log(2), rel=1e-5)


@pytest.mark.system
def test_the_reference_is_kept_so_that_a_resume_needs_no_first_model(folder, trained, tmp_path, caplog):
    run = shutil.copytree(trained.out, tmp_path / "run")
    stated = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(stated | {"init": str(tmp_path / "gone")}))
    ml.resume(f"{run}@1")
    np.testing.assert_array_equal(losses(run), losses(trained.out))
    assert ml.evaluate(run, devices=1)["loss"] == pytest.approx(trained.scores["eval"]["loss"], rel=1e-5)

    (run / "config.json").write_text(json.dumps(stated))
    for file in (run / "reference").iterdir():
        file.write_bytes(bytes(4) + file.read_bytes()[4:])
    ml.resume(f"{run}@1")
    assert "is damaged, and is computed again" in caplog.text
    np.testing.assert_allclose(losses(run), losses(trained.out), rtol=1e-5)


@pytest.mark.exhaustive
def test_a_longer_run_gets_the_rest_of_its_reference_from_the_same_model(folder, trained, tmp_path):
    start = shutil.copytree(folder / "start", tmp_path / "start")
    settings = {"optimizer.schedule": "constant"}
    run = ml.run(config_of(folder, settings, init=start, steps=1, lr=3e-3, out=tmp_path / "run")).out
    shutil.copy(trained.out / "export/model.safetensors", start)
    for use in (
        lambda: ml.resume(run, set={"train.steps": 3}),
        lambda: ml.resume(run, set={"task.reference": start}),
        lambda: ml.evaluate(run / "export", folder / "pairs.jsonl", devices=1),
    ):
        with pytest.raises(ml.InputError, match="start is not the reference with which the run began"):
            use()
    ml.resume(run, set={"train.steps": 3, "task.reference": folder / "start"})
    np.testing.assert_allclose(losses(run), losses(trained.out), rtol=1e-5)


@pytest.mark.system
def test_with_an_adapter_to_start_from_the_reference_includes_it(folder, tmp_path):
    options = {"lora": 2, "steps": 2, "lr": 0.05}
    first = ml.run(config_of(folder, **options, out=tmp_path / "first")).out
    second = ml.run(config_of(folder, **options, init=first / "adapter", out=tmp_path / "second")).out
    assert losses(second)[0] == pytest.approx(math.log(2), rel=1e-5)
    named = {"task.reference": folder / "start"}
    third = ml.run(config_of(folder, named, **options, init=first / "adapter", out=tmp_path / "third")).out
    assert losses(third)[0] < 0.5


def test_a_checkpoint_and_its_export_are_the_same_reference(folder, trained):
    names = [trained.out, trained.out / "export", f"{trained.out}@1"]
    last, exported, first = (reference_checksum(open_pretrained(str(name))) for name in names)
    assert last == exported != first


@pytest.mark.exhaustive
def test_the_reference_gets_the_tokens_that_a_template_added(folder, tmp_path):
    settings = {"task.chat_template": "chatml", "eval.data": folder / "pairs.jsonl"}
    result = ml.run(config_of(folder, settings, steps=1, lr=0.01, out=tmp_path))
    loaded = ml.load(tmp_path / "export", devices=1, set={"task.reference": folder / "start"})
    assert loaded.evaluate(folder / "pairs.jsonl")["loss"] == pytest.approx(
        result.scores["eval"]["loss"], rel=1e-4
    )


def test_a_system_prompt_of_the_first_model_is_not_dropped_in_silence(folder, tmp_path, caplog):
    settings = {"task.chat_template": "chatml", "task.system": "Be brief.", "data.label_field": "chosen"}
    ml.Loop(
        ml.recipes.chat(init=folder / "start", data=folder / "pairs.jsonl", devices=1, set=settings)
    ).export(tmp_path)
    task_job(config_of(folder, init=tmp_path)).introduce()
    assert "To keep them, add --set 'task.system=Be brief.'\n" in caplog.text


def test_pairs_that_are_the_same_are_counted_and_left_out(folder, tmp_path):
    answers = [("a" * 20 + "b", "a" * 20 + "c"), ("same", "same"), ("x" * 20, "y"), ("x", "y")]
    records = [{"prompt": "qq", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    records.append({"prompt": "q" * 20, "chosen": "x", "rejected": "y"})
    job = task_job(config_of(folder, data=write_lines(tmp_path / "pairs.jsonl", records), length=16))
    dataset = job.train.dataset
    assert +dataset.notes == {
        "left out, as their answers are the same within --length": 2,
        "left out, as their answers are the same": 1,
        "cut at --length": 1,
    }
    parts = list(map(job.tokenizer.readable, only_row(dataset.examples, 0).answers()))
    assert parts == ["<|begin_of_text|>qq", "x" * 13, "y<|end_of_text|>"]


def test_messages_need_a_template(folder, labelled):
    with pytest.raises(ml.InputError, match=r"preferences\.jsonl:1: .*task\.chat_template=chatml"):
        task_job(config_of(folder, data=labelled / "preferences.jsonl"))
