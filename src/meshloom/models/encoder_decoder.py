"""What T5 and the original Transformer share: two stacks, the second of which reads the first."""

from dataclasses import dataclass
from typing import Annotated

from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.shape import StackConfig
from meshloom.nn.block import Encoded, Stack
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import look_up
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import Norm
from meshloom.nn.positions import RelativeBias, waves
from meshloom.nn.segments import Segments

START = 0
"""The id that a decoder reads first. It is padding in T5's vocabulary, and in those trained here."""


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(StackConfig):
    decoder_layers: int | None = None
    """As many as the encoder's, unless set."""
    tie_output: bool = True
    positions: int = 65_536
    """Only a limit to the length, as these models learn no table of positions."""
    activation: Activation = "relu"
    norm_epsilon: float = 1e-6
    init_std: float = 1.0
    """Over the square root of a matrix's number of inputs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.decoder_layers
        require(layers is None or layers > 0, f"model.decoder_layers is {layers}. It must be above 0.")

    @property
    def mlp_matrices(self) -> int:
        return 2

    def side_stack(self, init: Init, *, decodes: bool, norm_first: bool) -> Stack:
        layers = self.decoder_layers if decodes else self.layers
        rates = (self.dropout, self.dropout)
        return self.stack(
            init, dropouts=rates, causal=decodes, norm_first=norm_first, cross=decodes, layers=layers
        )

    def flops_per_pair(self, *, source: float, target: float) -> float:
        """The blocks' matrix products in a forward pass, as usually counted: attention with no mask."""
        inner = self.heads * (self.head_size or 0)
        weights = self.embed * (4 * inner + self.mlp_matrices * self.mlp)
        encoder, decoder = (length * (weights + 2 * inner * length) for length in (source, target))
        cross = 2 * inner * (self.embed * (source + target) + source * target)
        return 2 * (self.layers * encoder + (self.decoder_layers or self.layers) * (decoder + cross))


@module
class Side:
    """The encoder or the decoder. Without a relative bias, positions come in as sinusoids."""

    bias: RelativeBias | None
    stack: Stack
    norm: Norm | None
    dropouts: tuple[float, float] = static()
    """On the embeddings, and on the output."""

    def embed(
        self,
        words: Param,
        tokens: Integer[Array, "batch seq"],
        positions: Integer[Array, "batch seq"],
        ctx: Context,
    ) -> Float[Array, "batch seq embed"]:
        x = look_up(words, tokens, ctx)
        if self.bias is None:
            x = x * x.shape[-1] ** 0.5 + waves(positions, x.shape[-1])
        return dropout(x.astype(ctx.dtype), self.dropouts[0], (ctx / "embeddings").noise)

    def finish(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        return dropout(self.norm(x, ctx) if self.norm else x, self.dropouts[1], (ctx / "output").noise)

    def __call__(
        self,
        words: Param,
        tokens: Integer[Array, "batch seq"],
        segments: Segments,
        ctx: Context,
        encoded: Encoded | None = None,
    ) -> Float[Array, "batch seq embed"]:
        bias = self.bias.in_rows(tokens.shape[1], ctx) if self.bias else None
        x = self.embed(words, tokens, segments.positions, ctx)
        return self.finish(self.stack(x, segments, ctx, bias=bias, encoded=encoded), ctx)


@module
class EncoderDecoder:
    words: Annotated[Param, "vocab embed"]
    target_words: Annotated[Param | None, "vocab embed"]
    """For a decoder that does not share the encoder's."""
    output: Annotated[Param | None, "vocab embed"]
    """For an output that is not tied to the decoder's words."""
    encoder: Side
    decoder: Side
    output_scale: float = static()

    @property
    def decoder_words(self) -> Param:
        return self.target_words or self.words

    @property
    def output_words(self) -> Param:
        return self.output or self.decoder_words

    def encode(self, tokens: Integer[Array, "batch seq"], segments: Segments, ctx: Context) -> Encoded:
        return Encoded(self.encoder(self.words, tokens, segments, ctx / "encoder"), segments)

    def decode(
        self, tokens: Integer[Array, "batch seq"], segments: Segments, encoded: Encoded, ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        """The vectors whose products with `output_words` are the logits of the tokens after these."""
        return (
            self.decoder(self.decoder_words, tokens, segments, ctx / "decoder", encoded) * self.output_scale
        )
