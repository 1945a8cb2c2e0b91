"""The models. Where there are two sides, the batch is small enough that both fit in 80 GB together."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workload:
    recipe: str
    size: str
    batch: int
    length: int
    vocab: int
    settings: dict[str, Any]
    mark: float | None = None
    """The tokens a second to reach on an H100."""
    has_peer: bool = True


# Low, so that the two sides stay together for the steps that are compared. The rate has no effect on speed.
_OPTIMIZER = {"optimizer.lr": 1e-5, "optimizer.schedule": "constant", "optimizer.warmup": 0}

WORKLOADS = {
    "gpt2-124m": Workload(
        recipe="lm", size="small", batch=32, length=1024, vocab=50_257, settings=_OPTIMIZER, mark=470_000
    ),
    "bert-large": Workload(
        recipe="bert_pretrain", size="large", batch=32, length=512, vocab=30_522, settings=_OPTIMIZER
    ),
    "llama-1b": Workload(
        recipe="lm", size="llama-1b", batch=4, length=2048, vocab=128_256, settings=_OPTIMIZER
    ),
}


def _alone(model: str, settings: dict[str, Any], **changes: Any) -> Workload:
    return replace(WORKLOADS[model], settings=_OPTIMIZER | settings, has_peer=False, **changes)


_DROPOUT = {"model.attention_dropout": 0.1}
_NARROW = {"model.layers": 12, "model.embed": 1024, "model.heads": 16, "model.kv_heads": 4}
_NARROW_BATCH = {"batch": 32, "length": 1024, "vocab": 32_000}
WORKLOADS |= {
    "bert-large-dropout": _alone("bert-large", _DROPOUT | {"execution.attention": "plain"}),
    "bert-large-fused-dropout": _alone("bert-large", _DROPOUT | {"train.fused_dropout": True}),
    "llama-8b-lora": _alone("llama-1b", {"lora.rank": 16}, size="llama-8b", batch=1, length=4096),
    # These two have as many active weights.
    "dense": _alone("llama-1b", _NARROW | {"model.mlp": 5632}, **_NARROW_BATCH),
    "experts": _alone("llama-1b", _NARROW | {"model.mlp": 2816, "model.experts": 8}, **_NARROW_BATCH),
}

# With large weights and steps, and no dropout, any difference between the two sides' models shows.
TINY: dict[str, Any] = {
    "batch": 4,
    "length": 32,
    "vocab": 203,
    "mark": None,
    "settings": {
        "model.layers": 2,
        "model.embed": 128,
        "model.heads": 16,
        "model.mlp": 96,
        "model.dropout": 0,
        "model.init_std": 0.1,
        "optimizer.lr": 1e-3,
    },
}
