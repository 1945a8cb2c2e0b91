"""sentence-transformers' trainer with in-batch negatives, on texts that are already tokenised.

With "cached", it has the cached loss, whose mini-batches it trims to their longest text.
"""

import json
from unittest import mock

import datasets
import torch
from protocol import FOLDER, OPTIONS, PLAN, prove
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import BatchSampler, SequentialSampler
from torch_setup import DEVICE, ON_GPU, TakeTurns, autocast, finish, trainer_settings

COLUMNS = ("anchor", "positive")


class Collator:
    valid_label_columns = ()

    def __call__(self, pairs: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        batch = {}
        for column in COLUMNS:
            padded = model.tokenizer.pad({"input_ids": [pair[column] for pair in pairs]}, return_tensors="pt")
            batch |= {f"{column}_{name}": x for name, x in padded.items()}
        return batch


def load_pairs() -> list[dict[str, list[int]]]:
    files = [FOLDER / f"examples-{step}.json" for step in range(PLAN["steps"])]
    texts = [text["input_ids"] for file in files for text in json.loads(file.read_text())]
    return [dict(zip(COLUMNS, pair, strict=True)) for pair in zip(texts[::2], texts[1::2], strict=True)]


def in_order(dataset: datasets.Dataset, batch_size: int, **_: object) -> BatchSampler:
    return BatchSampler(SequentialSampler(dataset), batch_size, drop_last=False)


@torch.no_grad()
def first_loss() -> float:
    """As in training, autocast is around the model, and not around the loss."""
    batch = {name: x.to(DEVICE) for name, x in Collator()(pairs[: PLAN["batch"]]).items()}
    with mock.patch.object(model, "forward", autocast()(model.forward)):
        return trainer.compute_loss(model.eval(), batch).item()


model = SentenceTransformer(str(FOLDER / "model"), device=DEVICE)
pairs = load_pairs()
if "cached" in OPTIONS:
    loss = losses.CachedMultipleNegativesRankingLoss(
        model, mini_batch_size=PLAN["batch"] // PLAN["microbatches"]
    )
else:
    loss = losses.MultipleNegativesRankingLoss(model)
arguments = SentenceTransformerTrainingArguments(
    **trainer_settings(), per_device_train_batch_size=PLAN["batch"], batch_sampler=in_order
)
trainer = SentenceTransformerTrainer(
    model,
    arguments,
    train_dataset=datasets.Dataset.from_list(pairs),
    loss=loss,
    data_collator=Collator(),
    callbacks=[TakeTurns()],
)
prove(first_loss, on_gpu=ON_GPU)
trainer.train()
finish()
