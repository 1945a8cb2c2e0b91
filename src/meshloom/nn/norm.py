"""Layer and RMS normalisation, in float32 whatever the dtype around it."""

import functools
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.param import Param
from meshloom.mesh.tuning import apart_from_products, to_be_summed, tuning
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
        scale = ctx.weight(self.scale, jnp.float32)
        x = _scaled(x, scale, self.epsilon, ctx, centered=True)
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
        scale = ctx.weight(self.scale, jnp.float32)
        if self.zero_centered:
            scale += 1
        return _scaled(x, scale, self.epsilon, ctx, centered=False).astype(ctx.dtype)


Norm = LayerNorm | RmsNorm


def _scaled(x: jax.Array, scale: jax.Array, epsilon: float, ctx: Context, *, centered: bool) -> jax.Array:
    x = apart_from_products(x, ctx.layout)
    return _normalize(x, scale, epsilon, centered, tuning(ctx.layout).recomputes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _normalize(x: jax.Array, scale: jax.Array, epsilon: float, centered: bool, barrier: bool) -> jax.Array:
    """The backward pass keeps the input and two numbers for each token, where JAX's keeps float32 copies."""
    return _forward(x, scale, epsilon, centered, barrier)[0]


def _forward(
    x: jax.Array, scale: jax.Array, epsilon: float, centered: bool, barrier: bool
) -> tuple[jax.Array, Any]:
    mean = _mean(x.astype(jnp.float32)) if centered else None
    deviations = _deviations(x, mean)
    inverse_std = jax.lax.rsqrt(_mean(jnp.square(deviations)) + epsilon)
    return deviations * inverse_std * jnp.broadcast_to(scale, x.shape), (x, scale, mean, inverse_std)


def _backward(
    epsilon: float, centered: bool, barrier: bool, residuals: Any, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, scale, mean, inverse_std = residuals
    if barrier:
        mean, inverse_std = jax.lax.optimization_barrier((mean, inverse_std))
    normalized = _deviations(x, mean) * inverse_std
    dnormalized = dy * jnp.broadcast_to(scale, x.shape)
    dx = dnormalized - normalized * _mean(to_be_summed(dnormalized * normalized))
    if centered:
        dx -= _mean(dnormalized)
    return (dx * inverse_std).astype(x.dtype), to_be_summed(dy * normalized).sum(axis=range(x.ndim - 1))


_normalize.defvjp(_forward, _backward)


def _deviations(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    x = x.astype(jnp.float32)
    return x if mean is None else x - mean


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True)
