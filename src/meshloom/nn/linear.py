"""A linear map between named dimensions."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.module import Init, full, module

PRODUCT = "product"
"""What rematerialisation knows the results of matrix products by, apart from attention's scores."""


@module
class Linear:
    weight: Param
    bias: Param | None

    @classmethod
    def init(
        cls, init: Init, inputs: Mapping[str, int], outputs: Mapping[str, int], *, bias: bool = True
    ) -> Self:
        weight = init.for_inputs(math.prod(inputs.values())).normal(**inputs, **outputs)
        return cls(weight=weight, bias=full(0, **outputs) if bias else None)

    def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
        inputs, outputs = map(len, self.weight.sides)
        y = checkpoint_name(_multiply(ctx.untraced, inputs, x, self.weight), PRODUCT)
        return y if self.bias is None else y + jnp.expand_dims(ctx.weight(self.bias), range(y.ndim - outputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _multiply(ctx: Context, inputs: int, x: jax.Array, weight: Param) -> jax.Array:
    """Contracts the last `inputs` dimensions of `x`. The backward pass is written out for two reasons.

    It gathers the weight again, where JAX would keep it and so leave every layer whole on each device. And it
    puts the narrower operand first in the weight's gradient: on the CPU, XLA transposes that one and uses its
    fast kernel, where JAX's own order gets a kernel of half the speed.
    """
    return jnp.tensordot(x, ctx.weight(weight), inputs)


def _forward(
    ctx: Context, inputs: int, x: jax.Array, weight: Param
) -> tuple[jax.Array, tuple[jax.Array, Param]]:
    return jnp.tensordot(x, ctx.weight(weight), inputs), (x, weight)


def _backward(
    ctx: Context, inputs: int, residuals: tuple[jax.Array, Param], dy: jax.Array
) -> tuple[jax.Array, Param]:
    x, weight = residuals
    rows = list(range(x.ndim - inputs))
    outputs = list(range(inputs - len(weight.dims), 0))
    dx = jnp.tensordot(dy, ctx.weight(weight), (outputs, outputs))
    contract = functools.partial(jnp.tensordot, axes=(rows, rows), preferred_element_type=weight.value.dtype)
    if x.size <= dy.size:
        dw = contract(x, dy)
    else:  # The barrier keeps XLA from folding the result's transposition back into the product.
        dw = jnp.moveaxis(jax.lax.optimization_barrier(contract(dy, x)), range(len(outputs)), outputs)
    return dx.astype(x.dtype), replace(weight, value=dw)


_multiply.defvjp(_forward, _backward)
