"""The feed-forward half of a block."""

import functools
import math
from collections.abc import Callable
from typing import Literal, Self

import jax
from jaxtyping import Array, Float

from meshloom.mesh.tuning import tuning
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
    """`down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))` (Shazeer, 2020)."""

    gate: Linear | None
    up: Linear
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
        # These two names decide the first weights, and so stay as they were released.
        activated = Linear.init(init / "up", outer, inner, bias=bias)
        multiplied = Linear.init(init / "gated", outer, inner, bias=bias) if gated else None
        return cls(
            gate=activated if multiplied else None,
            up=multiplied or activated,
            down=Linear.init(init / "down", inner, outer, bias=bias),
            activation=activation,
            dropout=dropout,
        )

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        def activate(gate: jax.Array | None, up: jax.Array) -> jax.Array:
            activation = ACTIVATIONS[self.activation]
            return activation(up) if gate is None else activation(gate) * up

        if ctx.unroll and tuning(ctx.layout).recomputes:
            activate = jax.checkpoint(activate)  # Outside a scan, XLA would keep the tanh or the sigmoid.

        # The activation is cheaper to work out again than its three wide intermediates are to keep.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def project_down(down: Linear, gate: jax.Array | None, up: jax.Array) -> jax.Array:
            return down(dropout(activate(gate, up), self.dropout, ctx.noise), ctx)

        gate = ctx.constrain(self.gate(x, ctx), "batch seq mlp") if self.gate else None
        up = ctx.constrain(self.up(x, ctx), "batch seq mlp")
        return project_down(self.down, gate, up)
