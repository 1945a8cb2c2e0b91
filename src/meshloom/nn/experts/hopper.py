"""Grouped products in the kernels that JAX has for Hopper GPUs, in 16 bits."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

_BLOCK = 128


@functools.partial(jax.jit, static_argnames="transposed")
def times_matrices(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups _ _"],
    sizes: Integer[Array, "groups"],
    *,
    transposed: bool,
) -> Float[Array, "rows outputs"]:
    outputs = matrices.shape[1 if transposed else 2]
    kernel = _kernel("ragged_dot")
    y = kernel(_padded(x), _padded(matrices), group_sizes=sizes, transpose_rhs=transposed, **_tiling(outputs))
    is_written = jnp.arange(len(x))[:, None] < sizes.sum()
    return jnp.where(is_written, y[: len(x), :outputs], 0)


@jax.jit
def outer_products(
    x: Float[Array, "rows inputs"], dy: Float[Array, "rows outputs"], sizes: Integer[Array, "groups"]
) -> Float[Array, "groups inputs outputs"]:
    inputs = x.shape[1]
    outputs = dy.shape[1]
    kernel = _kernel("transposed_ragged_dot")
    return kernel(_padded(x), _padded(dy), group_sizes=sizes, **_tiling(outputs))[:, :inputs, :outputs]


def _kernel(name: str) -> Any:
    """Imported on use, so that a JAX that has moved it fails the kernel's trial, and nothing else."""
    return getattr(importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu"), name)


def _tiling(outputs: int) -> dict[str, int]:
    """Within 10% of the best that was tried on an H100, with 8 large experts and with 128 small ones."""
    return {
        "block_m": _BLOCK,
        "block_n": _BLOCK,
        "block_k": 64,
        "max_concurrent_steps": 4,
        "grid_block_n": math.gcd(-(-outputs // _BLOCK), 8),
    }


def _padded(x: jax.Array) -> jax.Array:
    """To whole blocks in its last two dimensions."""
    return jnp.pad(x, [(0, -size % _BLOCK if axis >= x.ndim - 2 else 0) for axis, size in enumerate(x.shape)])
