"""One vector for each text, as sentence-transformers makes it: pooling, and then any dense layers."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.models.config import ModelConfig
from meshloom.models.heads import BaseModel
from meshloom.nn.context import Context, gather
from meshloom.nn.inputs import Tokens

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def usual_pooling(model: ModelConfig) -> tuple[Pooling, ...]:
    """For a model that states none. Only a decoder's last token has seen all the others."""
    return ("lasttoken",) if model.structure == "decoder" else ("mean",)


def text_vectors(
    model: BaseModel,
    tokens: Tokens,
    starts: Integer[Array, "batch texts"],
    ctx: Context,
    *,
    pooling: Sequence[Pooling],
) -> Float[Array, "batch texts width"]:
    """`starts` has the index in its row of each text's first token to pool. Several poolings are joined."""
    segment_ids = tokens.segments.ids
    columns = jnp.arange(segment_ids.shape[1])[None, None]
    is_pooled = (gather(segment_ids, starts)[..., None] == segment_ids[:, None]) & (
        columns >= starts[..., None]
    )
    single_tokens = {"cls": starts, "lasttoken": starts + is_pooled.sum(axis=-1) - 1}
    if len(pooling) == 1 and pooling[0] in single_tokens:  # The last layer then computes only those.
        x = model.body(tokens, ctx, single_tokens[pooling[0]]).astype(jnp.float32)
    else:
        hidden = model.body(tokens, ctx).astype(jnp.float32)
        parts = [
            gather(hidden, single_tokens[mode])
            if mode in single_tokens
            else _pooled(hidden, is_pooled, tokens.segments.positions, mode)
            for mode in pooling
        ]
        x = jnp.concatenate(parts, axis=-1)
    for layer in model.dense:
        x = layer(x, ctx)
    return x.astype(jnp.float32)


def normalized(vectors: jax.Array) -> jax.Array:
    """A vector of zeros stays one, and has a finite gradient."""
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), 1e-24))


def _pooled(
    hidden: Float[Array, "batch seq embed"],
    is_pooled: Bool[Array, "batch texts seq"],
    positions: Integer[Array, "batch seq"],
    mode: Pooling,
) -> Float[Array, "batch texts embed"]:
    if mode == "max":
        return _max_pooled(hidden, is_pooled)
    weights = is_pooled.astype(jnp.float32)
    if mode == "weightedmean":  # Muennighoff (2022): a decoder's later tokens have seen more.
        weights *= (positions[:, None] + 1).astype(jnp.float32)
    total = weights.sum(axis=-1, keepdims=True)
    sums = jnp.einsum("bts,bse->bte", weights, hidden, precision="highest")
    return sums / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def _max_pooled(
    hidden: Float[Array, "batch seq embed"], is_pooled: Bool[Array, "batch texts seq"]
) -> Float[Array, "batch texts embed"]:
    count = is_pooled.shape[1]
    text = jnp.where(is_pooled.any(axis=1), is_pooled.argmax(axis=1), count)
    largest = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, count))(hidden, text)
    return jnp.where(jnp.isneginf(largest), 0, largest)  # Where a row has fewer texts.
