"""A batch's real tokens end to end, so that padding costs nothing outside attention."""

from dataclasses import field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from meshloom.mesh.layout import Layout
from meshloom.nn.inputs import Segments
from meshloom.nn.module import module


@module
class Unpadded(Segments):
    """Each shard's rows as one, with the real tokens first, so that no token leaves its device."""

    rows: Segments = field(kw_only=True)
    indices: Integer[Array, "shards tokens"] = field(kw_only=True)
    """Where each token is among the positions of its shard's rows."""
    inverse: Integer[Array, "shards positions"] = field(kw_only=True)
    """Where each of those positions is among the tokens. That of padding may be past their end."""


def without_padding(segments: Segments, layout: Layout) -> Segments:
    """The same ones, unless their `max_fill` says that there is padding to leave out."""
    if segments.max_fill == 1:
        return segments
    rows = len(segments.ids)

    def distinct(ids: jax.Array) -> jax.Array:
        # A source and its target share an id, so it must not depend on the length of their rows.
        return jnp.where(ids > 0, ids * rows + jnp.arange(rows)[:, None], 0)

    per_token = (distinct(segments.ids), segments.positions, jax.tree.map(distinct, segments.prefix_ids))
    by_shard = jax.tree.map(lambda x: x.reshape(layout.batch_shards, -1), per_token)
    order = jnp.argsort(by_shard[0] == 0, axis=1, stable=True)
    indices = order[:, : round(segments.max_fill * order.shape[1])]
    inverse = jnp.argsort(order, axis=1)
    ids, positions, prefix_ids = jax.tree.map(lambda x: _permute(x, indices, inverse), by_shard)
    return Unpadded(ids, positions, prefix_ids=prefix_ids, rows=segments, indices=indices, inverse=inverse)


def in_rows(segments: Segments) -> Segments:
    return segments.rows if isinstance(segments, Unpadded) else segments


def unpad(x: jax.Array, segments: Segments) -> jax.Array:
    """From [batch, seq] to the shape of the segments."""
    if not isinstance(segments, Unpadded):
        return x
    return _permute(x.reshape(*segments.inverse.shape, *x.shape[2:]), segments.indices, segments.inverse)


def pad(x: jax.Array, segments: Segments) -> jax.Array:
    """Back to [batch, seq], with zeros for the padding that was left out."""
    if not isinstance(segments, Unpadded):
        return x
    return _permute(x, segments.inverse, segments.indices).reshape(*segments.rows.ids.shape, *x.shape[2:])


@jax.custom_vjp
def _permute(x: jax.Array, indices: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a gather too, where JAX's own would be a slow scatter."""
    mode = "fill" if indices.shape[1] > x.shape[1] else "promise_in_bounds"
    return jax.vmap(lambda row, some: row.at[some].get(mode=mode, fill_value=0))(x, indices)


_permute.defvjp(
    lambda x, indices, inverse: (_permute(x, indices, inverse), (inverse, indices)),
    lambda backwards, dy: (_permute(dy, *backwards), None, None),
)
