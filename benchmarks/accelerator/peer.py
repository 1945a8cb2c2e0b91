"""PyTorch's side: compiled, with fused attention and fused AdamW, and every batch already on the device."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors.torch
import torch
from peer_layers import Weights
from peer_models import MODELS, Batch, Model
from side import FOLDER, PLAN, Outcome, take_turns
from torch.nn.attention import SDPBackend, sdpa_kernel

_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
DEVICE = "cpu" if PLAN["tiny"] else "cuda"
SETTINGS = json.loads((FOLDER / "settings.json").read_text())


def load_model() -> Model:
    tensors = {}
    for shard in (FOLDER / "model").glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(shard)
    settings = SETTINGS["model"]
    model = MODELS[settings["architecture"]](
        Weights(tensors), settings, length=PLAN["length"], dtype=getattr(torch, PLAN["dtype"])
    )
    return model.to(DEVICE)


def load_batch(step: int) -> Batch:
    with np.load(FOLDER / f"batch-{step}.npz") as arrays:
        tensors = {
            name: torch.tensor(array.astype(np.int64), device=DEVICE) for name, array in arrays.items()
        }
    return tensors | {"labels": torch.where(tensors["mask"] > 0, tensors["labels"], -100)}


def compile_model(model: Model) -> None:
    """Blocks share one compiled program, as in torchtitan. A break in a graph is an error."""
    # The tiny models are traced as the others are, but generating code for a CPU would take minutes.
    options = {"fullgraph": True, "dynamic": False, "backend": "aot_eager" if PLAN["tiny"] else "inductor"}
    if PLAN["peer_compile"] == "model":
        model.compile(**options)
        return
    model.embed = torch.compile(model.embed, **options)
    model.loss = torch.compile(model.loss, **options)
    for block in model.blocks:
        block.compile(**options)


class Peer:
    def __init__(self) -> None:
        self.model = load_model()
        compile_model(self.model)
        self.batches = iter([load_batch(step) for step in range(PLAN["steps"])])
        self.weights = list(self.model.parameters())
        settings = SETTINGS["optimizer"]
        groups = [
            {"params": [x for x in self.weights if x.ndim > 1], "weight_decay": settings["weight_decay"]},
            {"params": [x for x in self.weights if x.ndim == 1], "weight_decay": 0.0},
        ]
        betas = (settings["beta1"], settings["beta2"])
        self.optimizer = torch.optim.AdamW(groups, settings["lr"], betas, settings["epsilon"], fused=True)

    def train(self, count: int) -> Outcome:
        for _ in range(count):
            loss = self.model(next(self.batches))
            loss.backward()
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights])
            # The fused update divides by this as it goes, which saves clipping its pass over the gradients.
            self.optimizer.grad_scale = (norm / SETTINGS["optimizer"]["clip"]).clamp(min=1)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return Outcome(loss.item(), norm.item())

    def describe(self) -> dict[str, Any]:
        return {
            "versions": {"torch": torch.__version__},
            "attention": PLAN["peer_attention"],
            "peak_bytes": torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None,
        }


def profile(work: Callable[[], Outcome]) -> Iterator[tuple[str, float]]:
    with torch.profiler.profile() as profiler:
        work()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            yield event.name, event.device_time / 1e6


if DEVICE == "cuda" and not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU. Install its build for CUDA, or name another with --peer-python.")
# With one kernel allowed, PyTorch raises an error where it would fall back.
with sdpa_kernel(_KERNELS[PLAN["peer_attention"]]):
    peer = Peer()
    take_turns(peer.train, describe=peer.describe, profile=profile)
