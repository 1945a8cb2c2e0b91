"""A loss with the terms that keep routers healthy, each over the step's whole batch."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshloom.nn.context import Context
from meshloom.nn.experts.statistics import RouterSums, Routing
from meshloom.training.coupled import CoupledLoss, Gathered, as_coupled
from meshloom.training.metrics import LossFunction, Mean, Metric, Metrics, Penalty, compute_metrics


def with_router_losses(loss: LossFunction, *, balance: float, z: float) -> LossFunction:
    """Those are the coefficients. Only the balance loss couples examples, and so may cost a second pass."""

    def router_metrics(routing: Routing) -> dict[str, Metric]:
        counts = routing.sums.counts
        rows = jnp.float32(len(counts)) * routing.tokens
        metrics: dict[str, Metric] = {
            # Zoph et al. (2022).
            "router_z_loss": Penalty(routing.sums.squared_log_normalizers.sum(), rows, z),
            "expert_load": Mean(counts, counts[0].sum()),
        }
        if balance:
            metrics["balance_loss"] = Penalty(_imbalance(routing, rows), rows, balance)
        return metrics

    if not (balance or isinstance(loss, CoupledLoss)):

        def separable(model: Any, batch: Any, ctx: Context) -> Metrics:
            metrics, routing = _recorded(functools.partial(compute_metrics, loss), model, batch, ctx)
            return {**metrics, **router_metrics(routing)}

        return separable

    inner = as_coupled(loss)

    def gather(model: Any, batch: Any, ctx: Context) -> Gathered:
        (values, facts), routing = _recorded(inner.gather, model, batch, ctx)
        sums = routing.sums
        with_gradient = (values, sums.probabilities, sums.squared_log_normalizers)
        without_gradient = (facts, sums.counts, routing.tokens)
        return with_gradient, without_gradient

    def of_whole_batch(values: Any, facts: Any, ctx: Context) -> Metrics:
        inner_values, probabilities, squares = values
        inner_facts, counts, tokens = facts
        routing = Routing(RouterSums(counts, probabilities, squares), tokens)
        return {**inner.of_whole_batch(inner_values, inner_facts, ctx), **router_metrics(routing)}

    return CoupledLoss(gather, of_whole_batch)


def _imbalance(routing: Routing, rows: jax.Array) -> jax.Array:
    """Times `rows`. It is that of Fedus et al. (2022), with the layers pooled, as in `transformers`."""
    fractions = routing.sums.counts.sum(axis=0, dtype=jnp.float32) / jnp.maximum(rows, 1)
    return len(fractions) * (fractions * routing.sums.probabilities.sum(axis=0)).sum()


def _recorded(function: Callable[..., Any], model: Any, batch: Any, ctx: Context) -> tuple[Any, Routing]:
    """The function's result, and the routing of all its passes through the model."""
    passes: list[Routing] = []
    result = function(model, batch, replace(ctx, record_routing=passes.append))
    return result, functools.reduce(optax.tree.add, passes)
