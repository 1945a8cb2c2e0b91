"""Multi-head attention that keeps the examples in a packed row apart."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.nn.context import Context
from meshloom.nn.dropout import keeps, mix
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static
from meshloom.nn.spread import Spread

QUERY_BLOCK = 128

Bias = Callable[[Integer[Array, "n"]], Float[Array, "#batch #heads n seq"]]
"""What is added to the scores of some queries, given their places in the row."""


@module
class Segments:
    """Which example of its row each token belongs to (from 1; 0 is padding), and its position in that."""

    ids: Integer[Array, "batch seq"]
    positions: Integer[Array, "batch seq"]


@module
class Memory:
    """What queries attend to. In decoding, it is the key-value cache."""

    keys: Float[Array, "batch heads seq head"]
    values: Float[Array, "batch heads seq head"]


@module
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    dropout: float = static()
    causal: bool = static()
    scaled: bool = static()
    """Whether scores are divided by the root of a head's size. T5 has that in its weights."""

    @classmethod
    def init(
        cls,
        init: Init,
        *,
        embed: int,
        heads: int,
        dropout: float,
        causal: bool,
        head: int | None = None,
        bias: bool = True,
        scaled: bool = True,
    ) -> Self:
        outer, inner = {"embed": embed}, {"heads": heads, "head": head or embed // heads}
        return cls(
            query=Linear.init(
                (init if scaled else init.for_inputs(inner["head"])) / "query", outer, inner, bias=bias
            ),
            key=Linear.init(init / "key", outer, inner, bias=bias),
            value=Linear.init(init / "value", outer, inner, bias=bias),
            out=Linear.init(init / "out", inner, outer, bias=bias),
            dropout=dropout,
            causal=causal,
            scaled=scaled,
        )

    def remember(self, source: Float[Array, "batch seq embed"], ctx: Context) -> Memory:
        keys, values = (_by_head(linear(source, ctx), ctx) for linear in (self.key, self.value))
        return Memory(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def __call__(
        self,
        x: Float[Array, "batch n embed"],
        asking: Segments,
        memory: Memory,
        held: Segments,
        ctx: Context,
        bias: Bias | None = None,
    ) -> Float[Array, "batch n embed"]:
        """`asking` says where the tokens of `x` lie, and `held` where those of the memory do."""
        q = _by_head(self.query(x, ctx), ctx)
        how = functools.partial(attend, rate=self.dropout, causal=self.causal, scaled=self.scaled)
        if ctx.layout.ways("seq") == 1:
            mixed = how(q, asking, memory, held, ctx, bias=bias)
        else:
            spread = Spread(ctx.layout, heads=q.shape[2])
            q, memory = spread.split(q, axis=2), jax.tree.map(lambda a: spread.split(a, axis=1), memory)
            asking, held, noise = jax.tree.map(
                lambda a: ctx.constrain(a, "batch _"), (asking, held, ctx.noise)
            )
            padded = (lambda places: spread.padded(bias(places), axis=1)) if bias else None
            numbers = spread.padded(jnp.arange(spread.heads), axis=0)
            mixed = spread.joined(
                how(q, asking, memory, held, replace(ctx, noise=noise), bias=padded, numbers=numbers)
            )
        return self.out(_by_head(mixed, ctx), ctx)


def _by_head(x: jax.Array, ctx: Context) -> jax.Array:
    return ctx.constrain(x, "batch seq heads head")


def attend(
    q: Float[Array, "batch n heads head"],
    asking: Segments,
    memory: Memory,
    held: Segments,
    ctx: Context,
    *,
    rate: float,
    causal: bool,
    scaled: bool = True,
    bias: Bias | None = None,
    numbers: Integer[Array, "heads"] | None = None,
) -> Float[Array, "batch n heads head"]:
    """Nothing of size length squared is kept: queries go in blocks, which the backward pass redoes.

    `numbers` says which head each is, for its dropout, if there is padding among them.
    """
    _, length, heads, head = q.shape
    bits = ctx.noise.bits if ctx.noise is not None and rate > 0 else None
    k, v = memory.keys, memory.values

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def for_queries(
        q: jax.Array, ids: jax.Array, positions: jax.Array, bits: jax.Array | None, places: jax.Array
    ) -> jax.Array:
        q = q * head**-0.5 if scaled else q
        scores = jnp.einsum("bqhd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32)
        if bias is not None:
            scores += bias(places[0])
        # Hidden scores stay finite, so padding that sees nothing takes a mean, and no softmax is empty.
        visible = ids[:, None, :, None] == held.ids[:, None, None, :]
        if causal:
            visible &= positions[:, None, :, None] >= held.positions[:, None, None, :]
        weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
        if bits is not None:
            of_head = mix(
                bits[:, None, :, None],
                (jnp.arange(heads) if numbers is None else numbers)[None, :, None, None],
            )
            keep = keeps(of_head, held.positions[:, None, None, :], rate)
            weights = jnp.where(keep, weights * (1 / (1 - rate)), 0)
        # Asked for the final order at once, XLA swaps the operands, and the CPU takes twice as long.
        return jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v).swapaxes(1, 2)

    queries = (q, asking.ids, asking.positions, bits, jnp.arange(length)[None])
    if length <= QUERY_BLOCK:
        return for_queries(*queries)
    blocks = -(-length // QUERY_BLOCK)
    size = -(-length // blocks)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, blocks * size - length if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(len(x), blocks, size, *x.shape[2:]).swapaxes(0, 1)

    mixed = jax.lax.map(lambda block: for_queries(*block), jax.tree.map(split, queries))
    return mixed.swapaxes(0, 1).reshape(len(q), blocks * size, heads, head)[:, :length]
