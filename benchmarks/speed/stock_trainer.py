"""The Hugging Face Trainer as shipped, with each batch padded to its longest example."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from protocol import FOLDER, PLAN, reply, turns

Example = dict[str, torch.Tensor]


def examples(step: int) -> Iterator[Example]:
    saved = dict(np.load(FOLDER / f"examples-{step}.npz"))
    for row, length in enumerate(saved["lengths"]):
        labels = np.where(saved["predicted"][row], saved["originals"][row], -100)
        per_token = {
            "input_ids": saved["inputs"][row],
            "token_type_ids": saved["second"][row],
            "labels": labels,
        }
        yield {
            **{name: torch.tensor(values[:length]).long() for name, values in per_token.items()},
            "attention_mask": torch.ones(length).long(),
            "next_sentence_label": torch.tensor(saved["random_next"][row]).long(),
        }


def collate(batch: list[Example]) -> Example:
    def join(name: str) -> torch.Tensor:
        values = [example[name] for example in batch]
        if name == "next_sentence_label":
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, True, padding_value=-100 if name == "labels" else 0)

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

    def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        if state.global_step == self.turn.stop:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.turn = next(self.turns, None)
            control.should_training_stop = self.turn is None


model = transformers.BertForPreTraining.from_pretrained(FOLDER / "model")
with torch.no_grad():
    reply(loss=model.eval()(**collate(list(examples(0)))).loss.item())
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
    report_to="none",
    disable_tqdm=True,
)
transformers.Trainer(
    model.train(), arguments, data_collator=collate, train_dataset=InOrder(), callbacks=[TakeTurns()]
).train()
