"""TRL's SFTTrainer and DPOTrainer, with PEFT, at the fastest settings that we found on a CPU.

- One example at a time, with accumulation. Padding wastes work, and without FlashAttention a padding-free row
  attends over its whole square. On a GPU it takes the whole batch, a choice that has not been timed.
- No activation checkpointing, which TRL has on by default. SDPA and fused AdamW are its defaults.
- In bfloat16, autocast, and a frozen base is stored in bfloat16. Weights that train stay in float32.
- DPO's reference is computed before the first step.
- With "compiled", each layer and the loss go through torch.compile, which also saves memory. TRL always
  computes its loss in chunks, with kernels in Triton on a GPU and with many passes over the logits on a CPU.
"""

import json
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from protocol import FOLDER, OPTIONS, PLAN, prove
from torch_setup import ON_GPU, TakeTurns, finish, trainer_settings
from trl.kernels import chunked_logprob

BATCH = PLAN["batch"]
MICROBATCH = BATCH if ON_GPU else 1


class TokenisedDpoTrainer(trl.DPOTrainer):
    reference_seconds: float

    def _prepare_dataset(self, dataset: datasets.Dataset, *_: Any) -> datasets.Dataset:
        """Unlike SFTTrainer, it has no setting for data that is already ids."""
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> datasets.Dataset:
        start = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds = time.perf_counter() - start
        return dataset


def load_model() -> torch.nn.Module:
    if not (FOLDER / "adapter").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype="float32")
    # A new adapter adds nothing, so the merged model is its base.
    base = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype=PLAN["dtype"])
    return peft.PeftModel.from_pretrained(base, FOLDER / "adapter", is_trainable=True)


def load_examples() -> datasets.Dataset:
    files = [FOLDER / f"examples-{step}.json" for step in range(PLAN["steps"])]
    return datasets.Dataset.from_list([example for file in files for example in json.loads(file.read_text())])


def make_trainer() -> trl.SFTTrainer | TokenisedDpoTrainer:
    settings = trainer_settings() | {
        "per_device_train_batch_size": MICROBATCH,
        "gradient_accumulation_steps": BATCH // MICROBATCH,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "max_length": None,
    }
    parts = {
        "model": load_model(),
        "train_dataset": load_examples(),
        "processing_class": transformers.AutoTokenizer.from_pretrained(FOLDER / "model"),
        "callbacks": [TakeTurns()],
    }
    if PLAN["recipe"] == "dpo":
        config = trl.DPOConfig(**settings, beta=PLAN["beta"], precompute_ref_log_probs=True)
        return TokenisedDpoTrainer(args=config, **parts)
    config = trl.SFTConfig(**settings, padding_free=ON_GPU)
    return trl.SFTTrainer(args=config, **parts)


@torch.no_grad()
def first_loss() -> float:
    """In the trainer's own microbatches, which shows that those keep examples apart."""
    loader = iter(trainer.get_train_dataloader())
    batches, labels = trainer.get_batch_samples(loader, BATCH // MICROBATCH, trainer.args.device)
    with trainer.accelerator.autocast():
        losses = [trainer.compute_loss(trainer.model, each, num_items_in_batch=labels) for each in batches]
    return sum(losses).item()


def first_log_probability() -> float:
    pairs = trainer.train_dataset[:BATCH]
    return sum(pairs["ref_chosen_logps"]) + sum(pairs["ref_rejected_logps"])


def compile_regions() -> None:
    """One layer's code serves all of them, where `torch_compile=True` would compile the whole model."""
    for module in trainer.model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.compile(dynamic=True)
    chunked_logprob._forward_tile = torch.compile(chunked_logprob._forward_tile, dynamic=True)
    chunked_logprob._backward_tile = torch.compile(chunked_logprob._backward_tile, dynamic=True)


trainer = make_trainer()
prove(first_log_probability if PLAN["recipe"] == "dpo" else first_loss, on_gpu=ON_GPU)
if "compiled" in OPTIONS:
    compile_regions()
trainer.train()
finish(reference_seconds=getattr(trainer, "reference_seconds", None))
