"""A loss that couples a step's examples, such as one with in-batch negatives, in two passes.

The first pass gathers what the examples share, and keeps no activations. The loss's gradient for that is then
known, and the second pass takes it back through the model a microbatch at a time (Gao et al., 2021).
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.layout import Layout
from meshloom.nn.context import Context
from meshloom.training.metrics import Loss, LossFunction, Metrics, compute_metrics, loss_terms, minimised
from meshloom.training.replicas import per_replica
from meshloom.training.row_by_row import sum_over_rows

Gathered = tuple[Any, Any]
"""Pytrees of values from the model, and of facts that need no gradient. Both add up over microbatches."""


@dataclass(frozen=True)
class CoupledLoss:
    gather: Callable[[Any, Any, Context], Gathered]
    """Takes the model, a microbatch and the context."""
    of_whole_batch: Callable[[Any, Any, Context], Metrics]

    def __call__(self, model: Any, batch: Any, ctx: Context) -> Metrics:
        """In one pass, for a batch that is whole."""
        return self.of_whole_batch(*self.gather(model, batch, ctx), ctx)


def as_coupled(loss: LossFunction) -> CoupledLoss:
    """Any loss in that form, to join one that couples examples."""
    if isinstance(loss, CoupledLoss):
        return loss

    def gather(model: Any, batch: Any, ctx: Context) -> Gathered:
        metrics = compute_metrics(loss, model, batch, ctx)
        return {name: term.total for name, term in loss_terms(metrics).items()}, metrics

    def of_whole_batch(totals: Any, metrics: Any, ctx: Context) -> Metrics:
        return metrics | {name: replace(metrics[name], total=total) for name, total in totals.items()}

    return CoupledLoss(gather, of_whole_batch)


def with_model(loss: LossFunction, make_model: Callable[[Any], Any]) -> LossFunction:
    """The same kind of loss, as a function of what the model is made from."""
    if isinstance(loss, CoupledLoss):
        return replace(loss, gather=lambda weights, batch, ctx: loss.gather(make_model(weights), batch, ctx))
    return lambda weights, batch, ctx: loss(make_model(weights), batch, ctx)


def first_pass(
    loss: CoupledLoss, model: Any, batch: Any, ctx: Context, row_widths: Sequence[int] = ()
) -> tuple[LossFunction, Metrics]:
    """The whole batch's metrics, and a loss for each microbatch whose gradients add up to the right one."""

    def gather_all(layout: Layout, batch: Any) -> Gathered:
        gather = jax.jit(lambda microbatch: loss.gather(model, microbatch, replace(ctx, layout=layout)))
        if row_widths:
            return sum_over_rows(gather, batch, row_widths)
        zeros = optax.tree.zeros_like(gather.eval_shape(jax.tree.map(operator.itemgetter(0), batch)))
        return jax.lax.scan(lambda total, each: (optax.tree.add(total, gather(each)), None), zeros, batch)[0]

    with ctx.precision():
        gathered = per_replica(gather_all, batch, ctx.layout, model)
    cotangent, metrics = whole_batch_gradient(loss, gathered, ctx)
    return linearised(loss, cotangent), metrics


def whole_batch_gradient(loss: CoupledLoss, gathered: Gathered, ctx: Context) -> tuple[Any, Metrics]:
    """For the gathered values."""

    def mean_loss(values: Any, facts: Any) -> tuple[jax.Array, Metrics]:
        metrics = loss.of_whole_batch(values, facts, ctx)
        weights = {name: term.weight for name, term in loss_terms(metrics).items()}
        return minimised(metrics, weights), metrics

    with ctx.precision():
        return jax.grad(mean_loss, has_aux=True)(*gathered)


def linearised(loss: CoupledLoss, cotangent: Any) -> LossFunction:
    def of_microbatch(model: Any, microbatch: Any, ctx: Context) -> Loss:
        values, _ = loss.gather(model, microbatch, ctx)
        products = jax.tree.map(lambda value, slope: (value * slope).sum(), values, cotangent)
        # The cotangent is already that of a mean, and the step divides by no weight of 0.
        return Loss(jax.tree.reduce(operator.add, products), weight=jnp.zeros(()))

    return of_microbatch
