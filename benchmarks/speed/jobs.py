"""The jobs, on real data. Each writes its first weights and every step's examples, for the peers to read."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from meshloom import recipes
from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Arrays
from meshloom.data.packing import one_per_row
from meshloom.jobs.task_job import Job
from meshloom.readers.config import ReaderConfig
from meshloom.readers.tables import Table

HAS_GPU = shutil.which("nvidia-smi") is not None
WIKITEXT = "wikitext-2/wiki.valid.raw.gz"
DISTILBERT = "distilbert/distilbert-base-uncased"
T5 = "google-t5/t5-small"
PREFIX = "translate English to German: "
PEERS = {
    "Trainer": ["stock_trainer.py"],
    "tuned": ["tuned_torch.py"],
    "compiled": ["tuned_torch.py", "compiled"],
}


@dataclass(frozen=True)
class Training:
    batch: int
    config: Callable[[Path], RunConfig]
    labels: Callable[[Arrays, int], dict[str, Any]]
    """What `transformers` wants besides the tokens, from a row that holds one example of this length."""
    peers: Mapping[str, list[str]] = field(default_factory=PEERS.copy)
    script: str = "ours.py"

    def job(self, data: Path, *, batch: int, dtype: str, mesh: str = "data=1") -> Job:
        alike = {"train.dtype": dtype, "optimizer.schedule": "constant", "optimizer.warmup": 0}
        config = self.config(data)
        # With a GPU, 16 bits are the race of the fused kernels, and ours take no dropout.
        alike |= (
            {"model.attention_dropout": 0} if HAS_GPU and dtype != "float32" and config.init != T5 else {}
        )
        return Job(config.override(alike | {"train.batch": batch, "execution.mesh": mesh}))

    def write(self, data: Path, folder: Path, *, steps: int, batch: int, dtype: str) -> dict[str, Any]:
        job = self.job(data, batch=batch, dtype=dtype)
        (folder / "config.json").write_text(json.dumps(job.description()))
        job.export(job.initial_state().model, folder / "model")
        examples = job.batches.examples
        tokens = []
        for step in range(steps):
            selection, packed = job.batches.plan(step)
            sizes = examples.sizes(selection)
            np.savez(folder / f"packed-{step}.npz", **examples.collate(selection, packed, packed.rows))
            padded = examples.collate(selection, one_per_row(sizes), len(selection))
            rows = (dict(zip(padded, values, strict=True)) for values in zip(*padded.values(), strict=True))
            each = [
                {"input_ids": row["tokens"][:n], **self.labels(row, n)}
                for row, n in zip(rows, sizes[:, 0], strict=True)
            ]
            (folder / f"examples-{step}.json").write_text(json.dumps(each, default=lambda x: x.tolist()))
            tokens.append(int(sizes[:, : job.task.sides].sum()))
        return {"recipe": job.config.recipe, "optimizer": asdict(job.config.optimizer), "tokens": tokens}


@dataclass(frozen=True)
class Writing:
    batch: int
    model: str
    file: str
    column: str
    new_tokens: int
    beams: int = 1
    prefix: str = ""
    peers: Mapping[str, list[str]] = field(default_factory=lambda: {"generate": ["stock_generate.py"]})
    script: str = "our_generate.py"

    def write(self, data: Path, folder: Path, *, steps: int, batch: int, dtype: str) -> dict[str, Any]:
        rows = Table.read([str(data / self.file)], ReaderConfig()).rows
        texts = [self.prefix + row.fields[self.column].strip() for row in rows]
        prompts = [[texts[(step * batch + n) % len(texts)] for n in range(batch)] for step in range(steps)]
        return {"model": self.model, "new_tokens": self.new_tokens, "beams": self.beams, "prompts": prompts}


def _pretraining(length: int) -> Callable[[Path], RunConfig]:
    options = {"tokenizer": "google-bert/bert-base-uncased", "set": {"model.attention_dropout": 0.1}}
    return lambda data: recipes.bert_pretrain(size="small", data=data / WIKITEXT, length=length, **options)


def _masked(row: Arrays, length: int) -> dict[str, Any]:
    labels = np.full(length, -100)
    is_pair = row["random_next"][0]
    labels[row["predict_at"][row["is_prediction"]]] = row["targets"][row["is_prediction"]]
    return {"token_type_ids": row["types"][:length], "labels": labels, "next_sentence_label": is_pair}


def _span(row: Arrays, _: int) -> dict[str, Any]:
    return {"start_positions": (row["targets"] & 1).argmax(), "end_positions": (row["targets"] & 2).argmax()}


def _multi30k(data: Path) -> RunConfig:
    files = {"data": data / "multi30k/train.en.gz", "target_data": data / "multi30k/train.de.gz"}
    return recipes.translate(init=T5, **files, set={"task.prefix": PREFIX, "task.label_smoothing": 0})


JOBS: dict[str, Training | Writing] = {
    "pretrain": Training(32, _pretraining(128), _masked),
    "pretrain-512": Training(8, _pretraining(512), _masked),
    "sst2": Training(
        32,
        lambda data: recipes.classify(init=DISTILBERT, data=data / "glue/SST-2/train.tsv.gz"),
        lambda row, _: {"labels": row["targets"][0]},
    ),
    "squad": Training(
        12, lambda data: recipes.qa(init=DISTILBERT, data=data / "squad/train-v1.1-part.json.gz"), _span
    ),
    "gpt2": Training(
        2,
        lambda data: recipes.lm(init="distilbert/distilgpt2", data=data / WIKITEXT, length=512),
        lambda row, length: {"labels": row["tokens"][:length]},
        PEERS | {"padding-free": ["stock_trainer.py", "padding-free"]},
    ),
    "t5": Training(
        32, _multi30k, lambda row, _: {"labels": row["target_tokens"][row["target_segments"] > 0]}
    ),
    "generate": Writing(8, "openai-community/gpt2", "glue/SST-2/dev.tsv", "sentence", new_tokens=32),
    "beams": Writing(16, T5, "multi30k/val.en.gz", "text", new_tokens=64, beams=4, prefix=PREFIX),
}
