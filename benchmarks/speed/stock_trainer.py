"""The Hugging Face Trainer as shipped, with each batch padded to its longest example.

With "padding-free", it gets the collator that joins a batch into one row.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from protocol import FOLDER, OPTIONS, PLAN, prove, turns
from torch_setup import DEVICE, IS_BFLOAT16, ON_GPU, autocast, finish, load_model, wait

Example = dict[str, torch.Tensor]


def examples(step: int) -> Iterator[Example]:
    for example in json.loads((FOLDER / f"examples-{step}.json").read_text()):
        example["attention_mask"] = [1] * len(example["input_ids"])
        yield {name: torch.tensor(values) for name, values in example.items()}


def collate(batch: list[Example]) -> Example:
    if "padding-free" in OPTIONS:
        return transformers.DataCollatorWithFlattening()(
            [{"input_ids": x["input_ids"].tolist()} for x in batch]
        )

    def join(name: str) -> torch.Tensor:
        values = [example[name] for example in batch]
        if values[0].ndim == 0:
            return torch.stack(values)
        padding = -100 if name == "labels" else 0
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=padding)

    return {name: join(name) for name in batch[0]}


class InOrder(torch.utils.data.IterableDataset):
    def __init__(self) -> None:
        self.examples = [example for step in range(PLAN["steps"]) for example in examples(step)]

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)


class TakeTurns(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.turns = turns()
        self.turn = next(self.turns)

    def on_step_end(
        self, _: Any, state: transformers.TrainerState, control: transformers.TrainerControl, **__: Any
    ) -> None:
        if state.global_step == self.turn.stop:
            wait()
            self.turn = next(self.turns, None)
            control.should_training_stop = self.turn is None


@torch.no_grad()
@autocast()
def first_loss() -> float:
    # A span's softmax would take in the padding, so there each example goes alone.
    batches = [[example] for example in examples(0)] if PLAN["recipe"] == "qa" else [list(examples(0))]
    inputs = [{name: x.to(DEVICE) for name, x in collate(batch).items()} for batch in batches]
    return sum(model.eval()(**each).loss.item() for each in inputs) / len(inputs)


model = load_model()
if "padding-free" in OPTIONS:
    model.config.use_cache = False  # With a cache, `transformers` does not look for examples in a row.
prove(first_loss, on_gpu=ON_GPU)
optimizer = PLAN["optimizer"]
arguments = transformers.TrainingArguments(
    output_dir=FOLDER / "trainer",
    max_steps=PLAN["steps"],
    per_device_train_batch_size=PLAN["batch"],
    learning_rate=optimizer["lr"],
    weight_decay=optimizer["weight_decay"],
    adam_epsilon=optimizer["epsilon"],
    max_grad_norm=optimizer["clip"],
    lr_scheduler_type="constant",
    save_strategy="no",
    bf16=IS_BFLOAT16,
    use_cpu=not ON_GPU,
    report_to="none",
    disable_tqdm=True,
)
transformers.Trainer(
    model.train(), arguments, data_collator=collate, train_dataset=InOrder(), callbacks=[TakeTurns()]
).train()
finish()
