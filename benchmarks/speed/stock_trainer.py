"""The Hugging Face Trainer as shipped, with each batch padded to its longest example.

With "padding-free", it gets the collator that joins a batch into one row. With "eager-experts", it loops over
the experts, in place of its default grouped products.
"""

import json
from collections.abc import Iterator

import torch
import transformers
from protocol import FOLDER, OPTIONS, PLAN, prove
from torch_setup import DEVICE, ON_GPU, TakeTurns, autocast, finish, load_model, trainer_settings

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
if PLAN["balances_experts"]:
    model.config.output_router_logits = True
if "eager-experts" in OPTIONS:
    model.set_experts_implementation("eager")
prove(first_loss, on_gpu=ON_GPU)
arguments = transformers.TrainingArguments(**trainer_settings(), per_device_train_batch_size=PLAN["batch"])
transformers.Trainer(
    model.train(), arguments, data_collator=collate, train_dataset=InOrder(), callbacks=[TakeTurns()]
).train()
finish()
