"""T5 (Raffel et al., 2020), and T5 1.1 and Flan-T5, which gate the feed-forward and untie the output."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import jax

from meshloom.errors import require
from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, Side
from meshloom.models.shape import SHAPE
from meshloom.nn.attention import Attention
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init
from meshloom.nn.norm import Norm, RmsNorm
from meshloom.nn.positions import RelativeBias


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    architecture: Literal["t5"] = "t5"
    head: int = 64
    """The size of each head, which need not be `embed` over `heads`."""
    gated: bool = False
    buckets: int = 32
    max_distance: int = 128

    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "head", "gated", "activation", "tie_output")
    has_position_bias: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require(self.head > 0, f"model.head is {self.head}. It must be above 0.")
        require(
            self.buckets >= 4 and self.buckets // 2 < self.max_distance <= 1 << 20,
            f"model.buckets is {self.buckets} and model.max_distance {self.max_distance}. There must be 4 or "
            f"more, and it must be above half their number and at most {1 << 20:,}.",
        )
        require(
            not (self.gated and self.activation == "gelu"),
            "An export of a gated T5 could not keep model.activation=gelu. Use gelu_new, as T5 1.1 does.",
        )
        super().__post_init__()

    @property
    def head_size(self) -> int:
        return self.head

    @property
    def mlp_matrices(self) -> int:
        return 2 + self.gated

    def norm(self) -> Norm:
        return RmsNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    def attention(self, init: Init, *, causal: bool) -> Attention:
        sizes = {"embed": self.embed, "heads": self.heads, "head": self.head}
        return Attention.init(
            init, **sizes, dropout=self.attention_dropout, causal=causal, bias=False, scaled=False
        )

    def feed_forward(self, init: Init) -> Mlp:
        embed = self.embed
        mlp = self.mlp
        rate = self.dropout
        return Mlp.init(
            init, embed=embed, mlp=mlp, activation=self.activation, gated=self.gated, bias=False, dropout=rate
        )

    def model(self, key: jax.Array) -> EncoderDecoder:
        init = Init(key, self.init_std, by_inputs=True)
        rate = self.dropout
        small = init.for_inputs(self.embed)

        def side(name: str, *, decodes: bool) -> Side:
            bias = RelativeBias.init(
                small / name / "bias",
                buckets=self.buckets,
                heads=self.heads,
                farthest=self.max_distance,
                causal=decodes,
            )
            stack = self.side_stack(init / name, decodes=decodes, norm_first=True)
            return Side(
                bias, stack, self.norm(), (rate, rate if self.head_dropout is None else self.head_dropout)
            )

        return EncoderDecoder(
            words=self.words(init / "words"),
            target_words=None,
            output=None if self.tie_output else self.words(small / "output"),
            encoder=side("encoder", decodes=False),
            decoder=side("decoder", decodes=True),
            output_scale=self.embed**-0.5 if self.tie_output else 1.0,
        )


_V1_1 = T5Config(layers=8, embed=512, heads=6, mlp=1024, gated=True, activation="gelu_new", tie_output=False)
SIZES = {
    "tiny": T5Config(layers=2, embed=128, heads=2, mlp=512),
    "small": T5Config(layers=6, embed=512, heads=8, mlp=2048),
    "base": T5Config(layers=12, embed=768, heads=12, mlp=3072),
    "large": T5Config(layers=24, embed=1024, heads=16, mlp=4096),
    "3b": T5Config(layers=24, embed=1024, heads=32, head=128, mlp=16_384),
    "11b": T5Config(layers=24, embed=1024, heads=128, head=128, mlp=65_536),
    "v1.1-small": _V1_1,
    "v1.1-base": replace(_V1_1, layers=12, embed=768, heads=12, mlp=2048),
    "v1.1-large": replace(_V1_1, layers=24, embed=1024, heads=16, mlp=2816),
    "v1.1-xl": replace(_V1_1, layers=24, embed=2048, heads=32, mlp=5120),
    "v1.1-xxl": replace(_V1_1, layers=24, embed=4096, heads=64, mlp=10_240),
}
