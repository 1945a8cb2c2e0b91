"""A model's blocks, with their weights stacked along `layer`: scanned, unrolled or pipelined."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import LAYER, map_params, named_params, with_params
from meshloom.mesh.pipeline import pipeline
from meshloom.nn.attention.spec import Bias
from meshloom.nn.block import Block, EncoderOutput
from meshloom.nn.context import Context, gather
from meshloom.nn.experts.statistics import RouterSums, Routing
from meshloom.nn.inputs import Segments
from meshloom.nn.lora import with_shared_a
from meshloom.nn.module import Init, module, static
from meshloom.nn.saving import PRODUCT, saved
from meshloom.nn.unpadding import pad, unpad, without_padding

_SHALLOW = 6  # In a deeper scan, cutting off the last layer saves too little to pay for copying the rest.
# JAX's own policy for dots would also keep attention's scores, which grow with the square of the length.
_REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.save_only_these_names(PRODUCT),
    "full": jax.checkpoint_policies.nothing_saveable,
}

Layers = tuple[jax.Array | int, Block | None]
"""Layers' numbers, from which their dropout and windows follow, and their blocks unless they share one."""
Output = tuple[jax.Array, RouterSums | None]


def trims_last_layer(
    depth: int, outputs: int, length: int, sequence_shards: int, *, unrolled: bool = False
) -> bool:
    """No later layer reads the last one's output, so it can leave out the positions that the task does."""
    return (unrolled or 1 < depth <= _SHALLOW) and 2 * outputs <= length and sequence_shards == 1


