"""The feed-forward half of a block."""

import functools
import math
from collections.abc import Callable
from typing import Literal, Self

import jax
from jaxtyping import Array, Float

from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static


def gelu(x: jax.Array) -> jax.Array:
    # jax.nn.gelu goes through erfc, which costs XLA several times as much as erf.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


# Named as in Hugging Face configs.
Activation = Literal["gelu", "gelu_new", "relu", "silu"]
ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@module
class Mlp:
    up: Linear
    gated: Linear | None
    """A second projection, which the activation of the first multiplies (Shazeer, 2020)."""
    down: Linear
    activation: Activation = static()
    dropout: float = static()

    @classmethod
    def init(
        cls,
        init: Init,
        *,
        embed: int,
        mlp: int,
        activation: Activation,
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> Self:
        outer = {"embed": embed}
        inner = {"mlp": mlp}
        return cls(
            up=Linear.init(init / "up", outer, inner, bias=bias),
            gated=Linear.init(init / "gated", outer, inner, bias=bias) if gated else None,
            down=Linear.init(init / "down", inner, outer, bias=bias),
            activation=activation,
            dropout=dropout,
        )

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        # The activation is cheaper to work out again than its three wide intermediates are to keep.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def finish(down: Linear, hidden: jax.Array, gated: jax.Array | None = None) -> jax.Array:
            hidden = ACTIVATIONS[self.activation](hidden)
            return down(dropout(hidden if gated is None else hidden * gated, self.dropout, ctx.noise), ctx)

        ups = [linear for linear in (self.up, self.gated) if linear is not None]
        return finish(self.down, *(ctx.constrain(linear(x, ctx), "batch seq mlp") for linear in ups))
