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
    bias: Annotated[Param, "embed"]
    epsilon: float = static()

    @classmethod
    def init(cls, *, embed: int, epsilon: float) -> Self:
        return cls(scale=full(1, embed=embed), bias=full(0, embed=embed), epsilon=epsilon)

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        x = x.astype(jnp.float32)
        x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        scale, bias = (ctx.weight(param, jnp.float32)[None, None] for param in (self.scale, self.bias))
        return (x * scale + bias).astype(ctx.dtype)


@module
class RmsNorm:
    scale: Annotated[Param, "embed"]
    epsilon: float = static()

    @classmethod
    def init(cls, *, embed: int, epsilon: float) -> Self:
        return cls(scale=full(1, embed=embed), epsilon=epsilon)

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        return (x * ctx.weight(self.scale, jnp.float32)[None, None]).astype(ctx.dtype)


Norm = LayerNorm | RmsNorm
