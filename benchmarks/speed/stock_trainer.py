"""The Hugging Face Trainer as shipped, with each batch padded to its longest example."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from protocol import FOLDER, PLAN, reply, turns

Example = dict[str, torch.Tensor]


def examples(step: int) -> Iterator[Example]:
    for example in json.loads((FOLDER / f"examples-{step}.json").read_text()):
        example["attention_mask"] = [1] * len(example["input_ids"])
        yield {name: torch.tensor(values) for name, values in example.items()}


def collate(batch: list[Example]) -> Example:
    def join(name: str) -> torch.Tensor:
        values = [example[name] for example in batch]
        if values[0].ndim == 0:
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


(architecture,) = transformers.AutoConfig.from_pretrained(FOLDER / "model").architectures
model = getattr(transformers, architecture).from_pretrained(FOLDER / "model")
with torch.no_grad():
    reply(proof=model.eval()(**collate(list(examples(0)))).loss.item())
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
