"""BERT (Devlin et al., 2019), with its two pretraining heads."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.neighbours import looking_sideways, sinusoids
from meshloom.nn.attention import Attention, Segments
from meshloom.nn.block import Block, Stack
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import look_up, vocab_logits
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import ACTIVATIONS, Activation, Mlp
from meshloom.nn.module import Init, full, module, static
from meshloom.nn.norm import LayerNorm


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    layers: int
    embed: int
    heads: int
    mlp: int
    vocab: int | None = None
    """The tokenizer's size, unless set."""
    positions: int = 512
    types: int = 2
    activation: Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    norm_epsilon: float = 1e-12
    init_std: float = 0.02
    init: Literal["random", "neighbours"] = "random"

    def __post_init__(self) -> None:
        for name in (
            "layers",
            "embed",
            "heads",
            "mlp",
            "vocab",
            "positions",
            "types",
            "norm_epsilon",
            "init_std",
        ):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} is {value}. It must be above 0.")
        for name in ("dropout", "attention_dropout"):
            value = getattr(self, name)
            require(0 <= value < 1, f"model.{name} is {value}. It must be at least 0, and below 1.")
        require(
            self.embed % self.heads == 0,
            f"model.heads is {self.heads}, which does not divide model.embed, {self.embed}. Change either.",
        )


SIZES = {
    "tiny": BertConfig(layers=2, embed=128, heads=2, mlp=512),
    "small": BertConfig(layers=4, embed=512, heads=8, mlp=2048),
    "medium": BertConfig(layers=8, embed=512, heads=8, mlp=2048),
    "base": BertConfig(layers=12, embed=768, heads=12, mlp=3072),
    "large": BertConfig(layers=24, embed=1024, heads=16, mlp=4096),
}


@module
class Bert:
    words: Annotated[Param, "vocab embed"]
    positions: Annotated[Param, "positions embed"]
    types: Annotated[Param, "types embed"]
    norm: LayerNorm
    stack: Stack
    dropout: float = static()

    @classmethod
    def init(cls, init: Init, config: BertConfig) -> Self:
        assert config.vocab is not None, "the vocabulary's size comes from the tokenizer"
        embed, norm = config.embed, LayerNorm.init(embed=config.embed, epsilon=config.norm_epsilon)

        def make_block(init: Init) -> Block:
            return Block(
                attention=Attention.init(
                    init / "attention", embed=embed, heads=config.heads, dropout=config.attention_dropout
                ),
                attention_norm=norm,
                mlp=Mlp.init(init / "mlp", embed=embed, mlp=config.mlp, activation=config.activation),
                mlp_norm=norm,
                dropout=config.dropout,
            )

        positions = (init / "positions").normal(positions=config.positions, embed=embed)
        stack = Stack.init(init / "stack", make_block, layers=config.layers)
        if config.init == "neighbours":
            positions = sinusoids(positions, amplitude=2 * init.std)
            stack = Stack(
                replace(stack.blocks, attention=looking_sideways(stack.blocks.attention, positions))
            )
        return cls(
            words=(init / "words").normal(vocab=config.vocab, embed=embed),
            positions=positions,
            types=(init / "types").normal(types=config.types, embed=embed),
            norm=norm,
            stack=stack,
            dropout=config.dropout,
        )

    def __call__(
        self,
        tokens: Integer[Array, "batch seq"],
        types: Integer[Array, "batch seq"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The vectors at the places `at` of each row, or at all of them."""
        x = look_up(self.words, tokens, ctx) + look_up(self.types, types, ctx)
        x = self.norm(x + look_up(self.positions, segments.positions, ctx), ctx)
        return self.stack(dropout(x, self.dropout, (ctx / "embeddings").noise), segments, ctx, at)


@module
class PretrainingBert:
    encoder: Bert
    transform: Linear
    transform_norm: LayerNorm
    word_bias: Annotated[Param, "vocab"]
    pooler: Linear
    next_sentence: Linear
    activation: Activation = static()

    @classmethod
    def init(cls, key: jax.Array, config: BertConfig) -> Self:
        init, embed = Init(key, config.init_std), config.embed
        encoder = Bert.init(init / "encoder", config)
        return cls(
            encoder=encoder,
            transform=Linear.init(init / "transform", {"hidden": embed}, {"embed": embed}),
            transform_norm=LayerNorm.init(embed=embed, epsilon=config.norm_epsilon),
            word_bias=full(0, vocab=encoder.words.sizes["vocab"]),
            pooler=Linear.init(init / "pooler", {"hidden": embed}, {"embed": embed}),
            next_sentence=Linear.init(init / "next_sentence", {"embed": embed}, {"classes": 2}),
            activation=config.activation,
        )

    def word_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n vocab"]:
        x = ctx.constrain(self.transform(x, ctx), "batch n embed")
        x = self.transform_norm(ACTIVATIONS[self.activation](x), ctx)
        return vocab_logits(x, self.encoder.words, self.word_bias, ctx)

    def pair_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n 2"]:
        """From the vectors of [CLS]. Class 1 says that the second text does not follow the first."""
        pooled = jnp.tanh(ctx.constrain(self.pooler(x, ctx), "batch n embed"))
        return self.next_sentence(pooled, ctx).astype(jnp.float32)
