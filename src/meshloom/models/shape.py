"""The settings that every family has, and the parts that follow from them."""

from dataclasses import dataclass
from typing import ClassVar

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.nn.attention import Attention
from meshloom.nn.block import Block, Stack
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init
from meshloom.nn.norm import LayerNorm, Norm

SHAPE = ("layers", "embed", "heads", "mlp")


@dataclass(frozen=True, kw_only=True)
class StackConfig:
    layers: int
    embed: int
    heads: int
    mlp: int
    vocab: int | None = None
    """The tokenizer's size, unless set."""
    positions: int = 512
    activation: Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    head_dropout: float | None = None
    norm_epsilon: float = 1e-12
    init_std: float = 0.02

    sized: ClassVar[tuple[str, ...]] = SHAPE
    """What `--size` sets."""
    causal: ClassVar[bool] = False
    """Whether the model is one stack in which a token sees only those before it."""
    has_position_bias: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in (*SHAPE, "vocab", "positions", "norm_epsilon", "init_std"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} is {value}. It must be above 0.")
        for name, value in vars(self).items():
            if name.endswith("dropout") and value is not None:
                require(0 <= value < 1, f"model.{name} is {value}. It must be at least 0, and below 1.")
        require(
            self.head_size,
            f"model.heads is {self.heads}, which does not divide model.embed, {self.embed}. Change either.",
        )

    @property
    def head_size(self) -> int | None:
        return None if self.embed % self.heads else self.embed // self.heads

    @property
    def max_length(self) -> int:
        return self.positions

    def flops_per_token(self, *, length: float) -> float:
        """The blocks' matrix products in a forward pass, as usually counted: attention with no mask."""
        return 2 * self.layers * self.embed * (4 * self.embed + 2 * self.mlp + 2 * length)

    def words(self, init: Init) -> Param:
        assert self.vocab is not None, "the vocabulary's size comes from the tokenizer"
        return init.normal(vocab=self.vocab, embed=self.embed)

    def norm(self) -> Norm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    def attention(self, init: Init, *, causal: bool) -> Attention:
        rate = self.attention_dropout
        return Attention.init(init, embed=self.embed, heads=self.heads, dropout=rate, causal=causal)

    def feed_forward(self, init: Init) -> Mlp:
        return Mlp.init(init, embed=self.embed, mlp=self.mlp, activation=self.activation)

    def stack(
        self,
        init: Init,
        *,
        dropouts: tuple[float, float],
        causal: bool = False,
        norm_first: bool = False,
        cross: bool = False,
        layers: int | None = None,
    ) -> Stack:
        def make_block(init: Init) -> Block:
            return Block(
                attention=self.attention(init / "attention", causal=causal),
                attention_norm=self.norm(),
                cross=self.attention(init / "cross", causal=False) if cross else None,
                cross_norm=self.norm() if cross else None,
                mlp=self.feed_forward(init / "mlp"),
                mlp_norm=self.norm(),
                dropouts=dropouts,
                norm_first=norm_first,
            )

        return Stack.init(init, make_block, layers=layers or self.layers)
