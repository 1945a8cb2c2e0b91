"""The feed-forward half of a block."""

import functools
import math
from collections.abc import Callable
from typing import Literal, Self

import jax
from jaxtyping import Array, Float

from meshloom.nn.context import Context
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
    down: Linear
    activation: Activation = static()

    @classmethod
    def init(cls, init: Init, *, embed: int, mlp: int, activation: Activation) -> Self:
        return cls(
            up=Linear.init(init / "up", {"embed": embed}, {"mlp": mlp}),
            down=Linear.init(init / "down", {"mlp": mlp}, {"embed": embed}),
            activation=activation,
        )

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        hidden = ctx.constrain(self.up(x, ctx), "batch seq mlp")
        # The activation is cheaper to work out again than its three wide intermediates are to keep.
        finish = jax.checkpoint(lambda down, x: down(ACTIVATIONS[self.activation](x), ctx), prevent_cse=False)
        return finish(self.down, hidden)
