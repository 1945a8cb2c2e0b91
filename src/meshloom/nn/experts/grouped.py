"""A grouped product: consecutive groups of rows, each times its own matrix.

`jax.lax.ragged_dot` is that too, but on CPUs and GPUs it multiplies every row by every matrix. Where there
is no kernel, loops take each group in tiles of rows, and never read an empty group's matrix.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from meshloom.mesh.tuning import einsum
from meshloom.nn.experts import hopper

_MIN_TILE = 8
_MAX_TILE = 1024


def grouped_product(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups inputs outputs"],
    sizes: Integer[Array, "groups"],
    *,
    in_kernel: bool = False,
) -> Float[Array, "rows outputs"]:
    """Rows after the last group give zeros. The arrays are one device's own, and not inside a `vmap`."""
    return _differentiable(in_kernel, x, matrices, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(in_kernel: bool, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    times_matrices = hopper.times_matrices if in_kernel else _times_matrices
    return times_matrices(x, matrices, sizes, transposed=False)


def _backward(in_kernel: bool, residuals: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, matrices, sizes = residuals
    times_matrices = hopper.times_matrices if in_kernel else _times_matrices
    outer_products = hopper.outer_products if in_kernel else _outer_products
    return times_matrices(dy, matrices, sizes, transposed=True), outer_products(x, dy, sizes), None


_differentiable.defvjp(lambda in_kernel, *inputs: (_differentiable(in_kernel, *inputs), inputs), _backward)


@functools.partial(jax.jit, static_argnames="transposed")
def _times_matrices(x: jax.Array, matrices: jax.Array, sizes: jax.Array, *, transposed: bool) -> jax.Array:
    dtype = x.dtype
    formula = "ri,oi->ro" if transposed else "ri,io->ro"
    outputs = matrices.shape[1 if transposed else 2]
    x, zeros = map(_as_bits, (x, jnp.zeros((len(x), outputs), dtype)))

    def write_group(group: jax.Array, y: jax.Array) -> jax.Array:
        # Without the barrier, XLA would copy all the matrices as bits before the loop.
        every, group = jax.lax.optimization_barrier((matrices, group))
        matrix = _from_bits(_as_bits(every)[group], dtype)

        def write_tile(start: jax.Array, is_member: jax.Array, y: jax.Array) -> jax.Array:
            rows = _from_bits(_tile(x, start, is_member), dtype)
            product = _as_bits(einsum(formula, rows, matrix, dtype))
            merged = jnp.where(is_member, product, _tile(y, start, is_member))
            return jax.lax.dynamic_update_slice_in_dim(y, merged, start, axis=0)

        return _for_tiles(write_tile, y, sizes, group, rows=len(x))

    return _from_bits(_for_groups(write_group, zeros, sizes), dtype)


@jax.jit
def _outer_products(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
    """`x.T @ dy` for each group."""
    dtype = x.dtype
    shape = (x.shape[1], dy.shape[1])
    x, dy, zeros = map(_as_bits, (x, dy, jnp.zeros((len(sizes), *shape), dtype)))

    def add_tile(start: jax.Array, is_member: jax.Array, total: jax.Array) -> jax.Array:
        members = _from_bits(jnp.where(is_member, _tile(x, start, is_member), 0), dtype)
        # XLA's CPU back end has a slower kernel for a first operand that it must transpose itself.
        columns = jax.lax.optimization_barrier(members.T)
        return total + einsum("ir,ro->io", columns, _from_bits(_tile(dy, start, is_member), dtype))

    def write_group(group: jax.Array, products: jax.Array) -> jax.Array:
        total = _for_tiles(add_tile, jnp.zeros(shape, jnp.float32), sizes, group, rows=len(x))
        return jax.lax.dynamic_update_index_in_dim(products, _as_bits(total.astype(dtype)), group, axis=0)

    return _from_bits(_for_groups(write_group, zeros, sizes), dtype)


def _for_groups(body: Callable[[jax.Array, Any], Any], carry: Any, sizes: jax.Array) -> Any:
    """Only those that have rows."""
    (groups,) = jnp.nonzero(sizes, size=len(sizes))
    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), lambda n, carry: body(groups[n], carry), carry)


def _for_tiles(body: Callable[..., Any], carry: Any, sizes: jax.Array, group: jax.Array, *, rows: int) -> Any:
    """Large tiles while they are full, and then small ones. `body` is told which rows are the group's."""
    stop = jnp.cumsum(sizes)[group]
    first = stop - sizes[group]

    def step(tile: int, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        done, carry = state
        start = jnp.minimum(done, rows - tile)
        numbers = start + jnp.arange(tile)[:, None]
        return done + tile, body(start, (done <= numbers) & (numbers < stop), carry)

    large, small = _tile_sizes(rows, len(sizes))
    state = (first, carry)
    if large > small:
        state = jax.lax.while_loop(lambda s: s[0] + large <= stop, functools.partial(step, large), state)
    return jax.lax.while_loop(lambda s: s[0] < stop, functools.partial(step, small), state)[1]


def _tile_sizes(rows: int, groups: int) -> tuple[int, int]:
    """Each tile reads a whole matrix, and a group's last one is half empty on average."""
    mean = 1 << (max(rows // groups, 1).bit_length() - 1)
    large = min(max(mean // 2, _MIN_TILE), _MAX_TILE, rows)
    return large, min(max(large // 4, _MIN_TILE), rows)


def _tile(x: jax.Array, start: jax.Array, is_member: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, start, len(is_member))


def _as_bits(x: jax.Array) -> jax.Array:
    """To read or write part of a bfloat16 array, XLA's CPU back end converts all of it, but not integers."""
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def _from_bits(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, dtype)
