"""Llama 1, 2 and 3 (Touvron et al., 2023; Grattafiori et al., 2024), and SmolLM and others of their kind."""

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.config import SHAPE
from meshloom.models.decoder import DecoderConfig
from meshloom.models.families.rope_config import read_rope, write_rope
from meshloom.models.families.sparse import SparseConfig
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.embedding import embed_ids
from meshloom.nn.experts.layer import Experts
from meshloom.nn.inputs import Tokens
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import RmsNorm
from meshloom.nn.rotary import Rotary
from meshloom.nn.stack import Stack
from meshloom.settings import ADJUSTABLE


@module
class Llama:
    words: Annotated[Param, "vocab embed"]
    stack: Stack
    norm: RmsNorm
    embedding_scale: float = static(default=1.0)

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
        return (embed_ids(self.words, ids, ctx) * self.embedding_scale).astype(ctx.dtype)


@dataclass(frozen=True, kw_only=True)
class LlamaLikeConfig(DecoderConfig):
    """What Mistral, Qwen and Gemma share with Llama."""

    kv_heads: int | None = None
    """As many as `heads`, unless set."""
    head: int | None = None
    """The size of each head: `embed` over `heads`, unless set."""
    rope: Rotary = field(default_factory=Rotary)
    tie_output: bool = False
    positions: int = 2048
    """Only a limit to the length, as there is no table of positions."""
    activation: Activation = "silu"
    dropout: Annotated[float, ADJUSTABLE] = 0.0
    norm_epsilon: float = 1e-6

    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "kv_heads", "tie_output", "positions", "norm_epsilon", "rope")

    def __post_init__(self) -> None:
        self._require_positive("kv_heads", "head")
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
            attention=self.attention(init / "attention"),
            mlp_norm=self.norm(),
            mlp=self.feed_forward(init / "mlp"),
            norm_first=True,
            attention_output_dropout=self.dropout,
            mlp_output_dropout=self.dropout,
        )

    def attention(self, init: Init) -> Attention:
        return Attention.init(
            init,
            embed=self.embed,
            heads=self.heads,
            kv_heads=self.heads // self.group_size,
            head=self.head_size,
            rotary=self.rope,
            window=self.sliding_window,
            causal=True,
            bias=self.has_attention_bias,
            dropout=self.attention_dropout,
        )

    def feed_forward(self, init: Init) -> Mlp | Experts:
        if self.experts:
            return Experts.init(
                init,
                embed=self.embed,
                mlp=self.mlp,
                experts=self.experts,
                active=self.active_experts,
                activation=self.activation,
                normalize=self.normalizes_top_k,
            )
        return Mlp.init(
            init,
            embed=self.embed,
            mlp=self.mlp,
            activation=self.activation,
            gated=True,
            bias=self.has_mlp_bias,
        )

    def norm(self) -> RmsNorm:
        return RmsNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    @property
    def has_attention_bias(self) -> bool:
        return False

    @property
    def has_mlp_bias(self) -> bool:
        return False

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


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(LlamaLikeConfig, SparseConfig):
    architecture: Literal["llama"] = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.experts and (self.attention_bias or self.mlp_bias)),
            "A Llama with model.experts is stored as a Mixtral, which has no biases. "
            "Leave out model.attention_bias and model.mlp_bias.",
        )

    @property
    def model_type(self) -> str:
        return "mixtral" if self.experts else self.architecture

    @property
    def has_attention_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_mlp_bias(self) -> bool:
        return self.mlp_bias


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

CONFIG_KEYS = {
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
    "attention_dropout": "attention_dropout",
    "head_dropout": "classifier_dropout",
    "norm_epsilon": "rms_norm_eps",
    "init_std": "initializer_range",
}


def write_heads(config: LlamaLikeConfig) -> Json:
    return {"num_key_value_heads": config.heads // config.group_size, "head_dim": config.head_size}


def weight_names(config: LlamaLikeConfig) -> WeightNames:
    return WeightNames(
        prefix="model",
        body={
            "words": "embed_tokens.weight",
            "stack.blocks.attention_norm": "layers.{}.input_layernorm",
            "stack.blocks.attention.query": "layers.{}.self_attn.q_proj",
            "stack.blocks.attention.key": "layers.{}.self_attn.k_proj",
            "stack.blocks.attention.value": "layers.{}.self_attn.v_proj",
            "stack.blocks.attention.out": "layers.{}.self_attn.o_proj",
            "stack.blocks.attention.query_norm": "layers.{}.self_attn.q_norm",
            "stack.blocks.attention.key_norm": "layers.{}.self_attn.k_norm",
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


def sparse_weight_names(config: LlamaLikeConfig, *, block: str, gate: str, up: str, down: str) -> WeightNames:
    """Those of the released files, which any `transformers` loads. Version 5 has others in memory."""
    names = weight_names(config)
    in_expert = {"gate": gate, "up": up, "down": down}
    ends = {ours: f"experts.{{}}.{theirs}.weight" for ours, theirs in in_expert.items()}
    ends["router"] = "gate.weight"
    sparse = {f"stack.blocks.mlp.{ours}": f"layers.{{}}.{block}.{end}" for ours, end in ends.items()}
    return replace(
        names,
        body={**names.body, **sparse},
        transposed=tuple(sparse),
        renamed_parts={".mlp.": f".{block}."},
        stacked={"experts.gate_up_proj": (ends["gate"], ends["up"]), "experts.down_proj": (ends["down"],)},
    )


LLAMA = Family(
    defaults=LlamaConfig(layers=12, embed=768, heads=12, mlp=2048, vocab=32_000),
    sizes=SIZES,
    classes=class_names("Llama", "none", "lm", "classify", "tag"),
    config_keys={**CONFIG_KEYS, "attention_bias": "attention_bias", "mlp_bias": "mlp_bias"},
    read_config=lambda stated: read_rope(stated, positions=LlamaConfig.positions),
    write_config=lambda config: {**write_heads(config), **write_rope(config.rope)},
    weight_names=weight_names,
)