@module
class Stack:
    blocks: Block
    frozen: tuple[tuple[str, tuple[int, ...]], ...] = static(default=())
    """Paths in a block, each with the layers in which that weight needs no gradient."""

    @classmethod
    def init(cls, init: Init, make_block: Callable[[Init], Block], *, layers: int) -> Self:
        blocks = jax.vmap(lambda layer: make_block(init / layer))(jnp.arange(layers))
        return cls(map_params(lambda param: replace(param, dims=(LAYER, *param.dims)), blocks))

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        segments: Segments,
        ctx: Context,
        indices: Integer[Array, "batch n"] | None = None,
        *,
        bias: Bias | None = None,
        encoded: EncoderOutput | None = None,
    ) -> Float[Array, "batch n embed"]:
        """The output at some `indices` of each row, or at all of them."""
        layout = ctx.layout
        if layout.ways(LAYER) > 1:
            x, sums = self._pipelined(x, segments, ctx, bias, encoded)
        else:
            length = x.shape[1]
            segments = without_padding(segments, layout)
            unpadded = functools.partial(unpad, segments=segments)
            x = ctx.constrain(unpadded(x), "batch seq embed")
            if encoded:
                source = without_padding(encoded.segments, layout)
                noise = jax.tree.map(functools.partial(unpad, segments=source), encoded.noise)
                encoded = EncoderOutput(unpad(encoded.hidden, source), source, noise)
            trims = self._trims(indices, length, ctx)
            # A scan of all layers but one copies their weights. With remat or FSDP it stays all the same, or
            # XLA would keep what the backward pass is meant to compute or gather again.
            if trims and ctx.remat == "none" and layout.ways("embed", stored=True) == 1:
                ctx = replace(ctx, unroll=True)
            apply = self._layer_function(segments, ctx.map_noise(unpadded), bias, encoded)
            if trims:
                return self._with_last_layer_trimmed(apply, x, indices, ctx)
            if ctx.unroll:
                x, sums = _in_turn(apply, x, self._one_by_one(), join=jnp.stack)
            else:
                x, sums = _in_turn(functools.partial(_scan, apply), x, self._groups(), join=jnp.concatenate)
            x = pad(x, segments)
        if ctx.record_routing and sums:
            ctx.record_routing(Routing(sums, tokens=(segments.ids > 0).sum()))
        return ctx.constrain(gather(x, indices), "batch seq embed" if indices is None else "batch n embed")

    @property
    def depth(self) -> int:
        return len(self.blocks.mlp_norm.scale.value)

    def unstacked(self) -> list[Block]:
        return [block or self.blocks for _, block in _unstack(self._layers)]

    def _pipelined(
        self, x: jax.Array, segments: Segments, ctx: Context, bias: Bias | None, encoded: EncoderOutput | None
    ) -> Output:
        stages = ctx.layout.ways(LAYER)
        require(
            self.depth % stages == 0,
            f"The mesh has {stages} stages, which do not divide the {self.depth} layers. Change `stage`.",
        )

        def stage(layout: Layout, layers: Layers, x: jax.Array, per_token: Any) -> Output:
            segments, noise, encoded = per_token
            inside = replace(ctx, layout=layout, noise=noise)
            return _scan(self._layer_function(segments, inside, bias, encoded), x, layers)

        per_token = (segments, ctx.noise, encoded)
        return pipeline(stage, self._layers, x, per_token, layout=ctx.layout, microbatches=ctx.microbatches)

    def _layer_function(
        self, segments: Segments, ctx: Context, bias: Bias | None, encoded: EncoderOutput | None
    ) -> Callable[..., Output]:
        def apply(x: jax.Array, layer: Layers, indices: jax.Array | None = None) -> Output:
            number, own_block = layer
            block = own_block or self.blocks
            x = saved(x, ctx) if ctx.saves_memory else x  # It is kept in any case, and this decides how.
            return block(x, segments, ctx.in_layer(number), indices, bias=bias, encoded=encoded)

        def with_remat(function: Callable[..., Output]) -> Callable[..., Output]:
            if ctx.remat == "none":
                return function
            # Outside a scan, XLA would see that it has the recomputed values already, and keep them.
            return jax.checkpoint(function, policy=_REMAT_POLICIES[ctx.remat], prevent_cse=ctx.unroll)

        if ctx.kernel == "cudnn-dropout":  # Its seed is a constant, so the layer's number must not be traced.
            return lambda x, *others: with_remat(lambda x: apply(x, *others))(x)
        return jax.jit(with_remat(apply))  # Unrolled layers are then traced once.

    def _trims(self, indices: jax.Array | None, length: int, ctx: Context) -> bool:
        if indices is None or ctx.record_routing:  # The last router's losses count every token too.
            return False
        outputs = indices.shape[1]
        return trims_last_layer(self.depth, outputs, length, ctx.layout.ways("seq"), unrolled=ctx.unroll)

    def _with_last_layer_trimmed(
        self, apply: Callable[..., Output], x: jax.Array, indices: jax.Array | None, ctx: Context
    ) -> jax.Array:
        if ctx.unroll:
            *earlier, last = self._one_by_one()
            for layer in earlier:
                x, _ = apply(x, layer)
            return apply(x, last, indices)[0]
        *earlier, last = self._groups(self.depth - 1)
        for layers in earlier:
            x, _ = _scan(apply, x, layers)
        return apply(x, _unstack(last)[0], indices)[0]

    def _one_by_one(self) -> list[Layers]:
        blocks = (block for layers in self._groups() for _, block in _unstack(layers))
        return list(enumerate(blocks))

    def _groups(self, *boundaries: int) -> list[Layers]:
        """Runs of layers in which the same weights are frozen, cut at any further `boundaries`.

        A scan differentiates all its layers alike, so frozen ones save work only in a scan of their own.
        """
        frozen = [[path for path, layers in self.frozen if layer in layers] for layer in range(self.depth)]
        changes = [layer for layer in range(1, self.depth) if frozen[layer] != frozen[layer - 1]]
        groups = []
        for start, stop in itertools.pairwise(sorted({0, *changes, *boundaries, self.depth})):
            numbers, blocks = jax.tree.map(operator.itemgetter(slice(start, stop)), self._layers)
            params = named_params(blocks).items()
            constants = {path: jax.lax.stop_gradient(x) for path, x in params if path in frozen[start]}
            groups.append((numbers, with_params(blocks, constants)))
        return groups

    @property
    def _layers(self) -> Layers:
        """With the dimension names that one block has, as a scan will see them."""
        blocks = map_params(lambda param: replace(param, dims=param.dims[1:]), self.blocks)
        return jnp.arange(self.depth), with_shared_a(blocks)


@module
class SharedStack(Stack):
    """One block for all layers, as in ALBERT. Its weights have no `layer`, so each stage holds them."""

    layers: int = static(default=1)

    @classmethod
    def init(cls, init: Init, make_block: Callable[[Init], Block], *, layers: int) -> Self:
        return cls(make_block(init), layers=layers)

    @property
    def depth(self) -> int:
        return self.layers

    @property
    def _layers(self) -> Layers:
        return jnp.arange(self.depth), None


def _in_turn(
    apply: Callable[..., Output], x: jax.Array, parts: list[Layers], *, join: Callable[..., jax.Array]
) -> Output:
    by_part = []
    for layers in parts:
        x, sums = apply(x, layers)
        by_part.append(sums)
    return x, jax.tree.map(lambda *each: join(each), *by_part)


def _scan(apply: Callable[..., Output], x: jax.Array, layers: Layers) -> Output:
    """So that depth costs no compile time."""
    return jax.lax.scan(apply, x, layers)


def _unstack(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
