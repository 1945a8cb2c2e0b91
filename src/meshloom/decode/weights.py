"""A model's weights as decoding wants them: each layer's by themselves, so that no step copies them."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT, Param, cast, is_param, map_params
from meshloom.mesh.placement import constrain_stored
from meshloom.mesh.tuning import tuning
from meshloom.models.generative import Generative
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.linear import Linear, TransposedLinear
from meshloom.nn.lora import with_shared_a
from meshloom.nn.module import module
from meshloom.nn.stack import Stack


@module
class Unstacked(Stack):
    """A decoder's stack that only gives its blocks, which is all that decoding asks."""

    blocks: list[Block]  # type: ignore[assignment]

    def unstacked(self) -> list[Block]:
        return self.blocks


def for_decoding(model: Generative, ctx: Context, *, donate: bool = False) -> Generative:
    """With `donate`, each of the decoder's weights is freed as soon as it has been cut up."""

    def is_decoder(node: Any) -> bool:
        return type(node) is Stack and node.blocks.attention.causal

    def convert(node: Any) -> Any:
        return _unstack(node, ctx, donate=donate) if is_decoder(node) else node

    return jax.tree.map(convert, model, is_leaf=is_decoder)


def _unstack(stack: Stack, ctx: Context, *, donate: bool) -> Unstacked:
    blocks = with_shared_a(stack.blocks)
    parts, structure = jax.tree.flatten(blocks, is_leaf=lambda x: isinstance(x, Linear) or is_param(x))
    by_part = []
    for part in parts:
        layers = [_layer_of(part, number, ctx.layout, ctx.dtype) for number in range(stack.depth)]
        by_part.append(jax.block_until_ready(layers))
        if donate:
            for array in jax.tree.leaves(part):
                array.delete()
    return Unstacked([jax.tree.unflatten(structure, layer) for layer in zip(*by_part, strict=True)])


@functools.partial(jax.jit, static_argnames=("layout", "dtype"))
def _layer_of(part: Linear | Param, number: jax.Array, layout: Layout, dtype: DTypeLike) -> Any:
    def one(param: Param) -> Param:
        return replace(param, value=jnp.take(param.value, number, axis=0, mode="clip"), dims=param.dims[1:])

    layer = map_params(one, part)
    if is_param(layer) and EXPERT in layer.dims:  # Or each step would convert the idle experts too.
        layer = cast(layer, dtype)
    if type(layer) is Linear and tuning(layout).weights_first:
        layer = TransposedLinear.of(layer)
    return constrain_stored(layout, layer)
