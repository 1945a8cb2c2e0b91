"""What T5 and the original Transformer share: two stacks, the second of which reads the first."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.models.config import ModelConfig
from meshloom.models.generative import Prefill
from meshloom.nn.attention.layer import Attention
from meshloom.nn.block import Block, EncoderOutput
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import embed_ids, vocab_logits
from meshloom.nn.inputs import Tokens
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import LayerNorm, Norm
from meshloom.nn.positions import RelativeBias, sinusoids
from meshloom.nn.stack import Stack

DECODER_START_ID = 0
"""The id that most decoders read first. It is padding in T5's vocabulary, and in those trained here."""


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(ModelConfig):
    decoder_layers: int | None = None
    """As many as the encoder's, unless set."""
    tie_output: bool = True
    positions: int = 65_536
    """Only a limit to the length, for a model that learns no table of positions."""
    activation: Activation = "relu"
    norm_epsilon: float = 1e-6
    init_std: float = 1.0
    """Over the square root of a matrix's number of inputs."""

    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]] = "encoder-decoder"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("decoder_layers")

    def attention(self, init: Init, *, causal: bool) -> Attention:
        return Attention.init(
            init,
            embed=self.embed,
            heads=self.heads,
            head=self.head_size,
            dropout=self.attention_dropout,
            causal=causal,
        )

    @abstractmethod
    def feed_forward(self, init: Init) -> Mlp: ...

    def norm(self) -> Norm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    def stack(self, init: Init, *, is_decoder: bool, norm_first: bool) -> Stack:
        def block(init: Init) -> Block:
            return Block(
                attention=self.attention(init / "attention", causal=is_decoder),
                attention_norm=self.norm(),
                cross=self.attention(init / "cross", causal=False) if is_decoder else None,
                cross_norm=self.norm() if is_decoder else None,
                mlp=self.feed_forward(init / "mlp"),
                mlp_norm=self.norm(),
                norm_first=norm_first,
                attention_output_dropout=self.dropout,
                mlp_output_dropout=self.dropout,
            )

        return Stack.init(init, block, layers=self.decoder_depth if is_decoder else self.layers)

    @property
    def decoder_start_id(self) -> int:
        return DECODER_START_ID

    @property
    def texts_start_with_bos(self) -> bool:
        """Whether sources and targets have a token before them, as well as one after."""
        return False

    @property
    def decoder_depth(self) -> int:
        return self.decoder_layers or self.layers

    def flops_per_text(self, *, length: float) -> float:
        return self.flops_per_pair(source=length, target=length)

    def flops_per_pair(self, *, source: float, target: float) -> float:
        """The blocks' matrix products in a forward pass, as usually counted: attention with no mask."""
        inner = self.heads * self.head_size
        encoder = source * self.flops_per_token(length=source)
        decoder_layer = target * self.flops_per_token(length=target) / self.layers
        cross_attention = 4 * inner * (self.embed * (source + target) + source * target)
        return encoder + self.decoder_depth * (decoder_layer + cross_attention)


@module
class LearnedPositions:
    """BART's. Its table begins with rows that no position uses."""

    table: Annotated[Param, "positions embed"]
    norm: Norm
    first_position: int = static()
    word_scale: float = static()

    def __call__(
        self, words: Float[Array, "batch seq embed"], positions: Integer[Array, "batch seq"], ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        x = words * self.word_scale + embed_ids(self.table, self.first_position + positions, ctx)
        return self.norm(x, ctx)


@module
class EncoderOrDecoder:
    """Without a relative bias or learned positions, positions come in as sinusoids."""

    bias: RelativeBias | None
    stack: Stack
    norm: Norm | None
    embedding_dropout: float = static()
    output_dropout: float = static()
    positions: LearnedPositions | None = None

    def __call__(
        self, words: Param, tokens: Tokens, ctx: Context, encoded: EncoderOutput | None = None
    ) -> Float[Array, "batch seq embed"]:
        bias = self.bias.for_rows(tokens.ids.shape[1], ctx) if self.bias else None
        x = self.embed(words, tokens.ids, tokens.segments.positions, ctx)
        x = self.stack(x, tokens.segments, ctx, bias=bias, encoded=encoded)
        return self.finish(x, ctx)

    def embed(
        self,
        words: Param,
        ids: Integer[Array, "batch seq"],
        positions: Integer[Array, "batch seq"],
        ctx: Context,
    ) -> Float[Array, "batch seq embed"]:
        x = embed_ids(words, ids, ctx)
        if self.positions:
            x = self.positions(x, positions, ctx)
        elif self.bias is None:
            x = x * x.shape[-1] ** 0.5 + sinusoids(positions, x.shape[-1])
        return dropout(x.astype(ctx.dtype), self.embedding_dropout, (ctx / "embeddings").noise)

    def finish(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        if self.norm:
            x = self.norm(x, ctx)
        return dropout(x, self.output_dropout, (ctx / "output").noise)


@module
class EncoderDecoder:
    words: Annotated[Param, "vocab embed"]
    target_words: Annotated[Param | None, "vocab embed"]
    """For a decoder that does not share the encoder's."""
    output: Annotated[Param | None, "vocab embed"]
    """For an output that is not tied to the decoder's words."""
    encoder: EncoderOrDecoder
    decoder: EncoderOrDecoder
    output_scale: float = static()
    start_id: int = static(default=DECODER_START_ID)

    def __call__(self, source: Tokens, target: Tokens, ctx: Context) -> Float[Array, "batch seq embed"]:
        """The hidden states whose products with the output embeddings are the logits of the next tokens."""
        encoded = self.encode(source, ctx)
        x = self.decoder(self.decoder_words, target, ctx.with_dropout(target) / "decoder", encoded)
        return x * self.output_scale

    def encode(self, source: Tokens, ctx: Context) -> EncoderOutput:
        ctx = ctx.with_dropout(source)
        hidden = self.encoder(self.words, source, ctx / "encoder")
        return EncoderOutput(hidden, source.segments, (ctx / "encoded").noise)

    @property
    def decoder_words(self) -> Param:
        return self.target_words or self.words

    @property
    def output_embeddings(self) -> Param:
        return self.output or self.decoder_words

    def decoder_blocks(self) -> list[Block]:
        return self.decoder.stack.unstacked()

    def prefill(self, prompts: Tokens, ctx: Context) -> Prefill:
        encoded = self.encode(prompts, ctx)
        blocks = self.decoder_blocks()
        return Prefill(
            next_ids=jnp.full(len(prompts.ids), self.start_id),
            cache=[block.attention.no_key_values(len(prompts.ids), ctx) for block in blocks],
            cross=[block.cross_key_values(encoded, ctx) for block in blocks],
        )

    def embed(
        self, ids: Integer[Array, "batch n"], positions: Integer[Array, "batch n"], ctx: Context
    ) -> Float[Array, "batch n embed"]:
        return self.decoder.embed(self.decoder_words, ids, positions, ctx)

    def position_bias(self, queries: jax.Array, keys: jax.Array, ctx: Context) -> jax.Array | None:
        return self.decoder.bias(queries, keys, ctx) if self.decoder.bias else None

    def logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n vocab"]:
        return vocab_logits(
            self.decoder.finish(x, ctx) * self.output_scale, self.output_embeddings, None, ctx
        )
