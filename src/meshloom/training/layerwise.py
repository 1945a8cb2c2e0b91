"""The parts of LAMB and Adafactor that take statistics over a weight.

optax would see a stack of layers or experts as one tensor, with padding in it and with attention's matrices
in three dimensions. These follow the dimension names instead: one statistic for each original matrix.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshloom.mesh.param import EXPERT, LAYER, VOCAB, Param, is_param, map_params, named_params

_MIN_WEIGHT_SCALE = 1e-3


def scale_by_trust_ratio(*, vectors: bool) -> optax.GradientTransformation:
    """LAMB (You et al., 2020): an update as large as its weight, unless either is zero.

    With `vectors` also for biases and norms, so that a bias that starts at zero hardly moves.
    """

    def scale(update: Param, weight: Param) -> Param:
        if len(weight.sides) <= 1 and not vectors:
            return update
        update_rms = _rms(update)
        weight_rms = _rms(weight)
        ratio = jnp.where((update_rms == 0) | (weight_rms == 0), 1, weight_rms / update_rms)
        return replace(update, value=update.value * ratio)

    return optax.stateless(lambda updates, weights: map_params(scale, updates, weights))


class AdafactorState(NamedTuple):
    steps: jax.Array
    moments: dict[str, tuple[Param, ...]]
    """For each weight, the mean squared gradient: by row and by column for a large matrix, or else whole."""


def scale_by_adafactor(
    *, decay: float, step_offset: int, epsilon: float, scale_parameter: bool, min_factored_size: int
) -> optax.GradientTransformation:
    """Adafactor (Shazeer and Stern, 2018), with clipped updates, and no first moment."""

    def moment_dims(param: Param) -> tuple[tuple[str, ...], ...]:
        """The dimensions that each of a weight's moments is a mean over."""
        factored = len(param.sides) == 2 and min(map(param.count, param.sides)) >= min_factored_size
        return param.sides if factored else ((),)

    def init(weights: Any) -> AdafactorState:
        def zeros(weight: Param) -> tuple[Param, ...]:
            return tuple(
                _without_dims(weight, jnp.zeros_like(_mean(weight, over)), over)
                for over in moment_dims(weight)
            )

        moments = {name: zeros(weight) for name, weight in named_params(weights).items()}
        return AdafactorState(jnp.zeros((), jnp.int32), moments)

    def update(grads: Any, state: AdafactorState, weights: Any) -> tuple[Any, AdafactorState]:
        beta2 = 1 - (jnp.maximum(state.steps - step_offset, 0) + 1.0) ** -decay

        def update_moments(grad: Param, moments: tuple[Param, ...]) -> tuple[Param, ...]:
            squared = replace(grad, value=jnp.square(grad.value))
            means = [_without_dims(grad, _mean(squared, over), over) for over in moment_dims(grad)]
            pairs = zip(moments, [mean.value + epsilon for mean in means], strict=True)
            return tuple(replace(old, value=beta2 * old.value + (1 - beta2) * new) for old, new in pairs)

        def scale(grad: Param, moments: tuple[Param, ...], weight: Param) -> Param:
            value = grad.value
            for moment, over in zip(moments, moment_dims(grad), strict=True):
                # The padding's moment is zero after a restore, and its gradient always.
                factor = jnp.where(moment.value > 0, jax.lax.rsqrt(moment.value), 0)
                value *= jnp.expand_dims(factor, _axes(grad, over))
            if len(moments) == 2:
                overall = _mean(moments[0], grad.sides[1])
                value *= jnp.expand_dims(jnp.sqrt(overall), _axes(grad, grad.sides[0]))
            value /= jnp.maximum(_rms(replace(grad, value=value)), 1)
            if scale_parameter:
                value *= jnp.maximum(_rms(weight), _MIN_WEIGHT_SCALE)
            return replace(grad, value=value)

        by_name = named_params(grads)
        weights = named_params(weights)
        moments = {name: update_moments(grad, state.moments[name]) for name, grad in by_name.items()}
        updates = [scale(grad, moments[name], weights[name]) for name, grad in by_name.items()]
        structure = jax.tree.structure(grads, is_leaf=is_param)
        return jax.tree.unflatten(structure, updates), AdafactorState(state.steps + 1, moments)

    return optax.GradientTransformation(init, update)


def _axes(param: Param, dims: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(param.dims.index(dim) for dim in dims)


def _mean(param: Param, dims: tuple[str, ...]) -> jax.Array:
    return param.value.sum(_axes(param, dims), keepdims=True) / param.count(dims)


def _rms(param: Param) -> jax.Array:
    squared = replace(param, value=jnp.square(param.value))
    return jnp.sqrt(_mean(squared, tuple(dim for dim in param.dims if dim not in (LAYER, EXPERT))))


def _without_dims(param: Param, reduced: jax.Array, dims: tuple[str, ...]) -> Param:
    """A reduction of `param` over `dims`, with the names that are left, so that it is sharded like them."""
    remaining = tuple(dim for dim in param.dims if dim not in dims)
    return Param(reduced.squeeze(_axes(param, dims)), remaining, param.padding if VOCAB in remaining else 0)
