"""One optimizer step, as a pure function: the gradient over its microbatches, and then the update."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast
from meshloom.mesh.pipeline import merge_microbatches
from meshloom.mesh.placement import constrain_stored, for_loss, has_pipeline
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.training.coupled import CoupledLoss, first_pass, with_model
from meshloom.training.guard import Guard, in_ranges
from meshloom.training.metrics import LossFunction, Metrics, compute_metrics, loss_terms, minimised
from meshloom.training.replicas import per_replica
from meshloom.training.row_by_row import sum_over_rows
from meshloom.training.state import State
from meshloom.training.update import StepOutput, apply_if_finite, are_finite, propose, squared_norms


class Differentiated(NamedTuple):
    """What a step takes the gradient of, for which weights, and by how much it scales that."""

    weights: Any
    loss: LossFunction
    ctx: Context
    scale: jax.Array

    @classmethod
    def at(cls, state: State, loss: LossFunction, ctx: Context, guard: Guard) -> "Differentiated":
        def whole_model(weights: Any) -> Any:
            return state.frozen.annotate_stacks(state.frozen.merged(state.model, weights))

        return cls(
            weights=cast(state.frozen.trainable(state.model), jnp.float32),
            loss=with_model(loss, whole_model),
            ctx=replace(ctx, step_bits=mix(state.seed, state.step)),
            scale=jnp.where(in_ranges(state.step + 1, guard.inject_nan), jnp.nan, guard.scale(state.health)),
        )


def take_step(
    state: State,
    batch: Any,
    *,
    loss: LossFunction,
    ctx: Context,
    guard: Guard,
    row_widths: Sequence[int] = (),
) -> tuple[State, StepOutput]:
    """`batch` is a pytree of arrays that start with [microbatches, rows]."""
    weights, loss, ctx, scale = Differentiated.at(state, loss, ctx, guard)
    grads, metrics = gradient(weights, batch, loss=loss, ctx=ctx, scale=scale, row_widths=row_widths)
    with jax.named_scope("update"):
        squares = squared_norms(grads, state.health, guard=guard)
        candidate = propose(state, grads, squares, guard=guard)
        finite_weights = are_finite(candidate, guard=guard)
        return apply_if_finite(state, candidate, metrics, squares, finite_weights, guard=guard)


def gradient(
    model: Any,
    batch: Any,
    *,
    loss: LossFunction,
    ctx: Context,
    scale: jax.Array | float = 1.0,
    row_widths: Sequence[int] = (),
) -> tuple[Any, Metrics]:
    """The gradient of `scale` times the whole batch's loss, and the batch's metrics."""
    microbatches = len(jax.tree.leaves(batch)[0])
    if isinstance(loss, CoupledLoss) and microbatches > 1 and not has_pipeline(ctx.layout):
        linearised, metrics = first_pass(loss, model, batch, ctx, row_widths)
        grads, _ = gradient(model, batch, loss=linearised, ctx=ctx, scale=scale, row_widths=row_widths)
        return grads, metrics

    weights = _sum_microbatches(jax.vmap(lambda each: loss_weights(model, each, loss=loss, ctx=ctx))(batch))

    def microbatch_gradient(layout: Layout, microbatch: Any) -> tuple[Any, Metrics]:
        inside = replace(ctx, layout=layout)
        return share_of_gradient(model, microbatch, weights, loss=loss, ctx=inside, scale=scale)

    def accumulate(layout: Layout, batch: Any) -> tuple[Any, Metrics]:
        def add(total: Any, microbatch: Any) -> tuple[Any, Metrics]:
            grads, metrics = microbatch_gradient(layout, microbatch)
            return optax.tree.add(total, grads), metrics

        grads, metrics = jax.lax.scan(add, constrain_stored(layout, optax.tree.zeros_like(model)), batch)
        return grads, _sum_microbatches(metrics)

    def pipelined(layout: Layout, batch: Any) -> tuple[Any, Metrics]:
        """The model gets all microbatches together, and its stack cuts them apart again."""
        return microbatch_gradient(
            layout, jax.tree.map(lambda x: merge_microbatches(x, layout.batch_shards), batch)
        )

    if row_widths:
        return sum_over_rows(functools.partial(microbatch_gradient, ctx.layout), batch, row_widths)
    if has_pipeline(ctx.layout):
        ctx = replace(ctx, microbatches=microbatches)
        if isinstance(loss, CoupledLoss):  # It must see the rows of all replicas.
            return pipelined(ctx.layout, batch)
        return per_replica(pipelined, batch, ctx.layout, model)
    if microbatches == 1:
        return microbatch_gradient(ctx.layout, jax.tree.map(lambda x: x[0], batch))
    return per_replica(accumulate, batch, ctx.layout, model)


def loss_weights(model: Any, microbatch: Any, *, loss: LossFunction, ctx: Context) -> dict[str, jax.Array]:
    """Of each term. Nothing else is used, so the compiler drops the model and keeps a few sums."""
    metrics = compute_metrics(loss, for_loss(ctx.layout, model), microbatch, ctx)
    return {name: term.weight for name, term in loss_terms(metrics).items()}


def share_of_gradient(
    model: Any,
    microbatch: Any,
    weights: Mapping[str, jax.Array],
    *,
    loss: LossFunction,
    ctx: Context,
    scale: jax.Array | float,
) -> tuple[Any, Metrics]:
    """A microbatch's, given each term's weight over the whole batch."""

    def share_of_loss(model: Any) -> tuple[jax.Array, Metrics]:
        metrics = compute_metrics(loss, for_loss(ctx.layout, model), microbatch, ctx)
        return scale * minimised(metrics, weights), metrics

    with ctx.precision():
        grads, metrics = jax.grad(share_of_loss, has_aux=True)(model)
    return constrain_stored(ctx.layout, grads), metrics


def _sum_microbatches(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(axis=0), tree)
