"""Llama 1, 2 and 3 (Touvron et al., 2023; Grattafiori et al., 2024), and SmolLM and others of their kind."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.config import SHAPE
from meshloom.models.decoder import DecoderConfig
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.embedding import embed_ids
from meshloom.nn.inputs import Tokens
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, module
from meshloom.nn.norm import RmsNorm
from meshloom.nn.rotary import Rotary
from meshloom.nn.stack import Stack
from meshloom.settings import ADJUSTABLE


@module
class Llama:
    words: Annotated[Param, "vocab embed"]
    stack: Stack
    norm: RmsNorm

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n embed"]:
        x = self.embed(tokens.ids, tokens.positions, ctx)
        x = self.stack(x, tokens.segments, ctx.with_dropout(tokens), indices)
        return self.norm(x, ctx)

    def embed(
        self, ids: Integer[Array, "batch seq"], positions: Integer[Array, "batch seq"], ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        """The positions come in later, as each layer rotates its queries and keys."""
        return embed_ids(self.words, ids, ctx).astype(ctx.dtype)


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    architecture: Literal["llama"] = "llama"
    kv_heads: int | None = None
    """As many as `heads`, unless set."""
    head: int | None = None
    """The size of each head: `embed` over `heads`, unless set."""
    rope: Rotary = field(default_factory=Rotary)
    tie_output: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    positions: int = 2048
    """Only a limit to the length, as there is no table of positions."""
    activation: Activation = "silu"
    dropout: Annotated[float, ADJUSTABLE] = 0.0
    norm_epsilon: float = 1e-6

    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "kv_heads", "tie_output", "positions", "norm_epsilon", "rope")

    def __post_init__(self) -> None:
        for name in ("kv_heads", "head"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} is {value}. It must be above 0.")
        super().__post_init__()
        require(
            self.heads % (self.kv_heads or 1) == 0,
            f"model.kv_heads is {self.kv_heads}, which does not divide model.heads, {self.heads}. "
            "Change either.",
        )
        require(
            self.head_size % 2 == 0,
            f"A head's size is {self.head_size}, and rotary positions need an even one. Set model.head.",
        )

    def body(self, init: Init) -> Llama:
        return Llama(
            words=self.embeddings(init / "words"),
            stack=Stack.init(init / "stack", self.block, layers=self.layers),
            norm=self.norm(),
        )

    def block(self, init: Init) -> Block:
        return Block(
            attention_norm=self.norm(),
            attention=Attention.init(
                init / "attention",
                embed=self.embed,
                heads=self.heads,
                kv_heads=self.heads // self.group_size,
                head=self.head_size,
                rotary=self.rope,
                causal=True,
                bias=self.attention_bias,
                dropout=self.attention_dropout,
            ),
            mlp_norm=self.norm(),
            mlp=Mlp.init(
                init / "mlp",
                embed=self.embed,
                mlp=self.mlp,
                activation=self.activation,
                gated=True,
                bias=self.mlp_bias,
            ),
            norm_first=True,
            attention_output_dropout=self.dropout,
            mlp_output_dropout=self.dropout,
        )

    def norm(self) -> RmsNorm:
        return RmsNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    @property
    def is_output_tied(self) -> bool:
        return self.tie_output

    @property
    def head_size(self) -> int:
        return self.head or super().head_size

    @property
    def group_size(self) -> int:
        return self.heads // (self.kv_heads or self.heads)

    @property
    def mlp_matrices(self) -> int:
        return 3


_SMOL_LM2 = LlamaConfig(
    layers=30,
    embed=576,
    heads=9,
    kv_heads=3,
    mlp=1536,
    vocab=49_152,
    tie_output=True,
    positions=8192,
    norm_epsilon=1e-5,
    rope=Rotary(theta=100_000.0),
)
_LLAMA_3_1 = LlamaConfig(
    layers=32,
    embed=4096,
    heads=32,
    kv_heads=8,
    mlp=14_336,
    vocab=128_256,
    positions=131_072,
    norm_epsilon=1e-5,
    rope=Rotary(theta=500_000.0, scaling="llama3", factor=8.0),
)
_LLAMA_3_2 = replace(_LLAMA_3_1, mlp=8192, tie_output=True, rope=replace(_LLAMA_3_1.rope, factor=32.0))
SIZES = {
    "tiny": LlamaConfig(layers=2, embed=128, heads=4, kv_heads=2, mlp=384, tie_output=True),
    "135m": _SMOL_LM2,
    "360m": replace(_SMOL_LM2, layers=32, embed=960, heads=15, kv_heads=5, mlp=2560),
    "1b": replace(_LLAMA_3_2, layers=16, embed=2048, heads=32),
    "3b": replace(_LLAMA_3_2, layers=28, embed=3072, heads=24),
    "8b": _LLAMA_3_1,
    "70b": replace(_LLAMA_3_1, layers=80, embed=8192, heads=64, mlp=28_672),
}

# The settings of each kind of scaling, and what config.json calls them.
_SCALINGS: Mapping[str, Mapping[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_positions": "original_max_position_embeddings",
    },
}


def _read_rope(stated: Json) -> Json:
    """Version 4 of `transformers` has `rope_theta` and `rope_scaling`, and 5 both in `rope_parameters`."""
    key = "rope_scaling" if stated.get("rope_scaling") else "rope_parameters"
    parameters = stated.get(key) or {}
    require(isinstance(parameters, dict), f"{key} is {parameters!r}. It must be a JSON object.")
    rope = {
        "rope_theta": stated.get("rope_theta", Rotary.theta),
        "partial_rotary_factor": stated.get("partial_rotary_factor"),
        "original_max_position_embeddings": stated.get("max_position_embeddings", LlamaConfig.positions),
        **parameters,
    }
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    require(
        kind in _SCALINGS, f"{key} is of the type {kind!r}, and only {', '.join(_SCALINGS)} are supported."
    )
    part = rope["partial_rotary_factor"]
    require(part in (None, 1), f"partial_rotary_factor is {part!r}, and only 1 is supported.")
    missing = [name for name in _SCALINGS[kind].values() if name not in rope]
    require(not missing, f"{key} lacks {', '.join(missing)}. Copy the config again.")
    return {
        "rope.theta": rope["rope_theta"],
        "rope.scaling": None if kind == "default" else kind,
        **{f"rope.{ours}": rope[theirs] for ours, theirs in _SCALINGS[kind].items()},
    }


def _write_config(config: LlamaConfig) -> Json:
    rope = config.rope
    kind = rope.scaling or "default"
    scaling: dict[str, Any] = {theirs: getattr(rope, ours) for ours, theirs in _SCALINGS[kind].items()}
    scaling["rope_type"] = kind
    return {
        "num_key_value_heads": config.heads // config.group_size,
        "head_dim": config.head_size,
        "rope_theta": rope.theta,
        "rope_scaling": scaling if rope.scaling else None,
        "rope_parameters": {**scaling, "rope_theta": rope.theta},
    }


def _weight_names(config: LlamaConfig) -> WeightNames:
    return WeightNames(
        prefix="model",
        body={
            "words": "embed_tokens.weight",
            "stack.blocks.attention_norm": "layers.{}.input_layernorm",
            "stack.blocks.attention.query": "layers.{}.self_attn.q_proj",
            "stack.blocks.attention.key": "layers.{}.self_attn.k_proj",
            "stack.blocks.attention.value": "layers.{}.self_attn.v_proj",
            "stack.blocks.attention.out": "layers.{}.self_attn.o_proj",
            "stack.blocks.mlp_norm": "layers.{}.post_attention_layernorm",
            "stack.blocks.mlp.gate": "layers.{}.mlp.gate_proj",
            "stack.blocks.mlp.up": "layers.{}.mlp.up_proj",
            "stack.blocks.mlp.down": "layers.{}.mlp.down_proj",
            "norm": "norm",
        },
        heads={
            "none": {},
            "lm": {} if config.tie_output else {"lm_head": "lm_head.weight"},
            "classify": {"classes": "score"},
            "tag": {"classes": "score"},
        },
        tied={"lm_head.weight": "model.embed_tokens.weight"} if config.tie_output else {},
        buffers=(".rotary_emb.inv_freq",),
    )


LLAMA = Family(
    defaults=LlamaConfig(layers=12, embed=768, heads=12, mlp=2048, vocab=32_000),
    sizes=SIZES,
    classes=class_names("Llama", "none", "lm", "classify", "tag"),
    config_keys={
        "layers": "num_hidden_layers",
        "embed": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head": "head_dim",
        "mlp": "intermediate_size",
        "vocab": "vocab_size",
        "positions": "max_position_embeddings",
        "activation": "hidden_act",
        "tie_output": "tie_word_embeddings",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "attention_dropout": "attention_dropout",
        "norm_epsilon": "rms_norm_eps",
        "init_std": "initializer_range",
    },
    fixed={"is_causal": True},
    read_config=_read_rope,
    write_config=_write_config,
    weight_names=_weight_names,
)
