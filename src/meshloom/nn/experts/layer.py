"""A mixture of experts: a router sends each token through a few of many gated feed-forwards."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Integer

from meshloom.mesh.param import Param
from meshloom.nn.context import Context
from meshloom.nn.experts.feed_forward import NO_EXPERT, Weights, through_experts
from meshloom.nn.experts.statistics import RouterSums
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init, module, static
from meshloom.nn.saving import PRODUCT


@module
class Experts:
    router: Annotated[Param, "embed router_logit"]
    gate: Annotated[Param, "routed_expert embed mlp"]
    up: Annotated[Param, "routed_expert embed mlp"]
    down: Annotated[Param, "routed_expert mlp embed"]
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
            router=(init / "router").for_inputs(embed).normal(embed=embed, router_logit=experts),
            gate=(init / "gate").for_inputs(embed).normal(routed_expert=experts, embed=embed, mlp=mlp),
            up=(init / "up").for_inputs(embed).normal(routed_expert=experts, embed=embed, mlp=mlp),
            down=(init / "down").for_inputs(mlp).normal(routed_expert=experts, mlp=mlp, embed=embed),
            active=active,
            activation=activation,
            normalize=normalize,
        )

    def __call__(
        self, x: Float[Array, "batch seq embed"], is_real: Bool[Array, "batch seq"], ctx: Context
    ) -> tuple[Float[Array, "batch seq embed"], RouterSums]:
        """Padding goes to no expert, gives zeros and is not counted."""
        is_real = is_real[..., None]
        # A choice must flip as seldom as it can, so no dtype or device may round this product further.
        logits = jnp.matmul(x.astype(jnp.float32), ctx.weight(self.router, jnp.float32), precision="highest")
        logits = ctx.constrain(logits, "batch seq")
        probabilities = jax.nn.softmax(logits)

        chosen = jnp.where(is_real, _largest(logits, self.active), NO_EXPERT)
        # Kept wherever the products are. If a recomputed choice flipped, their rows would be out of order.
        chosen = checkpoint_name(chosen, PRODUCT)
        is_chosen = jax.nn.one_hot(chosen, logits.shape[-1], dtype=bool)
        shares = jnp.where(is_chosen, probabilities[:, :, None], 0).sum(axis=-1)
        if self.normalize:
            shares /= jnp.where(is_real, shares.sum(axis=-1, keepdims=True), 1)

        y = through_experts(x, chosen, shares, Weights(self.gate, self.up, self.down), self.activation, ctx)
        log_normalizers = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return y, RouterSums(
            counts=is_chosen.sum(axis=(0, 1, 2)),
            probabilities=jnp.where(is_real, probabilities, 0).sum(axis=(0, 1)),
            squared_log_normalizers=jnp.where(is_real, jnp.square(log_normalizers), 0).sum(),
        )


def _largest(logits: Float[Array, "batch seq experts"], count: int) -> Integer[Array, "batch seq count"]:
    """The indices that `top_k` gives. For that, the partitioner would gather the whole batch."""
    indices = []
    for _ in range(count):
        indices.append(logits.argmax(axis=-1))
        logits = jnp.where(jax.nn.one_hot(indices[-1], logits.shape[-1], dtype=bool), -jnp.inf, logits)
    return jnp.stack(indices, axis=-1)
