"""Multi-head attention that keeps the examples in a packed row apart."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from meshloom.nn import blockwise, fused
from meshloom.nn.blockwise import Bias
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static
from meshloom.nn.segments import Segments
from meshloom.nn.spread import Spread


@module
class KeyValues:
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
        outer = {"embed": embed}
        inner = {"heads": heads, "head": head or embed // heads}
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

    def remember(self, source: Float[Array, "batch seq embed"], ctx: Context) -> KeyValues:
        keys, values = (_by_head(linear(source, ctx), ctx) for linear in (self.key, self.value))
        return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def __call__(
        self,
        x: Float[Array, "batch n embed"],
        asking: Segments,
        memory: KeyValues,
        held: Segments,
        ctx: Context,
        bias: Bias | None = None,
    ) -> Float[Array, "batch n embed"]:
        """`asking` says where the tokens of `x` lie, and `held` where those of the memory do."""
        q = _by_head(self.query(x, ctx), ctx)
        q = q * q.shape[3] ** -0.5 if self.scaled else q
        k = memory.keys
        v = memory.values
        numbers = jnp.arange(q.shape[2])
        noise = ctx.noise if self.dropout else None
        if spread := Spread(ctx.layout, heads=len(numbers)) if ctx.layout.ways("seq") > 1 else None:
            q = spread.split(q, axis=2)
            k = spread.split(k, axis=1)
            v = spread.split(v, axis=1)
            asking, held, noise = jax.tree.map(lambda a: ctx.constrain(a, "batch _"), (asking, held, noise))
            numbers = spread.padded(numbers, axis=0)
            bias = bias and Partial(lambda bias, places: spread.padded(bias(places), axis=1), bias)
        # A kernel takes neither our dropout nor a bias, and its causal mask is for whole rows.
        is_unusual = noise or bias or (self.causal and q.shape[1] != k.shape[2])
        with jax.named_scope("attention"):
            if ctx.kernel and not is_unusual:
                mixed = fused.attend(ctx.kernel, q, k, v, asking, held, causal=self.causal, layout=ctx.layout)
            else:
                bits = mix(noise.bits[:, None], numbers[None, :, None]) if noise else None
                mixed = blockwise.attend(
                    q, k, v, asking, held, causal=self.causal, bias=bias, rate=self.dropout, bits=bits
                )
        return self.out(_by_head(spread.joined(mixed) if spread else mixed, ctx), ctx)


def _by_head(x: jax.Array, ctx: Context) -> jax.Array:
    return ctx.constrain(x, "batch seq heads head")
