"""Positions that need no table of their own, and so set no limit to a text's length."""

import functools
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.nn.attention.blocks import is_one_block
from meshloom.nn.attention.spec import Bias
from meshloom.nn.context import Context
from meshloom.nn.module import Init, module, static


def sinusoids(positions: Integer[Array, "batch seq"], embed: int) -> Float[Array, "batch seq embed"]:
    """The sinusoids of Vaswani et al. (2017): all the sines, and then all the cosines."""
    frequencies = 10_000.0 ** (-np.arange(0, embed, 2) / embed)
    angles = positions[..., None] * frequencies.astype(np.float32)[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :embed]


@module
class RelativeBias:
    """T5's: each head learns a score for each bucket of distances between a query and a key."""

    table: Annotated[Param, "buckets heads"]
    max_distance: int = static()
    causal: bool = static()

    @classmethod
    def init(cls, init: Init, *, buckets: int, heads: int, max_distance: int, causal: bool) -> Self:
        return cls(init.normal(buckets=buckets, heads=heads), max_distance, causal)

    def __call__(
        self, queries: Integer[Array, "n"], keys: Integer[Array, "seq"], ctx: Context
    ) -> Float[Array, "1 heads n seq"]:
        """Indices in a packed row serve as positions, since an example's tokens lie side by side."""
        count = len(self.table.value)
        max_distance = self.max_distance
        offsets = jnp.clip(keys[None] - queries[:, None], -max_distance, max_distance)
        bucket = jnp.asarray(bucket_table(count, max_distance, causal=self.causal))[offsets + max_distance]
        # A product and not a lookup, whose gradient would be a slow scatter.
        chosen = jax.nn.one_hot(bucket, count)
        table = ctx.weight(self.table, jnp.float32)
        return jnp.einsum("qkb,bh->hqk", chosen, table, precision="highest")[None]

    def for_rows(self, length: int, ctx: Context) -> Bias:
        """For rows that attend to themselves. In short ones it is worked out once, and not in each layer."""
        indices = jnp.arange(length)
        ctx = ctx.untraced
        if is_one_block(length, causal=self.causal):
            return Partial(lambda whole, queries: whole, self(indices, indices, ctx))
        return Partial(lambda relative, queries: relative(queries, jnp.arange(length), ctx), self)


@functools.cache
def bucket_table(count: int, max_distance: int, *, causal: bool) -> np.ndarray:
    """For keys from `max_distance` before their query to as far after. Far buckets widen geometrically."""
    offsets = np.arange(-max_distance, max_distance + 1)
    side = count if causal else count // 2
    distance = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = side // 2
    share = np.log(np.maximum(distance, exact) / exact) / np.log(max_distance / exact)
    far = np.minimum(exact + (share * (side - exact) + 1e-9).astype(int), side - 1)
    bucket = np.where(distance < exact, distance, far)
    return bucket if causal else np.where(offsets > 0, bucket + side, bucket)
