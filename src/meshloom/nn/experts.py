"""A mixture of experts: a router sends each token through a few of many gated feed-forwards."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.mlp import ACTIVATIONS, Activation
from meshloom.nn.module import Init, module, static


@module
class Experts:
    router: Annotated[Param, "embed routes"]
    gate: Annotated[Param, "expert embed mlp"]
    up: Annotated[Param, "expert embed mlp"]
    down: Annotated[Param, "expert mlp embed"]
    active: int = static()
    """How many experts each token goes through."""
    activation: Activation = static()
    normalize: bool = static()
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    @classmethod
    def init(
        cls,
        init: Init,
        *,
        embed: int,
        mlp: int,
        experts: int,
        active: int,
        activation: Activation,
        normalize: bool,
    ) -> Self:
        return cls(
            router=(init / "router").for_inputs(embed).normal(embed=embed, routes=experts),
            gate=(init / "gate").for_inputs(embed).normal(expert=experts, embed=embed, mlp=mlp),
            up=(init / "up").for_inputs(embed).normal(expert=experts, embed=embed, mlp=mlp),
            down=(init / "down").for_inputs(mlp).normal(expert=experts, mlp=mlp, embed=embed),
            active=active,
            activation=activation,
            normalize=normalize,
        )

    def __call__(self, x: Float[Array, "batch seq embed"], ctx: Context) -> Float[Array, "batch seq embed"]:
        probabilities = jax.nn.softmax(x.astype(jnp.float32) @ ctx.weight(self.router, jnp.float32))
        weights, chosen = jax.lax.top_k(probabilities, self.active)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True)
        shares = (jax.nn.one_hot(chosen, probabilities.shape[-1]) * weights[..., None]).sum(axis=-2)
        gate, up = (jnp.einsum("bsd,edm->bsem", x, ctx.weight(each)) for each in (self.gate, self.up))
        hidden = ACTIVATIONS[self.activation](gate) * up * shares[..., None].astype(x.dtype)
        return jnp.einsum("bsem,emd->bsd", hidden, ctx.weight(self.down))
