"""What the PyTorch contestants share."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from protocol import FOLDER, OPTIONS, PLAN, process_memory, reply

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
IS_BFLOAT16 = PLAN["dtype"] == "bfloat16"


def load_model() -> transformers.PreTrainedModel:
    (architecture,) = transformers.AutoConfig.from_pretrained(FOLDER / "model").architectures
    return getattr(transformers, architecture).from_pretrained(FOLDER / "model", dtype="float32").to(DEVICE)


def region(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the contestant that compiles. A layer is compiled once, where a whole model would take minutes."""
    return torch.compile(function, recompile_limit=64) if "compiled" in OPTIONS else function


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=IS_BFLOAT16)


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def finish() -> None:
    reply(peak_bytes=torch.cuda.max_memory_allocated() if ON_GPU else process_memory())
