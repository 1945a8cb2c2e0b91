"""The Transformer block, and a stack of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import LAYER, map_params
from meshloom.nn.attention import Attention, Segments
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import LayerNorm

_SHALLOW = 6  # In a deeper stack, cutting off the last layer saves too little to pay for copying the rest.
_KEPT = {"dots": jax.checkpoint_policies.dots_saveable, "full": jax.checkpoint_policies.nothing_saveable}


@module
class Block:
    attention: Attention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm
    dropout: float = static()

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The output at the places `at` of each row, or at all of them."""
        source = x
        x, ids, noise = _pick((x, segments.ids, ctx.noise), at)
        ctx = replace(ctx, noise=noise)
        attended = self.attention(x, ids, source, segments, ctx / "weights")
        x = self._add(x, attended, self.attention_norm, ctx / "attention")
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
        self,
        x: Float[Array, "batch seq embed"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The output at the places `at` of each row, or at all of them."""

        def apply(x: jax.Array, layer: tuple[jax.Array, Block], at: jax.Array | None = None) -> jax.Array:
            number, block = layer
            return block(x, segments, ctx / number, at)

        if ctx.remat != "none":
            apply = jax.checkpoint(apply, policy=_KEPT[ctx.remat], prevent_cse=False)

        def scan(layers: tuple[jax.Array, Block]) -> jax.Array:
            return jax.lax.scan(lambda x, layer: (apply(x, layer), None), x, layers)[0]

        depth = len(self.blocks.mlp_norm.scale.value)
        layers = (
            jnp.arange(depth),
            map_params(lambda param: replace(param, dims=param.dims[1:]), self.blocks),
        )
        if at is None or not 1 < depth <= _SHALLOW:
            return ctx.constrain(_pick(scan(layers), at), "batch n embed")
        # No later layer reads the last one's other places, so it leaves them out.
        return apply(scan(jax.tree.map(lambda a: a[:-1], layers)), jax.tree.map(lambda a: a[-1], layers), at)


def _pick(tree: Any, at: jax.Array | None) -> Any:
    return tree if at is None else jax.tree.map(lambda x: jax.vmap(lambda row, i: row[i])(x, at), tree)
