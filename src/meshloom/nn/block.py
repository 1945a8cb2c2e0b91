"""The Transformer block, and a stack of them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import LAYER, map_params
from meshloom.mesh.pipeline import pipeline
from meshloom.nn.attention import Attention, KeyValues
from meshloom.nn.blockwise import Bias
from meshloom.nn.context import Context, pick
from meshloom.nn.dropout import dropout
from meshloom.nn.linear import PRODUCT
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import Norm
from meshloom.nn.segments import Segments

_SHALLOW = 6  # In a deeper stack, cutting off the last layer saves too little to pay for copying the rest.
# JAX's own policy for dots would also keep attention's scores, which grow with the square of the length.
_KEPT = {
    "dots": jax.checkpoint_policies.save_only_these_names(PRODUCT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


@module
class Source:
    """What a decoder's block attends to besides its own tokens. Equal segment ids make a pair."""

    memory: KeyValues
    segments: Segments


@module
class Encoded:
    vectors: Float[Array, "batch source embed"]
    segments: Segments


@module
class Block:
    attention: Attention
    attention_norm: Norm
    cross: Attention | None
    cross_norm: Norm | None
    mlp: Mlp
    mlp_norm: Norm
    dropouts: tuple[float, float] = static()
    """On the attention's output, and on the feed-forward's."""
    norm_first: bool = static()
    """Whether a norm comes at the start of its branch, as in GPT-2, or after the sum, as in BERT."""

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
        *,
        bias: Bias | None = None,
        encoded: Encoded | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The output at the places `at` of each row, or at all of them."""
        entered = self._enter(x, self.attention_norm, ctx)
        memory = self.attention.remember(entered, ctx)
        x, entered, asking = pick((x, entered, segments), at)
        ctx = ctx.at(at)
        attended = self.attention(entered, asking, memory, segments, ctx / "weights", bias)
        return self._finish(x, attended, asking, self.source(encoded, ctx), ctx)

    def source(self, encoded: Encoded | None, ctx: Context) -> Source | None:
        if self.cross is None or encoded is None:
            return None
        return Source(self.cross.remember(encoded.vectors, ctx), encoded.segments)

    def decode(
        self,
        x: Float[Array, "batch n embed"],
        asking: Segments,
        cache: KeyValues,
        held: Segments,
        ctx: Context,
        *,
        index: Integer[Array, ""] | int,
        bias: Bias | None = None,
        source: Source | None = None,
    ) -> tuple[Float[Array, "batch n embed"], KeyValues]:
        """The output for new tokens, and the cache with them written at `index`."""

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            written = jax.lax.dynamic_update_slice_in_dim(old, new, index, axis=2)
            return ctx.constrain(written, "batch heads seq head")

        entered = self._enter(x, self.attention_norm, ctx)
        cache = jax.tree.map(write, cache, self.attention.remember(entered, ctx))
        return self._finish(
            x, self.attention(entered, asking, cache, held, ctx, bias), asking, source, ctx
        ), cache

    def _finish(
        self, x: jax.Array, attended: jax.Array, asking: Segments, source: Source | None, ctx: Context
    ) -> jax.Array:
        x = self._add(x, attended, self.attention_norm, self.dropouts[0], ctx / "attention")
        if self.cross and self.cross_norm and source:
            entered = self._enter(x, self.cross_norm, ctx)
            attended = self.cross(entered, asking, source.memory, source.segments, ctx / "cross weights")
            x = self._add(x, attended, self.cross_norm, self.dropouts[0], ctx / "cross")
        branch = self.mlp(self._enter(x, self.mlp_norm, ctx), ctx / "hidden")
        return self._add(x, branch, self.mlp_norm, self.dropouts[1], ctx / "mlp")

    def _enter(self, x: jax.Array, norm: Norm, ctx: Context) -> jax.Array:
        return norm(x, ctx) if self.norm_first else x

    def _add(self, x: jax.Array, branch: jax.Array, norm: Norm, rate: float, ctx: Context) -> jax.Array:
        x += dropout(ctx.constrain(branch, "batch seq embed"), rate, ctx.noise)
        return ctx.constrain(x if self.norm_first else norm(x, ctx), "batch seq embed")


Layers = tuple[jax.Array, Block]
"""Blocks with their numbers."""


def trims_last_layer(depth: int, places: int, length: int, length_ways: int) -> bool:
    """No later layer reads the last one's output, so it can leave out the places that the task does not."""
    return 1 < depth <= _SHALLOW and 2 * places <= length and length_ways == 1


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
        *,
        bias: Bias | None = None,
        encoded: Encoded | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The output at the places `at` of each row, or at all of them."""
        layers = (jnp.arange(self.depth), self._unnamed)
        layout = ctx.layout

        def stage(layout: Layout, layers: Layers, x: jax.Array, beside: Any, at: Any = None) -> jax.Array:
            segments, noise, encoded = beside
            inside = replace(ctx, layout=layout, noise=noise)

            def apply(x: jax.Array, layer: Layers, at: jax.Array | None = None) -> jax.Array:
                number, block = layer
                return block(x, segments, inside / number, at, bias=bias, encoded=encoded)

            if ctx.remat != "none":
                apply = jax.checkpoint(apply, policy=_KEPT[ctx.remat], prevent_cse=False)
            # A scan of all layers but one copies their weights. But without it, XLA would keep whatever the
            # backward pass is meant to compute or gather again.
            if at is not None and ctx.remat == "none" and layout.ways("embed", stored=True) == 1:
                *first, last = _unstack(layers)
                apply = jax.jit(apply)
                return apply(functools.reduce(apply, first, x), last, at)
            scanned = layers if at is None else jax.tree.map(lambda a: a[:-1], layers)
            x, _ = jax.lax.scan(lambda x, layer: (apply(x, layer), None), x, scanned)
            return x if at is None else apply(x, jax.tree.map(lambda a: a[-1], layers), at)

        beside = (segments, ctx.noise, encoded)
        if layout.ways(LAYER) > 1:
            x = pipeline(stage, layers, x, beside, layout=layout, microbatches=ctx.microbatches)
        elif at is not None and trims_last_layer(self.depth, at.shape[1], x.shape[1], layout.ways("seq")):
            return stage(layout, layers, x, beside, at)
        else:
            x = stage(layout, layers, x, beside)
        return ctx.constrain(pick(x, at), "batch seq embed" if at is None else "batch n embed")

    @property
    def depth(self) -> int:
        return len(self.blocks.mlp_norm.scale.value)

    def unstacked(self) -> list[Block]:
        return _unstack(self._unnamed)

    @property
    def _unnamed(self) -> Block:
        """The blocks, with the dimension names that one of them has."""
        return map_params(lambda param: replace(param, dims=param.dims[1:]), self.blocks)


def _unstack(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
