"""What a job's step is made of, as numbers from which its cost on any layout follows."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp

from meshloom.jobs.task_job import TaskJob
from meshloom.mesh.layout import Layout, OneDevice
from meshloom.mesh.param import LAYER, VOCAB, Param, named_params
from meshloom.mesh.placement import as_params
from meshloom.nn.block import EncoderOutput
from meshloom.nn.context import Context, Remat
from meshloom.nn.dropout import Noise
from meshloom.nn.inputs import Segments
from meshloom.nn.stack import Stack
from meshloom.planning.sketch import Sketch, token_widths
from meshloom.tasks.registry import TASKS

# Unlike any other size, so that a traced array's shape says what it is.
_LENGTH = 127
_SOURCE = 113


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
    outputs: int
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
    def of(cls, step: Sketch | TaskJob) -> Self:
        state = step.abstract_state()
        model = state.model
        batch = step.usual_batches()[-1].arrays
        ctx = replace(step.ctx, layout=OneDevice())
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Stack))
        stacks = [node for node in nodes if isinstance(node, Stack)]
        widths = token_widths(batch)
        source_widths = [0, *widths]  # A second stack also attends to the first one's tokens.
        towers = [_tower(*each, ctx=ctx) for each in zip(stacks, widths, source_widths, strict=False)]
        logits = {"masked-lm": "whole", "lm": "chunked", "seq2seq": "chunked"}.get(
            TASKS[step.config.recipe].head
        )
        weights = Counter[tuple[str, ...]]()
        held = Counter[tuple[str, ...]]()
        for param in named_params(model).values():
            weights[param.dims] += param.value.size
        for param in as_params(Layout(), state).values():
            held[param.dims] += param.value.size * param.value.dtype.itemsize
        return cls(
            rows=step.rows if isinstance(step, Sketch) else _most_rows(step),
            towers=tuple(towers),
            outputs=batch.labels.shape[-1],
            vocab=next(p.sizes[VOCAB] for p in named_params(model).values() if VOCAB in p.dims),
            logits=logits,
            itemsize=jnp.dtype(step.ctx.dtype).itemsize,
            params=dict({(p.dims, p.shape): (path, p) for path, p in named_params(model).items()}.values()),
            weights=weights,
            state=held,
        )


def _most_rows(job: TaskJob) -> int:
    """That any of the first steps fills."""
    return max(job.batches.plan(step)[1].rows for step in range(min(job.steps, 64)))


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
        ups=2 if block.mlp.gate else 1,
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
        encoded = EncoderOutput(*inputs(_SOURCE))
        noise = Noise(segments.ids.astype(jnp.uint32))
        training = replace(ctx, step_bits=jnp.uint32(0), noise=noise)

        def forward(stack: Stack, x: jax.Array, source: jax.Array) -> jax.Array:
            return stack(x, segments, training, encoded=replace(encoded, hidden=source))

        return jax.tree.leaves(jax.vjp(forward, stack, x, encoded.hidden)[1])

    three_layers = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape[1:]), x.dtype), stack)
    kept = [0.0, 0.0, 0.0]
    for x in jax.eval_shape(backward, three_layers):
        if x.shape[:1] == (3,) and (length := next((n for n in (_LENGTH, _SOURCE) if n in x.shape), None)):
            is_split = x.shape[-1] not in (sizes["embed"], 1, length)
            kept[2 if length == _SOURCE else is_split] += math.prod(x.shape[1:]) * x.dtype.itemsize / length
    return Kept(*kept)
