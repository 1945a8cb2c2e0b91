"""What the PyTorch contestants share."""

import torch
import transformers
from protocol import FOLDER, PLAN, process_memory, reply

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
IS_BFLOAT16 = PLAN["dtype"] == "bfloat16"


def load_model() -> transformers.PreTrainedModel:
    (architecture,) = transformers.AutoConfig.from_pretrained(FOLDER / "model").architectures
    return getattr(transformers, architecture).from_pretrained(FOLDER / "model").to(DEVICE)


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=IS_BFLOAT16)


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def finish() -> None:
    reply(peak_bytes=torch.cuda.max_memory_allocated() if ON_GPU else process_memory())
