"""A model as a search sees it: it reads the prompts, and then a token of each beam at a time.

A prompt's beams share one row of the key-value cache, which holds the prompt once, and then the tokens of
each step side by side. Beams that change places only change which of those they may see, so nothing is moved.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Integer

from meshloom.models.encoder_decoder import START, EncoderDecoder
from meshloom.models.gpt2 import Gpt2
from meshloom.nn.attention import KeyValues
from meshloom.nn.block import Block, Source
from meshloom.nn.context import Context
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.module import module, static
from meshloom.nn.segments import Segments

Writer = Gpt2 | EncoderDecoder


@module
class KVCache:
    tokens: Integer[Array, "batch beams"]
    """Each beam's newest, which is yet to be read."""
    layers: list[KeyValues]
    sources: list[Source | None]
    visible: Bool[Array, "batch beams slots"]
    before: Integer[Array, "batch"]
    """How many of a prompt's tokens are in the cache. They end where the steps begin."""
    first_slot: int = static()

    def with_room(self, steps: int) -> Self:
        more = self.first_slot + steps * self.tokens.shape[1] - self.visible.shape[2]

        def pad(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, more if axis == 2 else 0) for axis in range(x.ndim)])

        return replace(self, layers=jax.tree.map(pad, self.layers), visible=pad(self.visible))

    def following(
        self, parents: Integer[Array, "batch beams"], tokens: Integer[Array, "batch beams"]
    ) -> Self:
        return replace(
            self, tokens=tokens, visible=jnp.take_along_axis(self.visible, parents[..., None], axis=1)
        )


def blocks_of(model: Writer) -> list[Block]:
    """A scan would copy each layer's weights out of the stack for every token."""
    return (model if isinstance(model, Gpt2) else model.decoder).stack.unstacked()


def read_prompts(
    model: Writer,
    tokens: Integer[Array, "batch seq"],
    lengths: Integer[Array, "batch"],
    ctx: Context,
    *,
    beams: int,
) -> KVCache:
    """The prompts are padded on the left, so that all rows write to the same slots."""
    rows, width = tokens.shape
    blocks = blocks_of(model)
    position = jnp.arange(width)[None] - (width - lengths[:, None])
    segments = Segments((position >= 0).astype(jnp.int32), jnp.maximum(position, 0))
    if isinstance(model, EncoderDecoder):
        encoded = model.encode(tokens, segments, ctx)
        sources = [block.source(encoded, ctx) for block in blocks]
        layers = [_blank(block, rows, 0, ctx) for block in blocks]
        return KVCache(
            jnp.full((rows, beams), START), layers, sources, jnp.zeros((rows, beams, 0), bool), 0 * lengths, 0
        )
    # The last token is left for the first step, in which every beam reads it.
    segments = jax.tree.map(lambda x: x[:, :-1], segments)
    x = model.embed(tokens[:, :-1], segments.positions, ctx)
    layers = []
    for block in blocks:
        x, layer = block.decode(x, segments, _blank(block, rows, width - 1, ctx), segments, ctx, index=0)
        layers.append(layer)
    visible = jnp.broadcast_to(segments.ids[:, None] > 0, (rows, beams, width - 1))
    last = tokens[:, -1:].repeat(beams, axis=1)
    return KVCache(last, layers, [None] * len(blocks), visible, jnp.maximum(lengths - 1, 0), width - 1)


def read_next(
    model: Writer, blocks: list[Block], cache: KVCache, step: Integer[Array, ""], ctx: Context
) -> tuple[Float[Array, "batch beams vocab"], KVCache]:
    """The logits of the token after each beam's newest."""
    rows, beams, slots = cache.visible.shape
    index = cache.first_slot + step * beams
    visible = cache.visible | (jnp.arange(slots)[None] == index + jnp.arange(beams)[:, None])[None]
    bias = jnp.where(visible, 0, -1e30)[:, None]
    positions = jnp.broadcast_to(cache.before[:, None] + step, (rows, beams))
    if isinstance(model, Gpt2):
        x = model.embed(cache.tokens, jnp.minimum(positions, len(model.positions.value) - 1), ctx)
    else:
        x = model.decoder.embed(model.decoder_words, cache.tokens, positions, ctx)
        if model.decoder.bias:
            bias += model.decoder.bias(step[None], jnp.arange(slots) // beams, ctx)
    seen = Partial(
        lambda bias, places: bias[:, :, places], jnp.broadcast_to(bias, (*bias.shape[:2], beams, slots))
    )

    # The bias alone says what a beam sees of the cache.
    asking, held = (Segments(*jnp.ones((2, rows, count), jnp.int32)) for count in (beams, slots))
    layers = []
    for block, layer, source in zip(blocks, cache.layers, cache.sources, strict=True):
        x, layer = block.decode(x, asking, layer, held, ctx, index=index, bias=seen, source=source)
        layers.append(layer)
    if isinstance(model, Gpt2):
        logits = vocab_logits(model.norm(x, ctx), model.words, None, ctx)
    else:
        logits = vocab_logits(
            model.decoder.finish(x, ctx) * model.output_scale, model.output_words, None, ctx
        )
    return logits, replace(cache, layers=layers, visible=visible)


def _blank(block: Block, rows: int, slots: int, ctx: Context) -> KeyValues:
    sizes = block.attention.key.weight.sizes
    zeros = jnp.zeros((rows, sizes["heads"], slots, sizes["head"]), ctx.dtype)
    return KeyValues(zeros, zeros)
