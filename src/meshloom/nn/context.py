"""How one pass through a model is computed. It is an argument, so that nothing is held in global state."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Integer, UInt32

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.nn.dropout import Noise, mix

Remat = Literal["none", "dots", "full"]


@dataclass(frozen=True)
class Context:
    layout: Layout = field(default_factory=Layout)
    dtype: DTypeLike = jnp.float32
    remat: Remat = "none"
    step_bits: jax.Array | None = None
    """A hash of the seed and the step while training, and None in evaluation."""
    noise: Noise | None = None

    def weight(self, param: Param, dtype: DTypeLike | None = None) -> jax.Array:
        """A weight in the dtype and layout to compute with. Under FSDP, this is where it is gathered."""
        return self.layout.constrain(param.value.astype(dtype or self.dtype), param.dims)

    def constrain(self, x: jax.Array, dims: str) -> jax.Array:
        return self.layout.constrain(x, dims.split())

    def for_tokens(
        self, examples: UInt32[Array, "batch seq"], positions: Integer[Array, "batch seq"]
    ) -> Self:
        """Turn dropout on, if this is training, given each token's example and its position there."""
        if self.step_bits is None:
            return self
        return replace(self, noise=Noise(mix(mix(examples, self.step_bits), positions)))

    def __truediv__(self, site: str | jax.Array) -> Self:
        """The context of a part of the model, which has noise of its own."""
        return self if self.noise is None else replace(self, noise=self.noise / site)
