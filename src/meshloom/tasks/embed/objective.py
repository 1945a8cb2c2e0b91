"""The losses of `embed`. Each compares examples, and is defined over the step's whole batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.models.config import Head
from meshloom.models.embedding import normalized, text_vectors
from meshloom.models.heads import BaseModel
from meshloom.nn.context import Context
from meshloom.tasks.embed.config import EmbedConfig
from meshloom.tasks.search.lists import ListBatch, list_counts
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.task import Objective
from meshloom.training.coupled import CoupledLoss
from meshloom.training.evaluation import Outputs
from meshloom.training.metrics import Loss, Mean, Metrics

_LOGITS_AT_ONCE = 1 << 20  # On each shard, so that memory does not grow with the square of the batch.
_MIN_BLOCK = 128  # Queries.


class _Facts(NamedTuple):
    text_ids: Integer[Array, "examples places"]
    """0 where there is no text."""
    related_ids: Integer[Array, "examples related"]
    labels: Float[Array, "examples places"]
    counts: Metrics


class EmbedObjective(Objective[EmbedConfig]):
    @property
    def head(self) -> Head:
        return Head("none", dense=self.config.dense_shapes(self.model.embed))

    def __call__(self, model: BaseModel, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        return counts(batch.tokens), batch.outputs(self._vectors(model, batch, ctx))

    @property
    def task_loss(self) -> CoupledLoss:
        return CoupledLoss(self._gather, self._of_whole_batch)

    def _vectors(self, model: BaseModel, batch: Batch, ctx: Context) -> jax.Array:
        assert batch.indices is not None
        vectors = text_vectors(model, batch.tokens, batch.indices, ctx, pooling=self.config.pooling)
        return normalized(vectors) if self.config.normalize else vectors

    def _gather(self, model: BaseModel, batch: ListBatch, ctx: Context) -> tuple[jax.Array, _Facts]:
        facts = _Facts(
            text_ids=batch.listed(batch.text_ids),
            related_ids=batch.of_first_texts(batch.related_ids),
            labels=batch.listed(batch.labels),
            counts=counts(batch.tokens),
        )
        return batch.listed(self._vectors(model, batch, ctx)), facts

    def _of_whole_batch(self, vectors: jax.Array, facts: _Facts, ctx: Context) -> Metrics:
        config = self.config
        is_example = facts.text_ids[:, 0] > 0
        metrics = list_counts(facts.counts, is_example)
        total = jnp.zeros(())
        for width in (None, *config.shorter_widths(vectors.shape[-1])):
            cut = normalized(vectors[..., :width]) if config.is_cosine else vectors
            if config.loss == "cosent":
                similarities = config.chosen_scale * (cut[:, 0] * cut[:, 1]).sum(axis=-1)
                total += is_example.sum() * cosent_loss(similarities, facts.labels[:, 0], is_example)
                continue
            losses, is_top = in_batch_losses(cut, facts, ctx, scale=config.chosen_scale)
            total += masked_sum(losses, is_example)[0]
            metrics.setdefault("accuracy", Mean(*masked_sum(is_top, is_example)))
        return metrics | {"loss": Loss(total, is_example.sum(dtype=jnp.float32))}


def in_batch_losses(
    vectors: Float[Array, "examples places width"], facts: _Facts, ctx: Context, *, scale: float
) -> tuple[Float[Array, "examples"], Bool[Array, "examples"]]:
    """Each query's cross-entropy among all the step's documents, and whether its positive scores best."""
    examples, places, width = vectors.shape
    documents = vectors[:, 1:].reshape(-1, width)
    document_ids = facts.text_ids[:, 1:].ravel()

    def of_block(queries: jax.Array, targets: jax.Array, related_ids: jax.Array) -> tuple[jax.Array, ...]:
        logits = scale * jnp.matmul(ctx.constrain(queries, "batch"), documents.T, precision="highest")
        # The id 0 is that of no text, and so is left out too.
        is_left_out = jnp.zeros((len(queries), 1 + examples * places), bool).at[:, 0].set(True)
        is_left_out = is_left_out.at[jnp.arange(len(queries))[:, None], related_ids].set(True)
        is_target = targets[:, None] == jnp.arange(len(documents))[None]
        logits = jnp.where(is_left_out[:, document_ids] & ~is_target, -jnp.inf, logits)
        of_targets = jnp.where(is_target, logits, 0).sum(axis=-1)
        return jax.nn.logsumexp(logits, axis=-1) - of_targets, logits.argmax(axis=-1) == targets

    shards = ctx.layout.batch_shards
    rows = shards * min(max(_LOGITS_AT_ONCE // len(documents), _MIN_BLOCK), -(-examples // shards))
    targets = (places - 1) * jnp.arange(examples)
    losses, is_top = _in_blocks(of_block, vectors[:, 0], targets, facts.related_ids, rows=rows)
    return losses, is_top


def cosent_loss(
    similarities: Float[Array, "pairs"], labels: Float[Array, "pairs"], is_pair: Bool[Array, "pairs"]
) -> Float[Array, ""]:
    """Su (2022): the log of 1 plus exp(s_i - s_j), summed wherever pair i has a lower label than pair j."""
    absent = -1e9  # Not infinite, which would make the gradient NaN.
    order = jnp.argsort(labels)
    labels, similarities, is_pair = labels[order], similarities[order], is_pair[order]
    from_each_on = jax.lax.cumlogsumexp(
        jnp.append(jnp.where(is_pair, -similarities, absent), absent), reverse=True
    )
    first_higher = jnp.searchsorted(labels, labels, side="right", method="sort")
    terms = jnp.where(is_pair, similarities + from_each_on[first_higher], absent)
    return jax.nn.logsumexp(jnp.append(terms, 0))


def _in_blocks(
    function: Callable[..., tuple[jax.Array, ...]], *arrays: jax.Array, rows: int
) -> list[jax.Array]:
    """So many rows of the arrays at a time, of which the backward pass keeps nothing."""
    count = len(arrays[0])

    def as_blocks(x: jax.Array) -> jax.Array:
        padding = [(0, -count % rows)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, rows, *x.shape[1:])

    results = jax.lax.map(lambda block: jax.checkpoint(function)(*block), tuple(map(as_blocks, arrays)))
    return [each.ravel()[:count] for each in results]
