"""The key-value cache, and a step of the model that reads it and adds to it.

A prompt's beams share one row of the cache, which holds the prompt once, and then the tokens of each step
side by side. When beams are reordered, only their masks change, so no key is ever moved.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Integer

from meshloom.models.generative import Generative
from meshloom.nn.attention.layer import KeyValues
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.inputs import Segments, Tokens
from meshloom.nn.module import module, static


@module
class KVCache:
    next_ids: Integer[Array, "batch beams"]
    """Each beam's newest token, which is yet to be read."""
    keys: list[jax.Array]
    values: list[jax.Array]
    cross: list[KeyValues | None]
    visible: Bool[Array, "batch beams slots"]
    prompt_lengths: Integer[Array, "batch"]
    """How many of a prompt's tokens are in the cache."""
    prompt_slots: int = static()
    """The prompts end at this slot, and the steps begin."""

    def grown(self, steps: int) -> Self:
        """With slots for this many steps in all."""
        beams = self.next_ids.shape[1]
        more = self.prompt_slots + steps * beams - self.visible.shape[2]

        def pad(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, more if axis == 2 else 0) for axis in range(x.ndim)])

        keys, values, visible = jax.tree.map(pad, (self.keys, self.values, self.visible))
        return replace(self, keys=keys, values=values, visible=visible)

    def reordered(self, parents: Integer[Array, "batch beams"], ids: Integer[Array, "batch beams"]) -> Self:
        visible = jnp.take_along_axis(self.visible, parents[..., None], axis=1)
        return replace(self, next_ids=ids, visible=visible)


def prefill(
    model: Generative,
    ids: Integer[Array, "batch seq"],
    lengths: Integer[Array, "batch"],
    ctx: Context,
    *,
    beams: int,
) -> KVCache:
    """The prompts are padded on the left, so that all rows write to the same slots."""
    rows, width = ids.shape
    positions = jnp.arange(width)[None] - (width - lengths[:, None])
    prompts = Tokens(ids, segment_ids=(positions >= 0).astype(jnp.int32), positions=jnp.maximum(positions, 0))
    next_ids, layers, cross = model.prefill(prompts, ctx)
    is_token = layers[0].segments.ids > 0
    return KVCache(
        next_ids=next_ids[:, None].repeat(beams, axis=1),
        keys=[layer.keys for layer in layers],
        values=[layer.values for layer in layers],
        cross=cross,
        visible=jnp.broadcast_to(is_token[:, None], (rows, beams, is_token.shape[1])),
        prompt_lengths=is_token.sum(axis=1),
        prompt_slots=is_token.shape[1],
    )


def next_logits(
    model: Generative, blocks: list[Block], cache: KVCache, step: Integer[Array, ""], ctx: Context
) -> tuple[Float[Array, "batch beams vocab"], KVCache]:
    """The logits of the token after each beam's newest."""
    rows, beams, slots = cache.visible.shape
    index = cache.prompt_slots + step * beams
    is_own_slot = jnp.arange(slots)[None] == index + jnp.arange(beams)[:, None]
    visible = cache.visible | is_own_slot[None]

    # A prompt's tokens count as steps before the first.
    offsets = jnp.arange(slots) - cache.prompt_slots
    slot_steps = jnp.where(offsets < 0, offsets, offsets // beams)
    first_position = cache.prompt_lengths[:, None]
    queries = Segments(jnp.ones((rows, beams), jnp.int32), (first_position + step).repeat(beams, axis=1))
    cached = Segments(jnp.ones((rows, slots), jnp.int32), first_position + slot_steps[None])

    # Segments cannot tell a row's beams apart, so what each one sees goes in as a bias.
    added = jnp.where(visible, 0, -1e30)[:, None]
    position_bias = model.position_bias(step[None], slot_steps, ctx)
    if position_bias is not None:
        added += position_bias
    bias = Partial(lambda added, indices: added[:, :, indices], added)

    x = model.embed(cache.next_ids, queries.positions, ctx)
    layers = []
    for number, block in enumerate(blocks):
        layer = KeyValues(cache.keys[number], cache.values[number], cached)
        cross = cache.cross[number]
        x, layer = block.decode(x, queries, layer, ctx.in_layer(number), index=index, bias=bias, cross=cross)
        layers.append(layer)
    cache = replace(
        cache,
        keys=[layer.keys for layer in layers],
        values=[layer.values for layer in layers],
        visible=visible,
    )
    return model.logits(x, ctx), cache
