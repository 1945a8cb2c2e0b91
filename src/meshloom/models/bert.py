"""BERT (Devlin et al., 2019) with its pretraining heads, and RoBERTa, XLM-R and DistilBERT, which vary it."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.neighbours import looking_sideways, sinusoids
from meshloom.models.shape import StackConfig
from meshloom.nn.block import Stack
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import look_up, vocab_logits
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import ACTIVATIONS, Activation
from meshloom.nn.module import Init, full, module, static
from meshloom.nn.norm import Norm
from meshloom.nn.segments import Segments


@dataclass(frozen=True, kw_only=True)
class BertConfig(StackConfig):
    architecture: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert"
    types: int = 2
    """DistilBERT has none, whatever this says."""
    init: Literal["random", "neighbours"] = "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.types > 0, f"model.types is {self.types}. It must be above 0.")
        require(
            self.architecture != "distilbert" or self.norm_epsilon == 1e-12,
            "An export of DistilBERT could not keep model.norm_epsilon. Leave it unset.",
        )

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from one past its padding's id."""
        return 2 if self.architecture.endswith("roberta") else 0

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position

    def body(self, init: Init) -> "Bert":
        return Bert.init(init, self)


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
    types: Annotated[Param | None, "types embed"]
    norm: Norm
    stack: Stack
    dropout: float = static()
    first_position: int = static()

    @classmethod
    def init(cls, init: Init, config: BertConfig) -> Self:
        embed = config.embed
        distilled = config.architecture == "distilbert"
        positions = (init / "positions").normal(positions=config.positions, embed=embed)
        stack = config.stack(init / "stack", dropouts=(0.0 if distilled else config.dropout, config.dropout))
        if config.init == "neighbours":
            positions = sinusoids(positions, amplitude=2 * init.std)
            stack = Stack(
                replace(stack.blocks, attention=looking_sideways(stack.blocks.attention, positions))
            )
        return cls(
            words=config.words(init / "words"),
            positions=positions,
            types=None if distilled else (init / "types").normal(types=config.types, embed=embed),
            norm=config.norm(),
            stack=stack,
            dropout=config.dropout,
            first_position=config.first_position,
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
        x = look_up(self.words, tokens, ctx)
        if self.types is not None:
            x += look_up(self.types, jnp.minimum(types, len(self.types.value) - 1), ctx)
        x = self.norm(x + look_up(self.positions, self.first_position + segments.positions, ctx), ctx)
        return self.stack(dropout(x, self.dropout, (ctx / "embeddings").noise), segments, ctx, at)


@module
class PretrainingBert:
    encoder: Bert
    transform: Linear
    transform_norm: Norm
    word_bias: Annotated[Param, "vocab"]
    pooler: Linear | None
    next_sentence: Linear | None
    activation: Activation = static()

    @classmethod
    def init(cls, key: jax.Array, config: BertConfig, *, pairs: bool = True) -> Self:
        """Without `pairs`, it has only the head for masked words."""
        init = Init(key, config.init_std)
        embed = config.embed
        encoder = Bert.init(init / "encoder", config)
        pooler = Linear.init(init / "pooler", {"hidden": embed}, {"embed": embed})
        next_sentence = Linear.init(init / "next_sentence", {"embed": embed}, {"classes": 2})
        return cls(
            encoder=encoder,
            transform=Linear.init(init / "transform", {"hidden": embed}, {"embed": embed}),
            transform_norm=config.norm(),
            word_bias=full(0, vocab=encoder.words.sizes["vocab"]),
            pooler=pooler if pairs else None,
            next_sentence=next_sentence if pairs else None,
            activation="gelu" if config.architecture.endswith("roberta") else config.activation,
        )

    def word_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n vocab"]:
        x = ctx.constrain(self.transform(x, ctx), "batch n embed")
        x = self.transform_norm(ACTIVATIONS[self.activation](x), ctx)
        return vocab_logits(x, self.encoder.words, self.word_bias, ctx)

    def pair_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n 2"]:
        """From the vectors of [CLS]. Class 1 says that the second text does not follow the first."""
        assert self.pooler is not None
        assert self.next_sentence is not None
        pooled = jnp.tanh(ctx.constrain(self.pooler(x, ctx), "batch n embed"))
        return self.next_sentence(pooled, ctx).astype(jnp.float32)
