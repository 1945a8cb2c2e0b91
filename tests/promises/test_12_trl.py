"""Promise 12 for `chat` and `dpo`: ten steps from the same records give the losses that TRL gives."""

import numpy as np
import pytest
from helpers import losses, read_rows
from peers import make, transformers

import meshloom as ml
from meshloom.jobs.task_job import task_job

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore")]

STEPS = 10
BATCH = 4
RATE = 3e-3
# TRL needs the markers, and meshloom gets the template without them.
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
slow = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("recipe", "lora", "loss"),
    [
        ("chat", 4, None),
        ("dpo", 4, "sigmoid"),
        pytest.param("chat", None, None, marks=slow),
        pytest.param("dpo", None, "sigmoid", marks=slow),
        pytest.param("dpo", 4, "ipo", marks=slow),
        pytest.param("dpo", 4, "sigmoid_norm", marks=slow),
    ],
)
def test_ten_steps_give_trls_losses(labelled, tmp_path, recipe, lora, loss):
    base = tmp_path / "base"
    model = make("Llama", "ForCausalLM", base, max_position_embeddings=256)
    plain = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    (base / "chat_template.jinja").write_text(plain)
    data = labelled / {"chat": "chats.jsonl", "dpo": "preferences.jsonl"}[recipe]
    settings = {"optimizer.schedule": "constant", "optimizer.warmup": 0, "optimizer.weight_decay": 0}
    settings |= {"task.loss": loss} if loss else {}
    options = {
        "steps": STEPS,
        "batch": BATCH,
        "lr": RATE,
        "lora": lora,
        "devices": 1,
        "out": tmp_path / "run",
    }
    config = getattr(ml.recipes, recipe)(init=base, data=data, set=settings, **options)
    job = task_job(config)
    if lora:
        job.export_adapter(job.initial_state().model, tmp_path / "start/adapter")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start/adapter", is_trainable=True)

    records = read_rows(data)
    in_order = [records[number] for step in range(STEPS) for number in job.batches.plan(step)[0].index]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, chat_template=MARKED)
    tokenizer.pad_token = tokenizer.eos_token
    common = {
        "output_dir": str(tmp_path / "trl"),
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "learning_rate": RATE,
        "adam_epsilon": 1e-6,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
    }
    given = {"train_dataset": datasets.Dataset.from_list(in_order), "processing_class": tokenizer}
    if recipe == "chat":
        trainer = trl.SFTTrainer(model, args=trl.SFTConfig(assistant_only_loss=True, **common), **given)
    else:
        reference = None if lora else transformers.AutoModelForCausalLM.from_pretrained(base)
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(loss_type=loss, **common), **given)
    trainer.train()
    expected = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    np.testing.assert_allclose(losses(ml.run(config).out), expected, rtol=1e-4)
    assert np.ptp(expected) > 1e-3
