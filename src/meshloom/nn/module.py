"""What a layer is made of: a frozen dataclass that is a pytree, and weights drawn by their paths."""

import zlib
from dataclasses import MISSING, dataclass, field, replace
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from meshloom.mesh.param import Param

T = TypeVar("T")


def static(*, default: Any = MISSING) -> Any:
    """A field that is a setting, and not an array."""
    return field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def module(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


@dataclass(frozen=True)
class Init:
    """Draws weights. `init / "query"` is the source for that part, whatever else the model has.

    The names decide the weights that a seed gives, so they are part of the run format.
    """

    key: jax.Array
    std: float
    by_inputs: bool = False
    """Whether a matrix's deviation is `std` over the square root of its number of inputs."""

    def __truediv__(self, part: str | jax.Array) -> Self:
        number = zlib.crc32(part.encode()) if isinstance(part, str) else part
        return replace(self, key=jax.random.fold_in(self.key, number))

    def for_inputs(self, count: int) -> Self:
        return replace(self, std=self.std * count**-0.5) if self.by_inputs else self

    def normal(self, **sizes: int) -> Param:
        """Cut off at two standard deviations, as in the original BERT."""
        value = jax.random.truncated_normal(self.key, -2, 2, tuple(sizes.values()), jnp.float32)
        return Param(self.std * value, tuple(sizes))


def full(value: float, **sizes: int) -> Param:
    return Param(jnp.full(tuple(sizes.values()), value, jnp.float32), tuple(sizes))
