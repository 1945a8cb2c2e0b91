"""A linear map between named dimensions."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.module import Init, full, module


@module
class Linear:
    weight: Param
    bias: Param

    @classmethod
    def init(cls, init: Init, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> Self:
        return cls(weight=init.normal(**inputs, **outputs), bias=full(0, **outputs))

    def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
        inputs, outputs = len(self.weight.dims) - len(self.bias.dims), len(self.bias.dims)

        def multiply(x: jax.Array, weight: Param) -> jax.Array:
            return jnp.tensordot(x, ctx.weight(weight), inputs)

        # The backward pass gathers the weight again. Kept instead, all layers would lie whole on each device.
        y = jax.checkpoint(multiply, prevent_cse=False)(x, self.weight)
        return y + jnp.expand_dims(ctx.weight(self.bias), range(y.ndim - outputs))
