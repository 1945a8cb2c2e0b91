"""Mixtral (Jiang et al., 2024): Mistral with experts. A Llama that has experts is stored as one."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from meshloom.models.families import llama
from meshloom.models.families.rope_config import read_rope, write_rope
from meshloom.models.families.sparse import SparseConfig, read_experts, write_balance
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.rotary import Rotary

_THETA = 1_000_000.0


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(llama.LlamaLikeConfig, SparseConfig):
    architecture: Literal["mixtral"] = "mixtral"
    experts: int | None = 8
    window: int | None = None
    """How many tokens a token sees, itself included. None for all."""
    rope: Rotary = field(default_factory=lambda: Rotary(theta=_THETA))
    positions: int = 131_072
    norm_epsilon: float = 1e-5

    sized: ClassVar[tuple[str, ...]] = (*llama.LlamaLikeConfig.sized, "experts", "active_experts")

    def __post_init__(self) -> None:
        self._require_experts(dense="mistral")
        super().__post_init__()

    @property
    def sliding_window(self) -> SlidingWindow | None:
        return None if self.window is None else SlidingWindow(self.window)


def _read_config(stated: Json) -> Json:
    return {
        **read_rope(stated, positions=MixtralConfig.positions, theta=_THETA),
        **read_experts(stated),
        "window": stated.get("sliding_window"),
    }


def _write_config(config: llama.LlamaLikeConfig) -> Json:
    window = config.sliding_window
    return {
        **llama.write_heads(config),
        **write_rope(config.rope),
        **write_balance(config),
        "num_local_experts": config.experts,
        "sliding_window": window.size if window else None,
    }


def _weight_names(config: llama.LlamaLikeConfig) -> WeightNames:
    return llama.sparse_weight_names(config, block="block_sparse_moe", gate="w1", up="w3", down="w2")


MIXTRAL = Family(
    defaults=MixtralConfig(layers=12, embed=1024, heads=16, kv_heads=8, mlp=1408, vocab=32_000),
    sizes={
        "tiny": MixtralConfig(layers=2, embed=128, heads=4, kv_heads=2, mlp=192, tie_output=True),
        "8x7b": MixtralConfig(
            layers=32, embed=4096, heads=32, kv_heads=8, mlp=14_336, vocab=32_000, positions=32_768
        ),
    },
    classes=class_names("Mixtral", "none", "lm", "classify", "tag"),
    config_keys={**llama.CONFIG_KEYS, "active_experts": "num_experts_per_tok"},
    fixed={"router_jitter_noise": 0.0, "layer_types": None},
    read_config=_read_config,
    write_config=_write_config,
    weight_names=_weight_names,
)
