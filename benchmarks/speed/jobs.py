"""The jobs. Each writes its first weights and every step's examples to a folder, for the peers to read."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshloom import recipes
from meshloom.data.batches import Arrays
from meshloom.data.packing import one_per_row
from meshloom.data.reading import Reading
from meshloom.data.tables import Table
from meshloom.runs.config import RunConfig
from meshloom.runs.job import Job

TRAINER = {"Trainer": ["stock_trainer.py"]}
TUNED = {
    ", ".join(["tuned", *options]): ["tuned_torch.py", *options]
    for options in ([], ["packed"], ["compiled"], ["packed", "compiled"])
}
WIKITEXT = "wikitext-2/wiki.valid.raw.gz"
T5, PREFIX = "google-t5/t5-small", "translate English to German: "


class Work(NamedTuple):
    batch: int
    ours: str
    peers: Mapping[str, list[str]]


def pretrain(data: Path, folder: Path, steps: int) -> Work:
    def example(row: Arrays, length: int) -> dict[str, Any]:
        labels = np.full(length, -100)
        labels[row["predict_at"][row["is_prediction"]]] = row["targets"][row["is_prediction"]]
        return {
            "token_type_ids": row["types"][:length],
            "labels": labels,
            "next_sentence_label": row["random_next"][0],
        }

    options = {"tokenizer": "google-bert/bert-base-uncased", "set": {"model.attention_dropout": 0.1}}
    config = recipes.bert_pretrain(size="small", data=data / WIKITEXT, length=128, batch=32, **options)
    return _training(config, folder, steps, example, TRAINER | TUNED)


def sst2(data: Path, folder: Path, steps: int) -> Work:
    file = data / "glue/SST-2/train.tsv.gz"
    config = recipes.classify(init="distilbert/distilbert-base-uncased", data=file, batch=32)
    return _training(config, folder, steps, lambda row, _: {"labels": row["targets"][0]}, TRAINER)


def gpt2(data: Path, folder: Path, steps: int) -> Work:
    config = recipes.lm(init="distilbert/distilgpt2", data=data / WIKITEXT, length=512, batch=4)
    return _training(config, folder, steps, lambda row, length: {"labels": row["tokens"][:length]}, TRAINER)


def t5(data: Path, folder: Path, steps: int) -> Work:
    def example(row: Arrays, _: int) -> dict[str, Any]:
        return {"labels": row["target_tokens"][row["target_segments"] > 0]}

    files = {"data": data / "multi30k/train.en.gz", "target_data": data / "multi30k/train.de.gz"}
    config = recipes.translate(
        init=T5, **files, batch=32, set={"task.prefix": PREFIX, "task.label_smoothing": 0}
    )
    return _training(config, folder, steps, example, TRAINER)


def generate(data: Path, folder: Path, steps: int, *, batch: int = 8) -> Work:
    """GPT-2 writes 32 greedy tokens after each of a batch of SST-2's reviews."""
    rows = Table.read([str(data / "glue/SST-2/dev.tsv")], Reading()).rows
    texts = [row.fields["sentence"].strip() for row in rows]
    return _writing(texts, folder, steps, batch, model="openai-community/gpt2", new_tokens=32, beams=1)


def beams(data: Path, folder: Path, steps: int, *, batch: int = 16) -> Work:
    """t5-small translates a batch of Multi30k's sentences with four beams."""
    rows = Table.read([str(data / "multi30k/val.en.gz")], Reading()).rows
    texts = [PREFIX + row.fields["text"].strip() for row in rows]
    return _writing(texts, folder, steps, batch, model=T5, new_tokens=64, beams=4)


JOBS = {job.__name__: job for job in (pretrain, sst2, gpt2, t5, generate, beams)}


def _writing(texts: list[str], folder: Path, steps: int, batch: int, **plan: Any) -> Work:
    prompts = [[texts[(step * batch + n) % len(texts)] for n in range(batch)] for step in range(steps)]
    (folder / "plan.json").write_text(json.dumps(plan | {"prompts": prompts}))
    return Work(batch, "our_generate.py", {"generate": ["stock_generate.py"]})


def _training(
    config: RunConfig,
    folder: Path,
    steps: int,
    example: Callable[[Arrays, int], dict[str, Any]],
    peers: Mapping[str, list[str]],
) -> Work:
    """`example` gives what `transformers` wants besides the tokens, from a row that holds one example."""
    alike = {"train.dtype": "float32", "execution.devices": 1, "optimizer.schedule": "constant"}
    job = Job(config.override(alike | {"optimizer.warmup": 0}))
    batch, optimizer = config.train.batch, asdict(job.config.optimizer)
    plan = {"recipe": config.recipe, "steps": steps, "batch": batch, "optimizer": optimizer}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "config.json").write_text(json.dumps(job.description()))
    job.export(job.initial_state().model, folder / "model")
    examples = job.batches.examples
    for step in range(steps):
        picks, packed = job.batches.plan(step)
        sizes = examples.sizes(picks)
        padded = examples.lay_out(picks, one_per_row(sizes), len(picks))
        np.savez(folder / f"padded-{step}.npz", **padded)
        np.savez(folder / f"packed-{step}.npz", **examples.lay_out(picks, packed, packed.rows))
        rows = (dict(zip(padded, values, strict=True)) for values in zip(*padded.values(), strict=True))
        each = [
            {"input_ids": row["tokens"][:n], **example(row, n)}
            for row, n in zip(rows, sizes[:, 0], strict=True)
        ]
        (folder / f"examples-{step}.json").write_text(json.dumps(each, default=lambda x: x.tolist()))
    return Work(batch, "ours.py", peers)
