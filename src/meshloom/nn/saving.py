"""Marking what `remat="dots"` keeps of a layer for the backward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshloom.nn.context import Context

PRODUCT = "product"
"""What rematerialisation knows the results of matrix products by, apart from attention's scores."""


def saved(x: jax.Array, ctx: Context) -> jax.Array:
    return _saved_as_bits_with_gradient(x) if ctx.saves_memory else checkpoint_name(x, PRODUCT)


def saved_as_bits(x: jax.Array) -> jax.Array:
    """To write one layer of a bfloat16 stack, XLA's CPU back end converts all of it, but not integers."""
    if x.dtype != jnp.bfloat16:
        return checkpoint_name(x, PRODUCT)
    bits = checkpoint_name(jax.lax.bitcast_convert_type(x, jnp.uint16), PRODUCT)
    return jax.lax.bitcast_convert_type(bits, jnp.bfloat16)


_saved_as_bits_with_gradient = jax.custom_jvp(saved_as_bits)


@_saved_as_bits_with_gradient.defjvp
def _unchanged_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return saved_as_bits(primals[0]), tangents[0]
