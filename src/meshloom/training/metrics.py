"""What a loss function returns: sums and weights, which add up the same however a batch is cut."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.nn.context import Context
from meshloom.nn.module import module, static


@module
class Loss:
    """A term to minimise. The step divides `total` by `weight`, each summed over the whole batch.

    The weight must follow from the batch alone, and not from the model.
    """

    total: jax.Array
    weight: jax.Array


@module
class Penalty(Loss):
    """A term that is minimised times its coefficient. It is reported without that, and apart from `loss`."""

    coefficient: float = static()


@module
class Mean:
    """A metric to report, such as an accuracy. Its total may be an array, which is reported as lists."""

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


def minimised(metrics: Metrics, weights: Mapping[str, jax.Array]) -> jax.Array:
    """These metrics' share of the step's objective, given each term's weight over the whole batch."""
    terms = loss_terms(metrics)

    def share(term: Loss, weight: jax.Array) -> jax.Array:
        mean = term.total / jnp.where(weight > 0, weight, 1)
        return term.coefficient * mean if isinstance(term, Penalty) else mean

    return jnp.stack([share(terms[name], weight) for name, weight in weights.items()]).sum()


def report(metrics: Metrics) -> dict[str, Any]:
    """Sums on the host as plain numbers. A mean of nothing is None, and adds nothing to the loss."""
    terms = [term for term in loss_terms(metrics).values() if not isinstance(term, Penalty)]
    means = [float(term.total / term.weight) for term in terms if term.weight]
    values: dict[str, Any] = {"loss": sum(means, 0.0)}
    for name, metric in metrics.items():
        if isinstance(metric, Count):
            values.setdefault(name, metric.total.item())
        else:
            values.setdefault(
                name, np.asarray(metric.total / metric.weight).tolist() if metric.weight else None
            )
    return values
