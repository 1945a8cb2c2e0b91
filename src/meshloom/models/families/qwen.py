"""Qwen2 and Qwen2.5 (Yang et al., 2024), and Qwen3 (Yang et al., 2025).

Both are Llama with a window that can be turned on. Qwen2 has biases for its queries, keys and values, and
Qwen3 has norms for its queries and keys, and may have experts.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from meshloom.errors import require
from meshloom.models.families import llama
from meshloom.models.families.layer_types import layer_types, read_count, read_pattern
from meshloom.models.families.rope_config import read_rope, write_rope
from meshloom.models.families.sparse import SparseConfig, read_experts, write_balance
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.module import Init
from meshloom.nn.norm import RmsNorm
from meshloom.nn.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class QwenConfig(llama.LlamaLikeConfig):
    window: int | None = None
    """How many tokens a token sees, itself included. None for all."""
    window_pattern: str = "S"
    positions: int = 32_768

    sized: ClassVar[tuple[str, ...]] = (*llama.LlamaLikeConfig.sized, "head")

    @property
    def sliding_window(self) -> SlidingWindow | None:
        return None if self.window is None else SlidingWindow(self.window, self.window_pattern)


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(QwenConfig):
    architecture: Literal["qwen2"] = "qwen2"

    def attention(self, init: Init) -> Attention:
        attention = super().attention(init)
        return replace(attention, out=replace(attention.out, bias=None))

    @property
    def has_attention_bias(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Qwen3LikeConfig(QwenConfig):
    attention_bias: bool = False

    def attention(self, init: Init) -> Attention:
        def norm() -> RmsNorm:
            return RmsNorm.init(head=self.head_size, epsilon=self.norm_epsilon)

        return replace(super().attention(init), query_norm=norm(), key_norm=norm())

    @property
    def has_attention_bias(self) -> bool:
        return self.attention_bias


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(Qwen3LikeConfig):
    architecture: Literal["qwen3"] = "qwen3"


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(Qwen3LikeConfig, SparseConfig):
    architecture: Literal["qwen3_moe"] = "qwen3_moe"
    experts: int | None = 128
    active_experts: int = 8
    normalize_top_k: bool = False
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    sized: ClassVar[tuple[str, ...]] = (*QwenConfig.sized, "experts", "active_experts", "normalize_top_k")

    def __post_init__(self) -> None:
        self._require_experts(dense="qwen3")
        super().__post_init__()
        require(
            self.window_pattern == "S",
            "A qwen3_moe has its window in every layer or in none. Leave out model.window_pattern.",
        )

    @property
    def normalizes_top_k(self) -> bool:
        return self.normalize_top_k


def _read_window(stated: Json) -> int | None:
    return stated.get("sliding_window", 4096) if stated.get("use_sliding_window") else None


def _read_config(stated: Json) -> Json:
    window = _read_window(stated)
    pattern = "F"
    if window is not None:
        layers = read_count(stated, "num_hidden_layers", default=1)
        full_layers = min(read_count(stated, "max_window_layers", default=28, least=0), layers)
        pattern = "F" * full_layers + "S" * (layers - full_layers)
    pattern = read_pattern(stated, otherwise=pattern)
    require(
        window is not None or "S" not in pattern,
        "layer_types has sliding_attention, which needs use_sliding_window and a sliding_window.",
    )
    windowed = {"window": window, "window_pattern": pattern} if "S" in pattern else {}
    return {**read_rope(stated, positions=QwenConfig.positions), **windowed}


def _read_sparse_config(stated: Json) -> Json:
    rope = read_rope(stated, positions=QwenConfig.positions)
    return {**rope, **read_experts(stated), "window": _read_window(stated)}


def _write_attention(config: QwenConfig) -> Json:
    return {
        **llama.write_heads(config),
        **write_rope(config.rope),
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window,
    }


def _write_config(config: QwenConfig) -> Json:
    types = layer_types(config.sliding_window, config.layers)
    return {
        **_write_attention(config),
        "max_window_layers": types.count("full_attention"),
        "layer_types": types,
    }


def _write_sparse_config(config: Qwen3MoeConfig) -> Json:
    return {**_write_attention(config), **write_balance(config), "num_experts": config.experts}


def _sparse_weight_names(config: Qwen3MoeConfig) -> WeightNames:
    return llama.sparse_weight_names(config, block="mlp", gate="gate_proj", up="up_proj", down="down_proj")


_ROPE = Rotary(theta=1_000_000.0)

QWEN2 = Family(
    defaults=Qwen2Config(layers=12, embed=1024, heads=32, kv_heads=32, mlp=2816, vocab=151_936),
    sizes={
        "tiny": Qwen2Config(layers=2, embed=128, heads=4, kv_heads=2, mlp=384, tie_output=True),
        "7b": Qwen2Config(layers=28, embed=3584, heads=28, kv_heads=4, mlp=18_944, vocab=152_064, rope=_ROPE),
    },
    classes=class_names("Qwen2", "none", "lm", "classify", "tag"),
    config_keys=llama.CONFIG_KEYS,
    read_config=_read_config,
    write_config=_write_config,
    weight_names=llama.weight_names,
)
QWEN3 = replace(
    QWEN2,
    defaults=Qwen3Config(layers=12, embed=1024, heads=32, kv_heads=32, head=128, mlp=2816, vocab=151_936),
    sizes={
        "tiny": Qwen3Config(layers=2, embed=128, heads=4, kv_heads=2, mlp=384, tie_output=True),
        "0.6b": Qwen3Config(
            layers=28,
            embed=1024,
            heads=16,
            kv_heads=8,
            head=128,
            mlp=3072,
            vocab=151_936,
            tie_output=True,
            positions=40_960,
            rope=_ROPE,
        ),
    },
    classes=class_names("Qwen3", "none", "lm", "classify", "tag"),
    config_keys={**llama.CONFIG_KEYS, "attention_bias": "attention_bias"},
)
QWEN3_MOE = Family(
    defaults=Qwen3MoeConfig(layers=12, embed=1024, heads=16, kv_heads=4, mlp=384, vocab=151_936),
    sizes={
        "tiny": Qwen3MoeConfig(
            layers=2,
            embed=128,
            heads=4,
            kv_heads=2,
            mlp=192,
            tie_output=True,
            experts=8,
            active_experts=2,
            normalize_top_k=True,
        ),
        "30b-a3b": Qwen3MoeConfig(
            layers=48,
            embed=2048,
            heads=32,
            kv_heads=4,
            head=128,
            mlp=768,
            vocab=151_936,
            normalize_top_k=True,
            positions=40_960,
            rope=_ROPE,
        ),
    },
    classes=class_names("Qwen3Moe", "none", "lm", "classify", "tag"),
    config_keys={
        **QWEN3.config_keys,
        "mlp": "moe_intermediate_size",
        "active_experts": "num_experts_per_tok",
        "normalize_top_k": "norm_topk_prob",
    },
    fixed={"decoder_sparse_step": 1, "mlp_only_layers": [], "layer_types": None},  # All layers are alike.
    read_config=_read_sparse_config,
    write_config=_write_sparse_config,
    weight_names=_sparse_weight_names,
)
