"""Keeping training stable: loss scaling, gradient clipping, and skipping steps that are not finite."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp

from meshloom.nn.module import module

FIRST_SCALE = 2.0**15
MAX_SCALE = 2.0**24
STEPS_TO_GROW = 2000


@module
class Health:
    """The loss scale and the counts of good and bad steps, which are part of the training state."""

    loss_scale: jax.Array
    good_in_a_row: jax.Array
    bad_in_a_row: jax.Array
    """Not counting steps at which the loss scale backed off."""
    skipped: jax.Array

    @classmethod
    def init(cls) -> Self:
        return cls(jnp.float32(FIRST_SCALE), jnp.int32(0), jnp.int32(0), jnp.int32(0))


@dataclass(frozen=True, kw_only=True)
class Guard:
    clip: float | None = None
    loss_scale: float | Literal["dynamic"] = 1.0
    skip: Sequence[range] = ()
    """Steps, counted from 1, that make no update."""
    inject_nan: Sequence[range] = ()
    may_overflow: bool = True
    """Whether a finite gradient can lead to weights that are not. Checking doubles the update's cost."""

    def scale(self, health: Health) -> jax.Array:
        return health.loss_scale if self.loss_scale == "dynamic" else jnp.float32(self.loss_scale)

    def advance(self, health: Health, *, finite: jax.Array, enabled: jax.Array) -> Health:
        """The health after a step. One in `skip` is not `enabled`, and counts as neither good nor bad."""
        good = enabled & finite
        bad = enabled & ~finite
        streak = jnp.where(bad, 0, health.good_in_a_row + good)
        dynamic = self.loss_scale == "dynamic"
        backs_off = dynamic & bad & (health.loss_scale > 1)
        grows = dynamic & good & (streak % STEPS_TO_GROW == 0) & (health.loss_scale < MAX_SCALE)
        factor = jnp.where(backs_off, 0.5, jnp.where(grows, 2, 1))
        return Health(
            loss_scale=health.loss_scale * factor,
            good_in_a_row=streak,
            bad_in_a_row=jnp.where(good, 0, health.bad_in_a_row + (bad & ~backs_off)),
            skipped=health.skipped + ~good,
        )


def in_ranges(step: jax.Array, ranges: Sequence[range]) -> jax.Array:
    return jnp.array([(steps.start <= step) & (step < steps.stop) for steps in ranges], bool).any()
