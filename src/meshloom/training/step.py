"""One optimizer step, as a pure function: microbatches, gradient, clipping, the finite check, the update."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast
from meshloom.mesh.pipeline import merge_microbatches
from meshloom.mesh.placement import constrain_stored, for_loss, has_pipeline
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.nn.module import module
from meshloom.training.coupled import CoupledLoss, first_pass, with_model
from meshloom.training.guard import Guard, Health, in_ranges
from meshloom.training.metrics import LossFunction, Metrics, compute_metrics, loss_terms
from meshloom.training.replicas import per_replica
from meshloom.training.row_by_row import sum_over_rows
from meshloom.training.state import State


@module
class StepOutput:
    metrics: Metrics
    grad_norm: jax.Array
    learning_rate: jax.Array | None
    skipped: jax.Array
    health: Health
    finite: jax.Array
    """For each weight: whether its gradient was finite, and whether its new value was."""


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
    ctx = replace(ctx, step_bits=mix(state.seed, state.step))
    scale = guard.scale(state.health)
    weights = cast(state.frozen.trainable(state.model), jnp.float32)

    def whole_model(weights: Any) -> Any:
        return state.frozen.annotate_stacks(state.frozen.merged(state.model, weights))

    scale_or_nan = jnp.where(in_ranges(state.step + 1, guard.inject_nan), jnp.nan, scale)
    grads, metrics = gradient(
        weights, batch, loss=with_model(loss, whole_model), ctx=ctx, scale=scale_or_nan, row_widths=row_widths
    )
    with jax.named_scope("update"):
        return _update(state, grads, metrics, scale=scale, guard=guard)


def _update(
    state: State, grads: Any, metrics: Metrics, *, scale: jax.Array, guard: Guard
) -> tuple[State, StepOutput]:
    number = state.step + 1
    trainable = state.frozen.trainable(state.model)
    weights = cast(trainable, jnp.float32)
    squares = jnp.stack([jnp.square(grad / scale).sum() for grad in jax.tree.leaves(grads)])
    norm = jnp.sqrt(squares.sum())
    clipping = 1 if guard.clip is None else guard.clip / jnp.maximum(norm, guard.clip)
    grads = optax.tree.scale(clipping / scale, grads)

    # The schedule is given the step. The optimizer's own count stands still when a step is skipped.
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, optimizer_state = optimizer.update(grads, state.optimizer_state, weights, step=state.step)
    updated = optax.tree.cast_like(optax.apply_updates(weights, updates), trainable)

    weights_finite = [jnp.isfinite(x).all() if guard.may_overflow else True for x in jax.tree.leaves(updated)]
    finite = jnp.stack([jnp.isfinite(squares), jnp.array(weights_finite)])
    totals = jnp.stack([norm, *(term.total for term in loss_terms(metrics).values())])
    all_finite = finite.all() & jnp.isfinite(totals).all()
    enabled = (number > 0) & ~in_ranges(number, guard.skip)  # Number 0 is a dry run.
    applied = all_finite & enabled
    learning_rate = _learning_rate(optimizer_state)
    trainable, optimizer_state = optax.tree.where(
        applied, (updated, optimizer_state), (trainable, state.optimizer_state)
    )
    model = state.frozen.merged(state.model, trainable)
    health = guard.advance(state.health, finite=all_finite, enabled=enabled)
    state = replace(state, step=number, model=model, optimizer_state=optimizer_state, health=health)
    return state, StepOutput(metrics, norm, learning_rate, skipped=~applied, health=health, finite=finite)


def _learning_rate(optimizer_state: Any) -> jax.Array | None:
    def is_array(path: Any, value: Any) -> bool:
        return isinstance(value, jax.Array)

    found = optax.tree.get_all_with_path(optimizer_state, "learning_rate", is_array)
    return next((rate for _, rate in found), None)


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
        linearised, metrics = first_pass(loss, model, batch, ctx)
        grads, _ = gradient(model, batch, loss=linearised, ctx=ctx, scale=scale, row_widths=row_widths)
        return grads, metrics

    def loss_weights(microbatch: Any) -> dict[str, jax.Array]:
        # Nothing else is used, so the compiler drops the model and keeps a few sums over the batch.
        metrics = compute_metrics(loss, for_loss(ctx.layout, model), microbatch, ctx)
        return {name: term.weight for name, term in loss_terms(metrics).items()}

    weights = _sum_microbatches(jax.vmap(loss_weights)(batch))

    def microbatch_gradient(layout: Layout, microbatch: Any) -> tuple[Any, Metrics]:
        def share_of_loss(model: Any) -> tuple[jax.Array, Metrics]:
            metrics = compute_metrics(loss, for_loss(layout, model), microbatch, replace(ctx, layout=layout))
            terms = loss_terms(metrics)
            shares = [
                terms[name].total / jnp.where(weight > 0, weight, 1) for name, weight in weights.items()
            ]
            return scale * jnp.stack(shares).sum(), metrics

        with ctx.precision():
            grads, metrics = jax.grad(share_of_loss, has_aux=True)(model)
        return constrain_stored(layout, grads), metrics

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


def _sum_microbatches(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(axis=0), tree)
