"""The settings that every family has, and the parts that follow from them."""

from dataclasses import dataclass

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.nn.attention import Attention
from meshloom.nn.block import Block, Stack
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init
from meshloom.nn.norm import LayerNorm

SHAPE = ("layers", "embed", "heads", "mlp")
"""What `--size` sets."""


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

    def __post_init__(self) -> None:
        for name in (*SHAPE, "vocab", "positions", "norm_epsilon", "init_std"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} is {value}. It must be above 0.")
        for name, value in vars(self).items():
            if name.endswith("dropout") and value is not None:
                require(0 <= value < 1, f"model.{name} is {value}. It must be at least 0, and below 1.")
        require(
            self.embed % self.heads == 0,
            f"model.heads is {self.heads}, which does not divide model.embed, {self.embed}. Change either.",
        )

    @property
    def max_length(self) -> int:
        return self.positions

    def flops_per_token(self, *, length: float) -> float:
        """The blocks' matrix products in a forward pass, as usually counted: attention with no mask."""
        return 2 * self.layers * self.embed * (4 * self.embed + 2 * self.mlp + 2 * length)

    def words(self, init: Init) -> Param:
        assert self.vocab is not None, "the vocabulary's size comes from the tokenizer"
        return init.normal(vocab=self.vocab, embed=self.embed)

    def norm(self) -> LayerNorm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    def stack(
        self, init: Init, *, dropouts: tuple[float, float], causal: bool = False, norm_first: bool = False
    ) -> Stack:
        def make_block(init: Init) -> Block:
            embed, rate = self.embed, self.attention_dropout
            return Block(
                attention=Attention.init(
                    init / "attention", embed=embed, heads=self.heads, dropout=rate, causal=causal
                ),
                attention_norm=self.norm(),
                mlp=Mlp.init(init / "mlp", embed=embed, mlp=self.mlp, activation=self.activation),
                mlp_norm=self.norm(),
                dropouts=dropouts,
                norm_first=norm_first,
            )

        return Stack.init(init, make_block, layers=self.layers)
