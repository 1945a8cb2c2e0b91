"""Which settings may differ when a run goes on."""

import re
from dataclasses import dataclass
from typing import Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError

# These do not change the run. Paths and ways of reading are judged by the tokens that they give.
_FREE = (
    "execution.",
    "eval.",
    "checkpoint.",
    "decode.",
    "cache",
    "train.max_bad_steps",
    *(
        f"data.{key}"
        for key in ("paths", "target_paths", "tokenizer", "format", "documents", "encoding", "separator")
    ),
    *(f"data.{key}" for key in ("header", "quotes", "text_field", "pair_field", "label_field")),
    *(f"task.{key}" for key in ("stride", "max_answer", "n_best", "no_answer", "pairs")),
    *(f"task.{key}" for key in ("index", "encoder", "retrieval", "retrieved", "rouge")),
    *(
        f"task.{key}"
        for key in ("data", "target_data", "eval_", "metrics", "bleu_", "preprocess", "postprocess")
    ),
)
# These do, but leave the state's shape and the place in the data as they are.
_ON_PURPOSE = (
    *(f"train.{key}" for key in ("steps", "epochs", "skip", "inject_nan", "dtype", "loss_scale")),
    *(f"optimizer.{key}" for key in ("lr", "end_lr", "warmup", "schedule", "power", "clip", "weight_decay")),
    *(f"optimizer.{key}" for key in ("beta1", "beta2", "epsilon", "decay")),
    *(f"task.{key}" for key in ("mask_rate", "max_predictions", "whole_word", "label_smoothing", "z_loss")),
    *(f"model.{key}dropout" for key in ("", "attention_", "embedding_", "head_")),
)


@dataclass(frozen=True)
class Change:
    old: Any
    new: Any


def compare(stored: RunConfig, new: RunConfig, *, on_purpose: bool, where: object) -> dict[str, Change]:
    """The settings that differ, if they all may."""
    before = settings.keys(stored)
    after = settings.keys(new)
    before = {key: value for key, value in before.items() if key in after}  # Another family has other keys.
    changes = {
        key: Change(before[key], after[key]) for key in before if key != "out" and before[key] != after[key]
    }
    allowed = _FREE + _ON_PURPOSE if on_purpose else _FREE
    if not (
        refused := [key for key in changes if not re.sub(r"mixture\.[^.]+\.", "", key).startswith(allowed)]
    ):
        return changes
    listing = "; ".join(f"{key} is {changes[key].new} here and {changes[key].old} there" for key in refused)
    if all(key in _ON_PURPOSE for key in refused):
        fix = "To change that from its last step on, use `meshloom resume` with --set or --steps"
    else:
        fix = "A run cannot change that. For a new one from its weights, use --init and another --out"
    raise InputError(f"This is not the run in {where}: {listing}. {fix}.")
