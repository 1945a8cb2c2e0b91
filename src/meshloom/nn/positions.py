"""Positions that need no table of their own, and so set no limit to a text's length."""

import functools
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.nn.blockwise import Bias, is_one_block
from meshloom.nn.context import Context
from meshloom.nn.module import Init, module, static


def waves(positions: Integer[Array, "batch seq"], embed: int) -> Float[Array, "batch seq embed"]:
    """The sinusoids of Vaswani et al. (2017): all the sines, and then all the cosines."""
    frequencies = 10_000.0 ** (-np.arange(0, embed, 2) / embed)
    angles = positions[..., None] * frequencies.astype(np.float32)[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :embed]


@module
class RelativeBias:
    """T5's: each head learns a score for each bucket of distances between a query and a key."""

    table: Annotated[Param, "buckets heads"]
    farthest: int = static()
    causal: bool = static()

    @classmethod
    def init(cls, init: Init, *, buckets: int, heads: int, farthest: int, causal: bool) -> Self:
        return cls(init.normal(buckets=buckets, heads=heads), farthest, causal)

    def __call__(
        self, queries: Integer[Array, "n"], keys: Integer[Array, "seq"], ctx: Context
    ) -> Float[Array, "1 heads n seq"]:
        """Places in a packed row serve as positions, since an example's tokens lie side by side."""
        count = len(self.table.value)
        farthest = self.farthest
        offsets = jnp.clip(keys[None] - queries[:, None], -farthest, farthest)
        bucket = jnp.asarray(buckets(count, farthest, causal=self.causal))[offsets + farthest]
        # A product and not a lookup, whose gradient would be a slow scatter.
        chosen = jax.nn.one_hot(bucket, count)
        table = ctx.weight(self.table, jnp.float32)
        return jnp.einsum("qkb,bh->hqk", chosen, table, precision="highest")[None]

    def in_rows(self, length: int, ctx: Context) -> Bias:
        """For rows that attend to themselves. In short ones it is worked out once, and not in each layer."""
        places = jnp.arange(length)
        ctx = ctx.untraced
        if is_one_block(length, causal=self.causal):
            return Partial(lambda whole, queries: whole, self(places, places, ctx))
        return Partial(lambda relative, queries: relative(queries, jnp.arange(length), ctx), self)


@functools.cache
def buckets(count: int, farthest: int, *, causal: bool) -> np.ndarray:
    """For a key from `farthest` before its query to as far after. Far buckets widen geometrically."""
    offsets = np.arange(-farthest, farthest + 1)
    side = count if causal else count // 2
    distance = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = side // 2
    share = np.log(np.maximum(distance, exact) / exact) / np.log(farthest / exact)
    far = np.minimum(exact + (share * (side - exact) + 1e-9).astype(int), side - 1)
    return np.where(distance < exact, distance, far) + (0 if causal else side * (offsets > 0))
