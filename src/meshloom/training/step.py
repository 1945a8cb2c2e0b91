"""One optimizer step, as a pure function: microbatches, gradient, clipping, the finite check, the update."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.layout import Layout
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.nn.module import module
from meshloom.training.metrics import LossFunction, Metrics, loss_terms, measure, precision_of
from meshloom.training.state import State


@module
class Outcome:
    metrics: Metrics
    grad_norm: jax.Array
    learning_rate: jax.Array | None
    skipped: jax.Array


def take_step(
    state: State, batch: Any, *, loss: LossFunction, ctx: Context, clip: float | None
) -> tuple[State, Outcome]:
    """`batch` is a pytree of arrays that start with [passes, rows]."""
    ctx = replace(ctx, step_bits=mix(state.seed, state.step))
    grads, metrics = gradient(state.model, batch, loss=loss, ctx=ctx)
    norm = optax.tree.norm(grads)
    if clip is not None:
        grads = optax.tree.scale(clip / jnp.maximum(norm, clip), grads)

    # The schedule is given the step. The optimizer's own count stands still when a step is skipped.
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, optimizer_state = optimizer.update(grads, state.optimizer_state, state.model, step=state.step)
    model = optax.apply_updates(state.model, updates)

    # A finite gradient can still overflow in the optimizer, so the result is checked as well.
    totals = [term.total for term in loss_terms(metrics).values()]
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((norm, totals, model))]).all()
    kept = optax.tree.where(finite, (model, optimizer_state), (state.model, state.optimizer_state))
    rates = optax.tree.get_all_with_path(
        optimizer_state, "learning_rate", lambda _, x: isinstance(x, jax.Array)
    )
    return (
        replace(state, step=state.step + 1, model=kept[0], optimizer_state=kept[1]),
        Outcome(metrics, grad_norm=norm, learning_rate=rates[0][1] if rates else None, skipped=~finite),
    )


def gradient(model: Any, batch: Any, *, loss: LossFunction, ctx: Context) -> tuple[Any, Metrics]:
    """The gradient of the whole batch's loss, and the batch's metrics."""

    def weights_in(microbatch: Any) -> dict[str, jax.Array]:
        # Nothing else is used, so the compiler drops the model and keeps a few sums over the batch.
        return {name: term.weight for name, term in loss_terms(measure(loss, model, microbatch, ctx)).items()}

    weights = _sum_passes(jax.lax.map(weights_in, batch))

    def one_pass(layout: Layout, microbatch: Any) -> tuple[Any, Metrics]:
        def share_of_loss(model: Any) -> tuple[jax.Array, Metrics]:
            metrics = measure(loss, model, microbatch, replace(ctx, layout=layout))
            terms = loss_terms(metrics)
            shares = [
                terms[name].total / jnp.where(weight > 0, weight, 1) for name, weight in weights.items()
            ]
            return jnp.stack(shares).sum(), metrics

        with precision_of(ctx):
            grads, metrics = jax.grad(share_of_loss, has_aux=True)(model)
        return layout.constrain_stored(grads), metrics

    def accumulate(layout: Layout, batch: Any) -> tuple[Any, Metrics]:
        def add(total: Any, microbatch: Any) -> tuple[Any, Metrics]:
            grads, metrics = one_pass(layout, microbatch)
            return optax.tree.add(total, grads), metrics

        grads, metrics = jax.lax.scan(add, layout.constrain_stored(optax.tree.zeros_like(model)), batch)
        return grads, _sum_passes(metrics)

    if len(jax.tree.leaves(batch)[0]) == 1:
        return one_pass(ctx.layout, jax.tree.map(lambda x: x[0], batch))
    return ctx.layout.per_replica(accumulate, batch)


def _sum_passes(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(axis=0), tree)
