"""What the PyTorch contestants share."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from protocol import FOLDER, OPTIONS, PLAN, process_memory, reply, turns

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


class TakeTurns(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.turns = turns()
        self.turn = next(self.turns)

    def on_step_end(
        self, _: Any, state: transformers.TrainerState, control: transformers.TrainerControl, **__: Any
    ) -> None:
        if state.global_step == self.turn.stop:
            wait()
            self.turn = next(self.turns, None)
            control.should_training_stop = self.turn is None


def trainer_settings() -> dict[str, Any]:
    optimizer = PLAN["optimizer"]
    return {
        "output_dir": str(FOLDER / "trainer"),
        "max_steps": PLAN["steps"],
        "learning_rate": optimizer["lr"],
        "weight_decay": optimizer["weight_decay"],
        "adam_epsilon": optimizer["epsilon"],
        "max_grad_norm": optimizer["clip"],
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "bf16": IS_BFLOAT16,
        "use_cpu": not ON_GPU,
        "report_to": "none",
        "disable_tqdm": True,
    }


def finish(**figures: Any) -> None:
    reply(peak_bytes=torch.cuda.max_memory_allocated() if ON_GPU else process_memory(), **figures)
