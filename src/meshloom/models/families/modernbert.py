"""ModernBERT (Warner et al., 2024): an encoder with rotary positions, and a window in most layers."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

import jax
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.config import SHAPE, Head, Model, ModelConfig
from meshloom.models.families.layer_types import layer_types, read_count, read_pattern
from meshloom.models.families.rope_config import TwoRopes
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.models.heads import BaseModel, Classifier, MaskedLM
from meshloom.nn.attention.layer import Attention
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import embed_ids
from meshloom.nn.inputs import Tokens
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, full, module, static
from meshloom.nn.norm import LayerNorm
from meshloom.nn.rotary import Rotary
from meshloom.nn.stack import Stack
from meshloom.settings import ADJUSTABLE


@module
class ModernBert:
    words: Annotated[Param, "vocab embed"]
    embedding_norm: LayerNorm
    stack: Stack
    norm: LayerNorm
    dropout: float = static()

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n embed"]:
        ctx = ctx.with_dropout(tokens)
        x = self.embedding_norm(embed_ids(self.words, tokens.ids, ctx), ctx)
        x = dropout(x, self.dropout, (ctx / "embeddings").noise)
        x = self.stack(x, tokens.segments, ctx, indices)
        return self.norm(x, ctx)


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(ModelConfig):
    architecture: Literal["modernbert"] = "modernbert"
    window: int = 128
    """In a layer with the window, a token sees half as many tokens to each side."""
    window_pattern: str = "FSS"
    window_theta: float = 10_000.0
    rope: Rotary = field(default_factory=lambda: Rotary(theta=160_000.0))
    pooling: Literal["cls", "mean"] = "cls"
    head_activation: Activation = "gelu"
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    head_bias: bool = False
    word_bias: bool = True
    positions: int = 8192
    dropout: Annotated[float, ADJUSTABLE] = 0.0
    """Of the embeddings."""
    mlp_dropout: Annotated[float, ADJUSTABLE] = 0.0
    head_dropout: Annotated[float | None, ADJUSTABLE] = 0.0
    norm_epsilon: float = 1e-5

    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]] = "encoder"
    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "window")

    def __post_init__(self) -> None:
        self._require_positive("window", "window_theta")
        super().__post_init__()
        require(
            self.head_size % 2 == 0,
            f"A head's size is {self.head_size}, and rotary positions need an even one. Change model.heads.",
        )
        require(
            re.fullmatch("FS*", self.window_pattern),
            f"model.window_pattern (layer_types) is {self.window_pattern!r}. ModernBERT's is one layer with "
            "full attention, and then any number with the window, as in FSS.",
        )

    def build(self, key: jax.Array, head: Head) -> Model:
        init = Init(key, self.init_std)
        body = self.body(init / "body")
        if head.kind == "none":
            return BaseModel.init(init, head, body)
        small = Init(key, self.init_std * self._branch_end_scale)
        dense = Linear.init(
            small / "dense", {"hidden": self.embed}, {"embed": self.embed}, bias=self.head_bias
        )
        if head.kind == "masked-lm":
            return MaskedLM(
                encoder=body,
                transform=dense,
                transform_norm=self.norm(),
                word_bias=full(0, vocab=body.words.sizes["vocab"]) if self.word_bias else None,
                pooler=None,
                next_sentence=None,
                activation=self.head_activation,
            )
        classes = {"classes": head.num_labels}
        return Classifier(
            body,
            mean_pooling=head.kind == "classify" and self.pooling == "mean",
            pooler=dense,
            pooler_activation=self.head_activation,
            pooler_norm=self.norm(),
            classes=Linear.init(Init(key, self.embed**-0.5) / "classes", {"embed": self.embed}, classes),
            dropout=self.classifier_dropout,
        )

    def body(self, init: Init) -> ModernBert:
        return ModernBert(
            words=self.embeddings(init / "words"),
            embedding_norm=self.norm(),
            stack=Stack.init(init / "stack", self.block, layers=self.layers),
            norm=self.norm(),
            dropout=self.dropout,
        )

    def block(self, init: Init) -> Block:
        attention = Attention.init(
            init / "attention",
            embed=self.embed,
            heads=self.heads,
            head=self.head_size,
            rotary=self.rope,
            window=self.sliding_window,
            causal=False,
            bias=self.attention_bias,
            dropout=self.attention_dropout,
        )
        mlp = Mlp.init(
            init / "mlp",
            embed=self.embed,
            mlp=self.mlp,
            activation=self.activation,
            gated=True,
            bias=self.mlp_bias,
            dropout=self.mlp_dropout,
        )
        out, down = jax.tree.map(lambda x: x * self._branch_end_scale, (attention.out, mlp.down))
        return Block(
            attention_norm=self.norm(),
            attention=replace(attention, out=out),
            mlp_norm=self.norm(),
            mlp=replace(mlp, down=down),
            norm_first=True,
            skips_first_norm=True,
            attention_output_dropout=self.attention_dropout,
            mlp_output_dropout=0.0,
        )

    def norm(self) -> LayerNorm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon, bias=self.norm_bias)

    @property
    def sliding_window(self) -> SlidingWindow:
        return SlidingWindow(self.window // 2 + 1, self.window_pattern, self.window_rope)

    @property
    def window_rope(self) -> Rotary:
        return replace(self.rope, theta=self.window_theta)

    @property
    def mlp_matrices(self) -> int:
        return 3

    @property
    def _branch_end_scale(self) -> float:
        """As in GPT-2, so that the sum of all branches starts out no larger in a deeper model."""
        return float((2 * self.layers) ** -0.5)


SIZES = {
    "tiny": ModernBertConfig(layers=2, embed=128, heads=2, mlp=384, window=16),
    "base": ModernBertConfig(layers=22, embed=768, heads=12, mlp=1152),
    "large": ModernBertConfig(layers=28, embed=1024, heads=16, mlp=2624),
}

_DEFAULTS = replace(SIZES["base"], vocab=50_368)
_ROPES = TwoRopes(theta_key="global_rope_theta", window_theta_key="local_rope_theta", scales_window=True)


def _read_config(stated: Json) -> Json:
    period = read_count(stated, "global_attn_every_n_layers", default=3)
    ropes = _ROPES.read(
        stated, positions=_DEFAULTS.positions, theta=_DEFAULTS.rope.theta, window_theta=_DEFAULTS.window_theta
    )
    return {**ropes, "window_pattern": read_pattern(stated, otherwise="F" + "S" * (period - 1))}


def _write_config(config: ModernBertConfig) -> Json:
    return {
        **_ROPES.write(config.rope, config.window_rope),
        "global_attn_every_n_layers": len(config.window_pattern),
        "layer_types": layer_types(config.sliding_window, config.layers),
        "classifier_dropout": config.classifier_dropout,
    }


def _weight_names(config: ModernBertConfig) -> WeightNames:
    classifier = {"pooler": "head.dense", "pooler_norm": "head.norm", "classes": "classifier"}
    word_bias = {"word_bias": "decoder.bias"} if config.word_bias else {}
    return WeightNames(
        prefix="model",
        body={
            "words": "embeddings.tok_embeddings.weight",
            "embedding_norm": "embeddings.norm",
            "stack.blocks.attention_norm": "layers.{}.attn_norm",
            "stack.blocks.attention.query": "layers.{}.attn.Wqkv",
            "stack.blocks.attention.key": "layers.{}.attn.Wqkv",
            "stack.blocks.attention.value": "layers.{}.attn.Wqkv",
            "stack.blocks.attention.out": "layers.{}.attn.Wo",
            "stack.blocks.mlp_norm": "layers.{}.mlp_norm",
            "stack.blocks.mlp.gate": "layers.{}.mlp.Wi",
            "stack.blocks.mlp.up": "layers.{}.mlp.Wi",
            "stack.blocks.mlp.down": "layers.{}.mlp.Wo",
            "norm": "final_norm",
        },
        heads={
            "none": {},
            "masked-lm": {"transform": "head.dense", "transform_norm": "head.norm", **word_bias},
            "classify": classifier,
            "tag": classifier,
            "qa": classifier,
        },
        tied={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
        absent=("model.layers.0.attn_norm.weight", "model.layers.0.attn_norm.bias"),
    )


MODERNBERT = Family(
    defaults=_DEFAULTS,
    sizes=SIZES,
    classes=class_names("ModernBert", *_weight_names(_DEFAULTS).heads),
    config_keys={
        "layers": "num_hidden_layers",
        "embed": "hidden_size",
        "heads": "num_attention_heads",
        "mlp": "intermediate_size",
        "vocab": "vocab_size",
        "positions": "max_position_embeddings",
        "window": "local_attention",
        "pooling": "classifier_pooling",
        "activation": "hidden_activation",
        "head_activation": "classifier_activation",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "norm_bias": "norm_bias",
        "head_bias": "classifier_bias",
        "word_bias": "decoder_bias",
        "dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "mlp_dropout": "mlp_dropout",
        "head_dropout": "classifier_dropout",
        "norm_epsilon": "norm_eps",
        "init_std": "initializer_range",
    },
    fixed={"tie_word_embeddings": True, "sliding_window": None},  # That would replace local_attention.
    read_config=_read_config,
    write_config=_write_config,
    weight_names=_weight_names,
    keeps_whitespace=True,
)
