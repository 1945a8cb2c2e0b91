"""The Transformer block, and a stack of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.param import LAYER, map_params
from meshloom.nn.attention import Attention, Segments
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import LayerNorm

_KEPT = {"dots": jax.checkpoint_policies.dots_saveable, "full": jax.checkpoint_policies.nothing_saveable}


@module
class Block:
    attention: Attention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm
    dropout: float = static()

    def __call__(
        self, x: Float[Array, "batch seq embed"], segments: Segments, ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        x = self._add(x, self.attention(x, segments, ctx / "weights"), self.attention_norm, ctx / "attention")
        return self._add(x, self.mlp(x, ctx), self.mlp_norm, ctx / "mlp")

    def _add(self, x: jax.Array, branch: jax.Array, norm: LayerNorm, ctx: Context) -> jax.Array:
        branch = dropout(ctx.constrain(branch, "batch seq embed"), self.dropout, ctx.noise)
        return ctx.constrain(norm(x + branch, ctx), "batch seq embed")


@module
class Stack:
    """Blocks whose weights are stacked along `layer` and scanned, so that depth costs no compile time."""

    blocks: Block

    @classmethod
    def init(cls, init: Init, make_block: Callable[[Init], Block], *, layers: int) -> Self:
        blocks = jax.vmap(lambda layer: make_block(init / layer))(jnp.arange(layers))
        return cls(map_params(lambda param: replace(param, dims=(LAYER, *param.dims)), blocks))

    def __call__(
        self, x: Float[Array, "batch seq embed"], segments: Segments, ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        def apply(x: jax.Array, layer: tuple[jax.Array, Block]) -> tuple[jax.Array, None]:
            number, block = layer
            return block(x, segments, ctx / number), None

        if ctx.remat != "none":
            apply = jax.checkpoint(apply, policy=_KEPT[ctx.remat], prevent_cse=False)
        blocks = map_params(lambda param: replace(param, dims=param.dims[1:]), self.blocks)
        return jax.lax.scan(apply, x, (jnp.arange(len(blocks.mlp_norm.scale.value)), blocks))[0]
