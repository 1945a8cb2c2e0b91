"""The losses and counts that several objectives share. Each is a sum and a weight."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from meshloom.nn.embedding import cross_entropy
from meshloom.nn.inputs import Tokens
from meshloom.nn.log_probs import TokenLogProbs
from meshloom.tasks.shared.batches import Batch
from meshloom.training.metrics import Count, Loss, Mean, Metric


def counts(tokens: Tokens) -> dict[str, Metric]:
    """The metrics that every task has."""
    return {
        "examples": Count((tokens.mask & (tokens.positions == 0)).sum()),
        "tokens": Count(tokens.mask.sum()),
        "fill": Mean(tokens.mask.sum(), jnp.asarray(tokens.computed)),
    }


def masked_sum(values: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The total and its weight."""
    return jnp.where(mask, values.astype(jnp.float32), 0).sum(), mask.sum(dtype=jnp.float32)


def class_metrics(
    logits: jax.Array, batch: Batch, weights: Sequence[float] | None = None
) -> dict[str, Metric]:
    """With the classes' `weights`, the loss is a weighted mean, as in PyTorch."""
    losses, _ = cross_entropy(logits, batch.labels)
    loss = Loss(*masked_sum(losses, batch.mask))
    if weights:
        of_labels = jnp.where(batch.mask, jnp.array(weights)[batch.labels], 0)
        loss = Loss(masked_sum(losses * of_labels, batch.mask)[0], of_labels.sum())
    return {"loss": loss, "accuracy": Mean(*masked_sum(logits.argmax(axis=-1) == batch.labels, batch.mask))}


def next_token_metrics(result: TokenLogProbs, mask: jax.Array) -> dict[str, Metric]:
    return {
        "predictions": Count(mask.sum()),
        "loss": Loss(result.loss, mask.sum(dtype=jnp.float32)),
        "accuracy": Mean(*masked_sum(result.is_top, mask)),
    }
