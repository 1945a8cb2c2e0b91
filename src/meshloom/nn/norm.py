"""Layer and RMS normalisation, in float32 whatever the dtype around it."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.module import full, module, static


@module
class LayerNorm:
    scale: Annotated[Param, "embed"]
    bias: Annotated[Param | None, "embed"]
    epsilon: float = static()

    @classmethod
    def init(cls, *, embed: int, epsilon: float, bias: bool = True) -> Self:
        return cls(scale=full(1, embed=embed), bias=full(0, embed=embed) if bias else None, epsilon=epsilon)

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        x = x.astype(jnp.float32)
        x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        x *= ctx.weight(self.scale, jnp.float32)[None, None]
        if self.bias is not None:
            x += ctx.weight(self.bias, jnp.float32)[None, None]
        return x.astype(ctx.dtype)


@module
class RmsNorm:
    scale: Param
    """Along `embed`, or for queries and keys along `head`."""
    epsilon: float = static()
    zero_centered: bool = static(default=False)
    """Whether the weight is the scale less 1, as in Gemma."""

    @classmethod
    def init(cls, *, epsilon: float, zero_centered: bool = False, **size: int) -> Self:
        return cls(full(0 if zero_centered else 1, **size), epsilon, zero_centered)

    def __call__(self, x: Float[Array, "*tokens size"], ctx: Context) -> Float[Array, "*tokens size"]:
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        scale = ctx.weight(self.scale, jnp.float32)
        if self.zero_centered:
            scale += 1
        return (x * jnp.expand_dims(scale, range(x.ndim - 1))).astype(ctx.dtype)


Norm = LayerNorm | RmsNorm
