"""GPT-2 (Radford et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

import jax
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.models.shape import StackConfig
from meshloom.nn.block import Stack
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import look_up
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import Norm
from meshloom.nn.segments import Segments


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(StackConfig):
    architecture: Literal["gpt2"] = "gpt2"
    positions: int = 1024
    activation: Activation = "gelu_new"
    norm_epsilon: float = 1e-5
    embedding_dropout: float | None = None
    """The same as `dropout`, unless set."""

    causal: ClassVar[bool] = True

    def body(self, init: Init) -> "Gpt2":
        return Gpt2.init(init, self)


SIZES = {
    "tiny": Gpt2Config(layers=2, embed=128, heads=2, mlp=512),
    "small": Gpt2Config(layers=12, embed=768, heads=12, mlp=3072),
    "medium": Gpt2Config(layers=24, embed=1024, heads=16, mlp=4096),
    "large": Gpt2Config(layers=36, embed=1280, heads=20, mlp=5120),
    "xl": Gpt2Config(layers=48, embed=1600, heads=25, mlp=6400),
}


@module
class Gpt2:
    words: Annotated[Param, "vocab embed"]
    positions: Annotated[Param, "positions embed"]
    stack: Stack
    norm: Norm
    dropout: float = static()

    @classmethod
    def init(cls, init: Init, config: Gpt2Config) -> Self:
        rate = config.dropout
        blocks = config.stack(init / "stack", dropouts=(rate, rate), causal=True, norm_first=True).blocks
        # Each branch ends small, so that the sum of them all starts out no larger in a deeper model.
        out, down = jax.tree.map(
            lambda x: x * (2 * config.layers) ** -0.5, (blocks.attention.out, blocks.mlp.down)
        )
        attention = replace(blocks.attention, out=out)
        mlp = replace(blocks.mlp, down=down)
        return cls(
            words=config.words(init / "words"),
            positions=(init / "positions").normal(positions=config.positions, embed=config.embed),
            stack=Stack(replace(blocks, attention=attention, mlp=mlp)),
            norm=config.norm(),
            dropout=rate if config.embedding_dropout is None else config.embedding_dropout,
        )

    def __call__(
        self,
        tokens: Integer[Array, "batch seq"],
        types: Integer[Array, "batch seq"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The vectors at the places `at` of each row, or at all of them. GPT-2 makes no use of `types`."""
        x = dropout(self.embed(tokens, segments.positions, ctx), self.dropout, (ctx / "embeddings").noise)
        return self.norm(self.stack(x, segments, ctx, at), ctx)

    def embed(
        self, tokens: Integer[Array, "batch seq"], positions: Integer[Array, "batch seq"], ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        return (look_up(self.words, tokens, ctx) + look_up(self.positions, positions, ctx)).astype(ctx.dtype)
