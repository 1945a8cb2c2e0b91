"""What a job's step is made of, as numbers from which its cost on any layout follows."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp

from meshloom.jobs.task_job import TaskJob
from meshloom.mesh.layout import Layout, OneDevice
from meshloom.mesh.param import EXPERT, KV_HEADS, LAYER, VOCAB, Param, named_params
from meshloom.mesh.placement import as_params
from meshloom.nn.block import EncoderOutput
from meshloom.nn.context import Context, Remat
from meshloom.nn.dropout import Noise
from meshloom.nn.experts.layer import Experts
from meshloom.nn.inputs import Segments
from meshloom.nn.stack import SharedStack, Stack
from meshloom.planning.sketch import Sketch, token_widths
from meshloom.tasks.registry import TASKS

# Unlike any other size, so that a traced array's shape says what it is.
_LENGTH = 127
_SOURCE = 113
_LOGITS = {"masked-lm": "whole", "lm": "chunked", "seq2seq": "chunked"}


class Saved(NamedTuple):
    """Bytes that a layer saves for the backward pass, for each token."""

    whole: float
    by_tensor: float
    """Those that `tensor` splits."""
    of_source: float
    """And those, split too, that it saves for each token of the source."""


@dataclass(frozen=True)
class StackShape:
    """A stack of layers, with the width of the rows that go through it."""

    depth: int
    length: int
    source: int
    """The length of what a decoder also attends to, or 0."""
    embed: int
    heads: int
    kv_heads: int
    head: int
    mlp: int
    mlp_inputs: int
    """Matrices into the feed-forward."""
    weights: int
    """Numbers in one layer, apart from its experts."""
    experts: int
    """In each layer, or 0."""
    active: int
    """How many feed-forwards, each as wide as `mlp`, a token goes through."""
    saved: Mapping[Remat, Saved]

    @property
    def expert_weights(self) -> int:
        """Numbers in all of a layer's experts."""
        return self.experts * (self.mlp_inputs + 1) * self.embed * self.mlp


@dataclass(frozen=True)
class Workload:
    rows: int
    stacks: tuple[StackShape, ...]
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
    trained: Mapping[tuple[str, ...], int]
    """Those of them that are not frozen."""
    state: Mapping[tuple[str, ...], int]
    """Bytes of the weights and the optimizer's state, likewise."""
    trades_layers: bool
    """Whether the update needs each layer of a stacked weight whole, as Muon's does."""
    balances_load: bool
    """Whether the loss needs the routes of the whole batch, which microbatches get from a first pass."""

    @classmethod
    def of(cls, step: Sketch | TaskJob) -> Self:
        state = step.abstract_state()
        model = state.model
        batch = step.usual_batches()[-1].arrays
        ctx = replace(step.ctx, layout=OneDevice(), unroll=False)  # `_saved` reads what a scan stacks.
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Stack))
        stacks = [node for node in nodes if isinstance(node, Stack)]
        widths = token_widths(batch)
        widths += widths[-1:] * (len(stacks) - len(widths))  # BART's classifier gives both stacks its text.
        source_widths = [0, *widths]  # A second stack also attends to the first one's tokens.
        shapes = [_shape_of(*each, ctx=ctx) for each in zip(stacks, widths, source_widths, strict=False)]
        one_of_each = {(each.dims, each.shape): (path, each) for path, each in named_params(model).items()}
        for stack in stacks:  # Stages must divide its layers, even where those share their weights.
            layers = Param(jnp.zeros(stack.depth), (LAYER,))
            one_of_each.setdefault((layers.dims, layers.shape), ("layers", layers))
        weights = _count(model)
        state_bytes = Counter[tuple[str, ...]]()
        for param in as_params(Layout(), state).values():
            state_bytes[param.dims] += param.value.size * param.value.dtype.itemsize
        return cls(
            rows=step.rows if isinstance(step, Sketch) else _most_rows(step),
            stacks=tuple(shapes),
            outputs=batch.labels.shape[-1],
            vocab=next(p.sizes[VOCAB] for p in named_params(model).values() if VOCAB in p.dims),
            logits=_LOGITS.get(TASKS[step.config.recipe].head),
            itemsize=jnp.dtype(step.ctx.dtype).itemsize,
            params=dict(one_of_each.values()),
            weights=weights,
            trained=_count(jax.eval_shape(state.frozen.trainable, model)),
            state=state_bytes,
            trades_layers=step.config.optimizer.name == "muon" and any(LAYER in dims for dims in weights),
            balances_load=bool(step.config.model.experts and step.config.model.balance_loss),
        )

    @functools.cached_property
    def trained_share(self) -> float:
        """Of the weights outside the tables of embeddings and the experts."""
        return self._trained_share(lambda dims: VOCAB not in dims and EXPERT not in dims)

    @functools.cached_property
    def trained_share_of_experts(self) -> float:
        return self._trained_share(lambda dims: EXPERT in dims)

    def _trained_share(self, counts: Callable[[tuple[str, ...]], bool]) -> float:
        trained, every = (
            sum(n for dims, n in x.items() if counts(dims)) for x in (self.trained, self.weights)
        )
        return trained / max(every, 1)

    @property
    def trains_tables(self) -> bool:
        return (VOCAB, "embed") in self.trained


def _count(tree: Any) -> Counter[tuple[str, ...]]:
    counts = Counter[tuple[str, ...]]()
    for param in named_params(tree).values():
        counts[param.dims] += param.value.size
    return counts


def _most_rows(job: TaskJob) -> int:
    """That any of the first steps fills."""
    return max(job.batches.plan(step)[1].rows for step in range(min(job.steps, 64)))


def _shape_of(stack: Stack, length: int, source: int, *, ctx: Context) -> StackShape:
    block = stack.blocks
    sizes = block.attention.query.weight.sizes
    mlp = block.mlp
    up = mlp.up if isinstance(mlp, Experts) else mlp.up.weight
    dense = [param for param in named_params(block).values() if EXPERT not in param.dims]
    return StackShape(
        depth=stack.depth,
        length=length,
        source=source,
        embed=sizes["embed"],
        heads=sizes["heads"],
        kv_heads=block.attention.key.weight.sizes.get(KV_HEADS, sizes["heads"]),
        head=sizes["head"],
        mlp=up.sizes["mlp"],
        mlp_inputs=2 if mlp.gate else 1,
        weights=sum(param.value.size for param in dense) // sizes.get(LAYER, 1),
        experts=up.sizes.get(EXPERT, 0),
        active=mlp.active if isinstance(mlp, Experts) else 1,
        saved={remat: _saved(stack, replace(ctx, remat=remat)) for remat in get_args(Remat)},
    )


def _with_three_layers(stack: Stack) -> Stack:
    if isinstance(stack, SharedStack):
        return replace(stack, layers=3)
    return Stack(jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape[1:]), x.dtype), stack.blocks))


def _saved(stack: Stack, ctx: Context) -> Saved:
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

    whole = 0.0
    by_tensor = 0.0
    of_source = 0.0
    for x in jax.eval_shape(backward, _with_three_layers(stack)):
        if x.shape[:1] != (3,):  # It is not saved for each layer.
            continue
        size = math.prod(x.shape[1:]) * x.dtype.itemsize
        if _LENGTH in x.shape and x.shape[-1] in (sizes["embed"], 1, _LENGTH):
            whole += size / _LENGTH
        elif _LENGTH in x.shape:
            by_tensor += size / _LENGTH
        elif _SOURCE in x.shape:
            of_source += size / _SOURCE
    return Saved(whole, by_tensor, of_source)
