"""A linear map between named dimensions."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshloom.mesh.param import Param
from meshloom.mesh.tuning import multiply, tuning
from meshloom.nn.context import Context
from meshloom.nn.module import Init, full, module
from meshloom.nn.saving import saved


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
        return self._biased(saved(times_weight(x, self.weight, ctx), ctx), ctx)

    @property
    def outputs(self) -> dict[str, int]:
        return {dim: self.weight.sizes[dim] for dim in self.weight.sides[1]}

    def _biased(self, y: jax.Array, ctx: Context) -> jax.Array:
        if self.bias is None:
            return y
        # As one vector, which a GPU adds as it writes the product.
        merged = _merge_last(y, len(self.outputs))
        return (merged + jnp.broadcast_to(ctx.weight(self.bias).ravel(), merged.shape)).reshape(y.shape)


@module
class TransposedLinear(Linear):
    """With its weight's outputs first, for decoding."""

    @classmethod
    def of(cls, linear: Linear) -> Self:
        inputs, outputs = linear.weight.sides
        value = jnp.moveaxis(linear.weight.value, range(len(inputs)), range(-len(inputs), 0))
        return cls(Param(value, outputs + inputs), linear.bias)

    def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
        outputs, inputs = map(len, self.weight.sides)
        y = times_transposed(_merge_last(x, inputs), _matrix(ctx, outputs, self.weight), ctx, x.dtype)
        return self._biased(y.reshape(*y.shape[:-1], *self.outputs.values()), ctx)

    @property
    def outputs(self) -> dict[str, int]:
        return {dim: self.weight.sizes[dim] for dim in self.weight.sides[0]}


def times_weight(x: jax.Array, weight: Param, ctx: Context) -> jax.Array:
    inputs, _ = weight.sides
    return _multiply(ctx.untraced, len(inputs), x, weight)


def times_transposed(x: jax.Array, matrix: jax.Array, ctx: Context, dtype: DTypeLike) -> jax.Array:
    """`x @ matrix.T`."""
    *tokens, inputs = x.shape
    # Transposing the result costs more than it saves, unless that is far smaller than the weights.
    if tuning(ctx.layout).weights_first and 8 * math.prod(tokens) <= inputs:
        return jnp.moveaxis(jax.lax.optimization_barrier(_contract(matrix, x, (-1, -1), dtype)), 0, -1)
    return _contract(x, matrix, (-1, -1), dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _multiply(ctx: Context, inputs: int, x: jax.Array, weight: Param) -> jax.Array:
    """Contracts the last `inputs` dimensions of `x`. The backward pass is written out for two reasons.

    It gathers the weight again, where JAX would keep it and so leave every layer whole on each device. And it
    orders each product so that XLA's CPU back end has the least to transpose.
    """
    return _forward(ctx, inputs, x, weight)[0]


def _forward(
    ctx: Context, inputs: int, x: jax.Array, weight: Param
) -> tuple[jax.Array, tuple[jax.Array, Param]]:
    matrix = _matrix(ctx, inputs, weight)
    y = _contract(_merge_last(x, inputs), matrix, 1, jnp.result_type(x, matrix))
    return y.reshape(*y.shape[:-1], *weight.value.shape[inputs:]), (x, weight)


def _backward(
    ctx: Context, inputs: int, residuals: tuple[jax.Array, Param], dy: jax.Array
) -> tuple[jax.Array, Param]:
    x, weight = residuals
    shape = x.shape
    x = _merge_last(x, inputs)
    dy = _merge_last(dy, weight.value.ndim - inputs)
    dx = _contract(dy, _matrix(ctx, inputs, weight), (-1, -1), x.dtype)
    rows = list(range(x.ndim - 1))
    contract = functools.partial(_contract, axes=(rows, rows), dtype=weight.value.dtype)
    # The first operand is transposed, and with `dy` first so is the result.
    if not tuning(ctx.layout).transposes_operands or x.size <= dy.size + weight.value.size // 2:
        dw = contract(x, dy)
    else:  # The barrier keeps XLA from folding the result's transposition back into the product.
        dw = jax.lax.optimization_barrier(contract(dy, x)).T
    return dx.reshape(shape), replace(weight, value=dw.reshape(weight.value.shape))


_multiply.defvjp(_forward, _backward)


def _contract(a: jax.Array, b: jax.Array, axes: Any, dtype: DTypeLike) -> jax.Array:
    return multiply(functools.partial(jnp.tensordot, axes=axes), a, b, dtype)


def _matrix(ctx: Context, inputs: int, weight: Param) -> jax.Array:
    """To contract two dimensions, such as `heads head`, XLA would copy the weight."""
    return ctx.weight(weight).reshape(math.prod(weight.value.shape[:inputs]), -1)


def _merge_last(x: jax.Array, count: int) -> jax.Array:
    return jax.lax.collapse(x, x.ndim - count, x.ndim)
