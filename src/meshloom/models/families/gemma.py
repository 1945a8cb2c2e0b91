"""Gemma 2 (Gemma Team, 2024) and the text model of Gemma 3 (Gemma Team, 2025).

Both are Llama with windows in most layers, and a norm at each end of a branch. Gemma 2 caps its attention's
scores, and Gemma 3 has norms for queries and keys in place of that.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from meshloom.models.config import SHAPE
from meshloom.models.families import llama
from meshloom.models.families.layer_types import layer_types, read_count, read_pattern
from meshloom.models.families.rope_config import TwoRopes, read_rope, write_rope
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.attention.spec import Feature
from meshloom.nn.block import Block
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init
from meshloom.nn.norm import RmsNorm
from meshloom.nn.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(llama.LlamaLikeConfig):
    window: int = 4096
    """How many tokens a token sees in a layer with the window, itself included."""
    window_pattern: str = "SF"
    query_scalar: int = 256
    """Scores are divided by its root, and not by that of a head's size."""
    logits_cap: float | None = None
    attention_bias: bool = False
    head: int | None = 256
    tie_output: bool = True
    activation: Activation = "gelu_new"

    sized: ClassVar[tuple[str, ...]] = (*llama.LlamaLikeConfig.sized, "head", "window", "query_scalar")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("query_scalar", "logits_cap")

    def body(self, init: Init) -> llama.Llama:
        return replace(super().body(init), embedding_scale=self.embed**0.5)

    def block(self, init: Init) -> Block:
        return replace(super().block(init), attention_output_norm=self.norm(), mlp_output_norm=self.norm())

    def attention(self, init: Init) -> Attention:
        return replace(super().attention(init), scale=self.query_scalar**-0.5)

    def norm(self) -> RmsNorm:
        return RmsNorm.init(embed=self.embed, epsilon=self.norm_epsilon, zero_centered=True)

    @property
    def sliding_window(self) -> SlidingWindow:
        return SlidingWindow(self.window, self.window_pattern)

    @property
    def has_attention_bias(self) -> bool:
        return self.attention_bias

    @property
    def logits_soft_cap(self) -> float | None:
        return self.logits_cap


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(GemmaConfig):
    architecture: Literal["gemma2"] = "gemma2"
    attention_cap: float | None = 50.0
    logits_cap: float | None = 30.0
    positions: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("attention_cap")

    def attention(self, init: Init) -> Attention:
        return replace(super().attention(init), soft_cap=self.attention_cap)

    def attention_features(self, *, training: bool) -> set[Feature]:
        features = super().attention_features(training=training)
        return features | {"soft_cap"} if self.attention_cap else features


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(GemmaConfig):
    architecture: Literal["gemma3_text"] = "gemma3_text"
    window_pattern: str = "SSSSSF"
    window_theta: float = 10_000.0
    """The layers with the window rotate by this, with no scaling."""
    rope: Rotary = field(default_factory=lambda: Rotary(theta=1_000_000.0))
    positions: int = 131_072

    def __post_init__(self) -> None:
        self._require_positive("window_theta")
        super().__post_init__()

    def attention(self, init: Init) -> Attention:
        def norm() -> RmsNorm:
            return RmsNorm.init(head=self.head_size, epsilon=self.norm_epsilon, zero_centered=True)

        return replace(super().attention(init), query_norm=norm(), key_norm=norm())

    @property
    def sliding_window(self) -> SlidingWindow:
        return replace(super().sliding_window, rotary=self.window_rope)

    @property
    def window_rope(self) -> Rotary:
        return Rotary(theta=self.window_theta)


