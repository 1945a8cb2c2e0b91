"""Tokens in the order of their experts, and back. A token has a row for each expert that it goes through."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.nn.module import module


@module
class Dispatch:
    choices: Integer[Array, "rows"]
    """For each row, which of all the tokens' choices it is, counted through [tokens, active]."""
    rows: Integer[Array, "tokens active"]
    """The inverse. A choice that has no row here has a number out of range."""
    sizes: Integer[Array, "experts"]
    """Each expert's number of rows. Those that follow them all go to no expert."""

    @classmethod
    def of(cls, chosen: Integer[Array, "tokens active"], experts: int) -> Self:
        """A choice that is out of range is that of padding, or of another device's expert."""
        keys = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
        choices = jnp.argsort(keys, stable=True)
        sizes = (keys[:, None] == jnp.arange(experts)[None]).sum(axis=0)
        return cls(choices, jnp.argsort(choices).reshape(chosen.shape), sizes)

    def chunk(self, number: jax.Array, size: int) -> "Dispatch":
        start = number * size
        choices = jax.lax.dynamic_slice_in_dim(jnp.pad(self.choices, (0, size)), start, size)
        ends = jnp.clip(jnp.cumsum(self.sizes) - start, 0, size)
        return Dispatch(choices, self.rows - start, jnp.diff(ends, prepend=0))

    def to_rows(self, x: Float[Array, "tokens width"]) -> Float[Array, "rows width"]:
        return _to_rows(x, self)

    def to_tokens(self, y: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        """The sum of each token's rows."""
        return _to_tokens(y, self)


# Each is the other's gradient. JAX's own would be a scatter, which is slow, and on a GPU adds in any order.
@jax.custom_vjp
def _to_rows(x: jax.Array, dispatch: Dispatch) -> jax.Array:
    active = dispatch.rows.shape[1]
    return x.at[dispatch.choices // active].get(mode="promise_in_bounds")


@jax.custom_vjp
def _to_tokens(y: jax.Array, dispatch: Dispatch) -> jax.Array:
    def of_choice(rows: jax.Array) -> jax.Array:
        return y.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)

    first, *others = map(of_choice, dispatch.rows.T)
    return sum(others, first).astype(y.dtype)


_to_rows.defvjp(lambda x, at: (_to_rows(x, at), at), lambda at, dy: (_to_tokens(dy, at), None))
_to_tokens.defvjp(lambda y, at: (_to_tokens(y, at), at), lambda at, dx: (_to_rows(dx, at), None))
