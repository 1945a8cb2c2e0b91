"""The jobs, on real data. Each writes its first weights and every step's examples, for the peers to read."""

import itertools
import json
import operator
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import texts
from texts import PREFIX, WIKITEXT

from meshloom import recipes
from meshloom.config.run_config import RunConfig
from meshloom.data.packing import one_per_row
from meshloom.jobs.lora.job import LoraJob
from meshloom.jobs.task_job import TaskJob, task_job
from meshloom.mesh.param import named_arrays
from meshloom.tasks.dpo.pairs import PairBatch
from meshloom.tasks.pretraining.batches import MaskedBatch
from meshloom.tasks.seq2seq.batches import Seq2SeqBatch
from meshloom.tasks.shared.batches import Batch

Example = dict[str, Any]
"""The arguments of a model of `transformers`."""

HAS_GPU = shutil.which("nvidia-smi") is not None
DISTILBERT = "distilbert/distilbert-base-uncased"
T5 = "google-t5/t5-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLLM2_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GREEDY = {"max_new_tokens": 32, "beams": 1}
LORA = {"lora": 16, "set": {"lora.alpha": 32, "lora.dropout": 0}}
IGNORED = -100  # The label that `transformers` leaves out of its loss.
PEERS = {
    "Trainer": ["stock_trainer.py"],
    "tuned": ["tuned_torch.py"],
    "compiled": ["tuned_torch.py", "compiled"],
}
DENSE = "dense"
TRL_PEERS = {"TRL": ["stock_trl.py", "compiled"], "TRL-uncompiled": ["stock_trl.py"]}


@dataclass(frozen=True)
class Training:
    batch: int
    config: Callable[[Path], RunConfig]
    example: Callable[[Any], Example]
    """From a row that holds only one."""
    peers: Mapping[str, list[str]] = field(default_factory=PEERS.copy)
    script: str = "ours.py"
    dense: Callable[[Path], RunConfig] | None = None
    """For a model with experts: one without, which meshloom trains as the peer "dense"."""

    def job(self, data: Path, *, batch: int, dtype: str, mesh: str = "data=1") -> TaskJob:
        config = self.config(data)
        changes = {
            "train.batch": batch,
            "train.dtype": dtype,
            "optimizer.schedule": "constant",
            "optimizer.warmup": 0,
            "execution.mesh": mesh,
        }
        return task_job(config.override(changes))

    def write(self, data: Path, folder: Path, *, steps: int, batch: int, dtype: str) -> dict[str, Any]:
        job = self.job(data, batch=batch, dtype=dtype)
        (folder / "config.json").write_text(json.dumps(job.description()))
        if self.dense:
            dense = replace(self, config=self.dense).job(data, batch=batch, dtype=dtype)
            (folder / f"{DENSE}.json").write_text(json.dumps(dense.description()))
        model = job.initial_state().model
        job.export(model, folder / "model")
        if isinstance(job, LoraJob):
            job.export_adapter(model, folder / "adapter")
        examples = job.batches.examples
        for step in range(steps):
            selection, packing = job.batches.plan(step)
            packed = examples.collate(selection, packing, packing.rows)
            np.savez(folder / f"packed-{step}.npz", **named_arrays(packed))

            padded = examples.collate(selection, one_per_row(examples.sizes(selection)), len(selection))
            rows = (jax.tree.map(operator.itemgetter(number), padded) for number in range(len(selection)))
            unpacked = json.dumps([self.example(row) for row in rows], default=lambda x: x.tolist())
            (folder / f"examples-{step}.json").write_text(unpacked)
        tokens = [count_tokens(job, step) for step in range(steps)]
        plan = {"recipe": job.config.recipe, "optimizer": asdict(job.config.optimizer), "tokens": tokens}
        plan["microbatches"] = job.config.execution.microbatches
        plan["balances_experts"] = bool(job.config.model.experts and job.config.model.balance_loss)
        if job.config.recipe == "dpo":
            plan["beta"] = job.config.task.beta
        return plan


