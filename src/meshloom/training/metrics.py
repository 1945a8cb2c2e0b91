"""What a loss function returns: sums and weights, which add up the same however a batch is cut."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from meshloom.nn.context import Context
from meshloom.nn.module import module


@module
class Loss:
    """A term to minimise. The step divides `total` by `weight`, each summed over the whole batch.

    The weight must follow from the batch alone, and not from the model.
    """

    total: jax.Array
    weight: jax.Array


@module
class Mean:
    """A metric to report, such as an accuracy."""

    total: jax.Array
    weight: jax.Array


@module
class Count:
    """A metric that is reported as its sum."""

    total: jax.Array


Metric = Loss | Mean | Count
Metrics = Mapping[str, Metric]
LossFunction = Callable[[Any, Any, Context], Loss | Metrics]
"""Takes the model, a microbatch and the context."""


def compute_metrics(loss: LossFunction, model: Any, batch: Any, ctx: Context) -> Metrics:
    with ctx.precision():
        result = loss(model, batch, ctx)
    metrics = {"loss": result} if isinstance(result, Loss) else result
    if not isinstance(metrics, Mapping) or not loss_terms(metrics):
        raise TypeError("A loss function returns Loss(total, weight), or a dict with one or more of them.")
    return dict(metrics)


def loss_terms(metrics: Metrics) -> dict[str, Loss]:
    return {name: term for name, term in metrics.items() if isinstance(term, Loss)}


def report(metrics: Metrics) -> dict[str, float | int | None]:
    """Sums on the host as plain numbers. A mean of nothing is None, and adds nothing to the loss."""
    means = [float(term.total / term.weight) for term in loss_terms(metrics).values() if term.weight]
    values: dict[str, float | int | None] = {"loss": sum(means, 0.0)}
    for name, metric in metrics.items():
        if isinstance(metric, Count):
            values.setdefault(name, metric.total.item())
        else:
            values.setdefault(name, float(metric.total / metric.weight) if metric.weight else None)
    return values
