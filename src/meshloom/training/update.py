"""From a step's gradient to the next state: clipping, the optimizer, and skipping what is not finite."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.param import cast
from meshloom.nn.module import module
from meshloom.training.guard import Guard, Health, in_ranges
from meshloom.training.metrics import Metrics, loss_terms
from meshloom.training.state import State


@module
class StepOutput:
    metrics: Metrics
    grad_norm: jax.Array
    learning_rate: jax.Array | None
    skipped: jax.Array
    health: Health
    finite: jax.Array
    """For each weight: whether its gradient was finite, and whether its new value was."""


@module
class Candidate:
    """What a step makes of the state, if it is applied."""

    trainable: Any
    optimizer_state: Any


def squared_norms(grads: Any, health: Health, *, guard: Guard) -> jax.Array:
    """Of each weight's gradient, without the loss scale."""
    scale = guard.scale(health)
    return jnp.stack([jnp.square(grad / scale).sum() for grad in jax.tree.leaves(grads)])


def propose(state: State, grads: Any, squares: jax.Array, *, guard: Guard) -> Candidate:
    trainable = state.frozen.trainable(state.model)
    weights = cast(trainable, jnp.float32)
    clipping = 1 if guard.clip is None else guard.clip / jnp.maximum(jnp.sqrt(squares.sum()), guard.clip)
    grads = optax.tree.scale(clipping / guard.scale(state.health), grads)
    # The schedule is given the step. The optimizer's own count stands still when a step is skipped.
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, optimizer_state = optimizer.update(grads, state.optimizer_state, weights, step=state.step)
    return Candidate(optax.tree.cast_like(optax.apply_updates(weights, updates), trainable), optimizer_state)


def are_finite(candidate: Candidate, *, guard: Guard) -> Any:
    """For each of its weights."""
    return jax.tree.map(lambda x: jnp.isfinite(x).all() if guard.may_overflow else True, candidate.trainable)


def apply_if_finite(
    state: State,
    candidate: Candidate,
    metrics: Metrics,
    squares: jax.Array,
    finite_weights: Any,
    *,
    guard: Guard,
) -> tuple[State, StepOutput]:
    number = state.step + 1
    norm = jnp.sqrt(squares.sum())
    finite = jnp.stack([jnp.isfinite(squares), jnp.array(jax.tree.leaves(finite_weights))])
    totals = jnp.stack([norm, *(term.total for term in loss_terms(metrics).values())])
    all_finite = finite.all() & jnp.isfinite(totals).all()
    enabled = (number > 0) & ~in_ranges(number, guard.skip)  # Number 0 is a dry run.
    applied = all_finite & enabled
    unchanged = Candidate(state.frozen.trainable(state.model), state.optimizer_state)
    chosen = optax.tree.where(applied, candidate, unchanged)
    model = state.frozen.merged(state.model, chosen.trainable)
    health = guard.advance(state.health, finite=all_finite, enabled=enabled)
    state = replace(state, step=number, model=model, optimizer_state=chosen.optimizer_state, health=health)
    learning_rate = _learning_rate(candidate.optimizer_state)
    return state, StepOutput(metrics, norm, learning_rate, skipped=~applied, health=health, finite=finite)


def _learning_rate(optimizer_state: Any) -> jax.Array | None:
    def is_array(path: Any, value: Any) -> bool:
        return isinstance(value, jax.Array)

    found = optax.tree.get_all_with_path(optimizer_state, "learning_rate", is_array)
    return next((rate for _, rate in found), None)