@dataclass(frozen=True)
class Inference:
    batch: int
    """The texts of one call."""
    task: Literal["generate", "predict", "embed"]
    model: str
    texts: Callable[[Path], list[str]]
    options: Mapping[str, int] = field(default_factory=dict)
    script: str = "our_inference.py"

    @property
    def peers(self) -> Mapping[str, list[str]]:
        names = {"generate": "generate", "predict": "pipeline", "embed": "sentence-transformers"}
        return {names[self.task]: ["stock_inference.py"]}

    def write(self, data: Path, folder: Path, *, steps: int, batch: int, dtype: str) -> dict[str, Any]:
        endless = itertools.cycle(self.texts(data))
        by_step = [list(itertools.islice(endless, batch)) for _ in range(steps)]
        return {"task": self.task, "model": self.model, "options": self.options, "texts": by_step}


def count_tokens(job: TaskJob, step: int) -> int:
    """The real ones, of sources and targets alike."""
    examples = job.batches.examples
    selection, _ = job.batches.plan(step)
    return int(examples.sizes(selection)[:, : examples.sequences].sum())


def _pretraining(length: int) -> Callable[[Path], RunConfig]:
    options = {"tokenizer": "google-bert/bert-base-uncased", "set": {"model.attention_dropout": 0.1}}
    return lambda data: recipes.bert_pretrain(size="small", data=data / WIKITEXT, length=length, **options)


def _multi30k(data: Path) -> RunConfig:
    files = {"data": data / "multi30k/train.en.gz", "target_data": data / "multi30k/train.de.gz"}
    return recipes.translate(init=T5, **files, set={"task.prefix": PREFIX, "task.label_smoothing": 0})


def _llama(*, mlp: int, **sparse: float) -> Callable[[Path], RunConfig]:
    """Its vocabulary is small, so that the layers are most of the work."""
    shape = {"layers": 6, "embed": 512, "heads": 8, "kv_heads": 4, "mlp": mlp, "tie_output": False, **sparse}
    settings = {f"model.{name}": value for name, value in shape.items()}
    settings |= {"model.architecture": "llama", "data.vocab_size": 8192}
    return lambda data: recipes.lm(size="tiny", data=data / WIKITEXT, length=512, set=settings)


def _oasst1(folder: Path) -> dict[str, Any]:
    return {"init": SMOLLM2_INSTRUCT, "data": folder / "oasst1-train.jsonl.gz", "length": 1024}


def _embedding(pairs: Callable[[Path], Path], *, microbatches: int) -> Training:
    """With several microbatches, each of 32 pairs, the peer has its cached loss."""
    return Training(
        32 * microbatches,
        lambda data: recipes.embed(init=MINILM, data=pairs(data), microbatches=microbatches, epochs=2),
        lambda row: {"input_ids": row.token_ids()},
        {"sentence-transformers": ["stock_sentence_trainer.py", *["cached"] * (microbatches > 1)]},
    )


def _masked_example(row: MaskedBatch) -> Example:
    ids = row.token_ids()
    labels = np.full(len(ids), IGNORED)
    labels[row.indices[row.mask]] = row.labels[row.mask]
    return {
        "input_ids": ids,
        "token_type_ids": row.tokens.type_ids[row.tokens.mask],
        "labels": labels,
        "next_sentence_label": int(row.is_random_next[0]),
    }


def _classify_example(row: Batch) -> Example:
    return {"input_ids": row.token_ids(), "labels": row.labels[0]}


def _qa_example(row: Batch) -> Example:
    """One bit of a token's label marks the answer's start, and the next its end."""
    return {
        "input_ids": row.token_ids(),
        "start_positions": (row.labels & 1).argmax(),
        "end_positions": (row.labels & 2).argmax(),
    }


def _lm_example(row: Batch) -> Example:
    return {"input_ids": row.token_ids(), "labels": row.token_ids()}