_GEMMA_2_2B = Gemma2Config(layers=26, embed=2304, heads=8, kv_heads=4, mlp=9216, vocab=256_000)
_GEMMA_3_DEFAULTS = Gemma3Config(layers=26, embed=2304, heads=8, kv_heads=4, mlp=9216, vocab=262_208)
_ROPES = TwoRopes(theta_key="rope_theta", window_theta_key="rope_local_base_freq", scales_window=False)
_CONFIG_KEYS = {
    **llama.CONFIG_KEYS,
    "activation": "hidden_activation",
    "window": "sliding_window",
    "query_scalar": "query_pre_attn_scalar",
    "logits_cap": "final_logit_softcapping",
    "attention_bias": "attention_bias",
}


def _read_gemma_2(stated: Json) -> Json:
    pattern = read_pattern(stated, otherwise=Gemma2Config.window_pattern)
    return {**read_rope(stated, positions=Gemma2Config.positions), "window_pattern": pattern}


def _read_gemma_3(stated: Json) -> Json:
    defaults = _GEMMA_3_DEFAULTS
    period = read_count(stated, "sliding_window_pattern", default=6)
    # The config of a multimodal Gemma 3 leaves out whatever has its default, even of the shape.
    shape = {name: stated.get(_CONFIG_KEYS[name], getattr(defaults, name)) for name in SHAPE}
    ropes = _ROPES.read(
        stated, positions=defaults.positions, theta=defaults.rope.theta, window_theta=defaults.window_theta
    )
    return {**shape, **ropes, "window_pattern": read_pattern(stated, otherwise="S" * (period - 1) + "F")}


def _write_config(config: GemmaConfig) -> Json:
    return {
        **llama.write_heads(config),
        "layer_types": layer_types(config.sliding_window, config.layers),
        "hidden_activation": "gelu_pytorch_tanh" if config.activation == "gelu_new" else config.activation,
    }


def _weight_names(config: GemmaConfig) -> WeightNames:
    names = llama.weight_names(config)
    norms = {
        "stack.blocks.attention_output_norm": "layers.{}.post_attention_layernorm",
        "stack.blocks.mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "stack.blocks.mlp_output_norm": "layers.{}.post_feedforward_layernorm",
    }
    multimodal = {
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
        "model.language_model.": "model.",
    }
    return replace(names, body={**names.body, **norms}, renamed=multimodal)


GEMMA2 = Family(
    defaults=_GEMMA_2_2B,
    sizes={
        "tiny": Gemma2Config(
            layers=2, embed=128, heads=4, kv_heads=2, head=32, query_scalar=32, mlp=384, window=64
        ),
        "2b": _GEMMA_2_2B,
    },
    classes=class_names("Gemma2", "none", "lm", "classify", "tag"),
    config_keys={**_CONFIG_KEYS, "attention_cap": "attn_logit_softcapping"},
    fixed={"use_bidirectional_attention": False},
    read_config=_read_gemma_2,
    write_config=lambda config: {**_write_config(config), **write_rope(config.rope)},
    weight_names=_weight_names,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA2,
    defaults=_GEMMA_3_DEFAULTS,
    sizes={
        "tiny": Gemma3Config(
            layers=2, embed=128, heads=4, kv_heads=2, head=32, query_scalar=32, mlp=384, window=64
        ),
        "1b": Gemma3Config(
            layers=26, embed=1152, heads=4, kv_heads=1, mlp=6912, vocab=262_144, positions=32_768, window=512
        ),
        "27b": Gemma3Config(
            layers=62,
            embed=5376,
            heads=32,
            kv_heads=16,
            head=128,
            query_scalar=168,
            mlp=21_504,
            vocab=262_208,
            rope=Rotary(theta=1_000_000.0, scaling="linear", factor=8.0),
            window=1024,
        ),
    },
    classes={**class_names("Gemma3Text", "none", "classify"), **class_names("Gemma3", "lm")},
    config_keys=_CONFIG_KEYS,
    fixed={**GEMMA2.fixed, "attn_logit_softcapping": None},  # `transformers` would ignore one.
    read_config=_read_gemma_3,
    write_config=lambda config: {**_write_config(config), **_ROPES.write(config.rope, config.window_rope)},
    multimodal_type="gemma3",
)
