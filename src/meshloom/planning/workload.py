"""What a job's step is made of, as numbers from which its cost on any layout follows."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp

from meshloom.jobs.task_job import Job
from meshloom.mesh.layout import Layout, OneDevice
from meshloom.mesh.param import LAYER, VOCAB, Param, named_params
from meshloom.mesh.placement import as_params
from meshloom.models.encoder_decoder import EncoderDecoder
from meshloom.nn.block import Encoded, Stack
from meshloom.nn.context import Context, Remat
from meshloom.nn.segments import Segments
from meshloom.planning.sketch import Sketch

_LENGTH = 127
_SOURCE = 113  # Unlike any other size, so that a traced array's shape says what it is.


class Kept(NamedTuple):
    """Bytes that a layer keeps for the backward pass, for each token."""

    whole: float
    by_tensor: float
    """Those that `tensor` splits."""
    of_source: float
    """And those, split too, that it keeps for each token of the source."""


@dataclass(frozen=True)
class Tower:
    """A stack of layers, with the width of the rows that go through it."""

    depth: int
    length: int
    source: int
    """The length of what a decoder also attends to, or 0."""
    embed: int
    heads: int
    inner: int
    mlp: int
    ups: int
    """Matrices into the feed-forward."""
    weights: int
    """Numbers in one layer."""
    kept: Mapping[Remat, Kept]


@dataclass(frozen=True)
class Workload:
    rows: int
    towers: tuple[Tower, ...]
    places: int
    """Of each row, that the head reads."""
    vocab: int
    logits: str | None
    """Whether those over the vocabulary are "whole" or "chunked", if there are any."""
    itemsize: int
    params: Mapping[str, Param]
    """One of each shape."""
    weights: Mapping[tuple[str, ...], int]
    """Numbers, by the names of their dimensions."""
    state: Mapping[tuple[str, ...], int]
    """Bytes of the weights and the optimizer's state, likewise."""

    @classmethod
    def of(cls, work: Sketch | Job) -> Self:
        state = work.abstract_state()
        arrays = work.usual_batches()[-1].arrays
        model = state.model
        widths = {name: x.shape[2] for name, x in arrays.items()}
        tower = functools.partial(_tower, ctx=replace(work.ctx, layout=OneDevice()))
        if isinstance(model, EncoderDecoder):
            source = widths["tokens"]
            places = widths["target_tokens"]
            towers = [tower(model.encoder.stack, source, 0), tower(model.decoder.stack, places, source)]
        else:
            body = getattr(model, "body", None) or model.encoder
            towers = [tower(body.stack, widths["tokens"], 0)]
            places = widths["targets"]
        logits = {"masked-lm": "whole", "lm": "chunked", "seq2seq": "chunked"}.get(work.task.kind)
        weights = Counter[tuple[str, ...]]()
        held = Counter[tuple[str, ...]]()
        for param in named_params(model).values():
            weights[param.dims] += param.value.size
        for param in as_params(Layout(), state).values():
            held[param.dims] += param.value.size * param.value.dtype.itemsize
        return cls(
            rows=work.rows,
            towers=tuple(towers),
            places=places,
            vocab=next(p.sizes[VOCAB] for p in named_params(model).values() if VOCAB in p.dims),
            logits=logits,
            itemsize=jnp.dtype(work.ctx.dtype).itemsize,
            params=dict({(p.dims, p.shape): (path, p) for path, p in named_params(model).items()}.values()),
            weights=weights,
            state=held,
        )


def _tower(stack: Stack, length: int, source: int, *, ctx: Context) -> Tower:
    block = stack.blocks
    sizes = block.attention.query.weight.sizes
    mlp = block.mlp.up.weight.sizes["mlp"]
    return Tower(
        depth=sizes[LAYER],
        length=length,
        source=source,
        embed=sizes["embed"],
        heads=sizes["heads"],
        inner=sizes["heads"] * sizes["head"],
        mlp=mlp,
        ups=1 + (block.mlp.gated is not None),
        weights=sum(x.size for x in jax.tree.leaves(block)) // sizes[LAYER],
        kept={remat: _kept(stack, replace(ctx, remat=remat)) for remat in get_args(Remat)},
    )


def _kept(stack: Stack, ctx: Context) -> Kept:
    """Asked of JAX, so that it stays true as the block changes."""
    sizes = stack.blocks.attention.query.weight.sizes

    def backward(stack: Stack) -> Any:
        def inputs(length: int) -> tuple[jax.Array, Segments]:
            ids = jnp.zeros((1, length), jnp.int32)
            return jnp.zeros((1, length, sizes["embed"]), ctx.dtype), Segments(ids, ids)

        x, segments = inputs(_LENGTH)
        encoded = Encoded(*inputs(_SOURCE))
        training = replace(ctx, step_bits=jnp.uint32(0)).for_tokens(
            segments.ids.astype(jnp.uint32), segments.ids
        )

        def forward(stack: Stack, x: jax.Array, source: jax.Array) -> jax.Array:
            return stack(x, segments, training, encoded=replace(encoded, vectors=source))

        return jax.tree.leaves(jax.vjp(forward, stack, x, encoded.vectors)[1])

    three_layers = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape[1:]), x.dtype), stack)
    kept = [0.0, 0.0, 0.0]
    for x in jax.eval_shape(backward, three_layers):
        if x.shape[:1] == (3,) and (length := next((n for n in (_LENGTH, _SOURCE) if n in x.shape), None)):
            is_split = x.shape[-1] not in (sizes["embed"], 1, length)
            kept[2 if length == _SOURCE else is_split] += math.prod(x.shape[1:]) * x.dtype.itemsize / length
    return Kept(*kept)