def _chat_example(row: Batch) -> Example:
    """Our label is at the token that is read, and that of `transformers` at the token to predict."""
    ids = row.token_ids()
    labels = [IGNORED] * len(ids)
    for index, label in row.labels_by_index().items():
        if index + 1 == len(ids):  # A row need not hold a last token that is only predicted.
            ids.append(label)
            labels.append(label)
        labels[index + 1] = label
    return {"input_ids": ids, "labels": labels}


def _preference_example(row: PairBatch) -> Example:
    prompt, chosen, rejected = row.answers()
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def _seq2seq_example(row: Seq2SeqBatch) -> Example:
    return {"input_ids": row.source.ids[row.source.mask], "labels": row.labels[row.target.mask]}


JOBS: dict[str, Training | Inference] = {
    "pretrain": Training(32, _pretraining(128), _masked_example),
    "pretrain-512": Training(8, _pretraining(512), _masked_example),
    "sst2": Training(
        32,
        lambda data: recipes.classify(init=DISTILBERT, data=data / "glue/SST-2/train.tsv.gz"),
        _classify_example,
    ),
    "squad": Training(
        12,
        lambda data: recipes.qa(init=DISTILBERT, data=data / "squad/train-v1.1-part.json.gz"),
        _qa_example,
    ),
    "gpt2": Training(
        2,
        lambda data: recipes.lm(init="distilbert/distilgpt2", data=data / WIKITEXT, length=512),
        _lm_example,
        PEERS | {"padding-free": ["stock_trainer.py", "padding-free"]},
    ),
    "t5": Training(32, _multi30k, _seq2seq_example),
    "smollm2": Training(
        1, lambda data: recipes.lm(init=SMOLLM2, data=data / WIKITEXT, length=1024), _lm_example
    ),
    "experts": Training(
        8,
        _llama(mlp=1024, experts=8, active_experts=2, balance_loss=0.02, router_z_loss=0),
        _lm_example,
        {
            "Trainer": ["stock_trainer.py"],
            "Trainer-eager": ["stock_trainer.py", "eager-experts"],
            DENSE: ["ours.py", DENSE],
        },
        dense=_llama(mlp=2 * 1024),
    ),
    "modernbert": Training(
        8,
        lambda data: recipes.classify(
            init="answerdotai/ModernBERT-base", data=texts.uneven(data), length=1024
        ),
        _classify_example,
    ),
    "cola": Training(
        24,
        lambda data: recipes.classify(init="google-bert/bert-base-cased", data=data / "glue/CoLA/train.tsv"),
        _classify_example,
    ),
    "chat": Training(8, lambda data: recipes.chat(**_oasst1(data / "chat")), _chat_example, TRL_PEERS),
    "chat-lora": Training(
        8, lambda data: recipes.chat(**_oasst1(data / "chat"), **LORA), _chat_example, TRL_PEERS
    ),
    "dpo-lora": Training(
        4, lambda data: recipes.dpo(**_oasst1(data / "preference"), **LORA), _preference_example, TRL_PEERS
    ),
    "embed-squad": _embedding(texts.squad_pairs, microbatches=1),
    "embed-squad-cached": _embedding(texts.squad_pairs, microbatches=4),
    "embed-uneven": _embedding(texts.uneven_pairs, microbatches=1),
    "embed-uneven-cached": _embedding(texts.uneven_pairs, microbatches=4),
    "predict": Inference(256, "predict", f"{DISTILBERT}-finetuned-sst-2-english", texts.reviews),
    "embed": Inference(256, "embed", MINILM, texts.passages),
    "generate": Inference(8, "generate", "openai-community/gpt2", texts.openings, GREEDY),
    "generate-smollm2": Inference(8, "generate", SMOLLM2, texts.openings, GREEDY),
    "beams": Inference(16, "generate", T5, texts.to_translate, {"max_new_tokens": 64, "beams": 4}),
}
