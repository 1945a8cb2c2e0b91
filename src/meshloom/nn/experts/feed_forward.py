"""Tokens through the experts that were chosen for them. None is dropped, however uneven the choices.

The backward pass is written out. It gathers weights and tokens again, where JAX would keep them, and JAX
cannot differentiate a loop whose length follows the load.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Integer

from meshloom.mesh.expert_parallel import COPIES, ExpertParallel
from meshloom.mesh.param import EXPERT, Param
from meshloom.nn.context import Context
from meshloom.nn.experts.dispatch import Dispatch
from meshloom.nn.experts.grouped import grouped_product
from meshloom.nn.mlp import ACTIVATIONS, Activation
from meshloom.nn.saving import saved

NO_EXPERT = -1
_HEADROOM = 1.25  # A chunk holds this many times a device's even share of the rows, so most often one does.
_TOKENS = "batch seq"
_HIDDEN = "batch seq _ mlp"

Hidden = tuple[jax.Array, jax.Array]
"""The products with `gate` and `up`, in the order of the rows."""


class Weights(NamedTuple):
    gate: Any
    up: Any
    down: Any


def through_experts(
    x: Float[Array, "batch seq embed"],
    chosen: Integer[Array, "batch seq active"],
    shares: Float[Array, "batch seq active"],
    weights: Weights,
    activation: Activation,
    ctx: Context,
) -> Float[Array, "batch seq embed"]:
    """For each token, the sum of its chosen experts' outputs, each times its share."""
    split = ExpertParallel(ctx.layout)
    padded = (split.padded(x, 0), split.padded(chosen, NO_EXPERT), split.padded(shares, 0))
    y = _routed(ctx.untraced, activation, *padded, weights)
    return y[: x.shape[0], : x.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _routed(
    ctx: Context, activation: Activation, x: jax.Array, chosen: jax.Array, shares: jax.Array, params: Weights
) -> jax.Array:
    return _forward(ctx, activation, x, chosen, shares, params)[0]


def _forward(
    ctx: Context, activation: Activation, x: jax.Array, chosen: jax.Array, shares: jax.Array, params: Weights
) -> tuple[jax.Array, Any]:
    split = ExpertParallel(ctx.layout)
    peers = split.ways(EXPERT)

    def compute(x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: Weights) -> Any:
        def of_chunk(dispatch: Dispatch) -> tuple[jax.Array, Hidden]:
            hidden = _project_up(ctx, dispatch, x, weights.gate, weights.up)
            return _project_down(ctx, dispatch, activation, hidden, shares, weights.down), hidden

        dispatch = Dispatch.of(chosen, len(weights.up))
        if peers == 1:
            return of_chunk(dispatch)
        # The hidden values are not kept: there would have to be room for all the peers' tokens.
        return _sum_over_chunks(lambda chunk: of_chunk(chunk)[0], dispatch, peers), None

    def on_device(x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: Weights) -> Any:
        y, hidden = _outside_vmap(compute)(*_gathered(split, x, chosen, shares, weights))
        return split.scatter(y, x), jax.tree.map(lambda rows: rows.reshape(*chosen.shape, -1), hidden)

    inputs = (_TOKENS, _TOKENS, _TOKENS, _dims(params))
    forward = split.on_each_device(on_device, inputs=inputs, outputs=(_TOKENS, _HIDDEN))
    y, hidden = forward(x, chosen, shares, Weights(*map(ctx.weight, params)))
    hidden = jax.tree.map(lambda each: saved(each, ctx), hidden)
    return y, (x, chosen, shares, params, hidden)


def _backward(ctx: Context, activation: Activation, residuals: Any, dy: jax.Array) -> Any:
    x, chosen, shares, params, kept = residuals
    split = ExpertParallel(ctx.layout)
    peers = split.ways(EXPERT)

    def compute(
        x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: Weights, dy: jax.Array, kept: Any
    ) -> Any:
        def of_chunk(dispatch: Dispatch) -> tuple[jax.Array, jax.Array, Weights]:
            # The compiler drops the forward products whose results are not used.
            hidden, back_up = jax.vjp(
                functools.partial(_project_up, ctx, dispatch), x, weights.gate, weights.up
            )
            project_down = functools.partial(_project_down, ctx, dispatch, activation)
            _, back_down = jax.vjp(project_down, kept or hidden, shares, weights.down)
            dhidden, dshares, ddown = back_down(dy)
            dx, dgate, dup = back_up(dhidden)
            return dx, dshares, Weights(dgate, dup, ddown)

        dispatch = Dispatch.of(chosen, len(weights.up))
        return of_chunk(dispatch) if peers == 1 else _sum_over_chunks(of_chunk, dispatch, peers)

    def on_device(
        x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: Weights, dy: jax.Array, kept: Any
    ) -> Any:
        kept = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 3), kept)
        gathered = _gathered(split, x, chosen, shares, weights)
        dx, dshares, dweights = _outside_vmap(compute)(*gathered, split.gather(dy), kept)
        return split.scatter(dx, x), split.scatter(dshares, shares), jax.tree.map(lambda d: d[None], dweights)

    def summed(param: Param, of_copies: jax.Array) -> Param:
        return replace(param, value=of_copies.astype(param.value.dtype).sum(axis=0))

    inputs = (_TOKENS, _TOKENS, _TOKENS, _dims(params), _TOKENS, _HIDDEN)
    outputs = (_TOKENS, _TOKENS, _dims(params, COPIES))
    backward = split.on_each_device(on_device, inputs=inputs, outputs=outputs)
    dx, dshares, dweights = backward(x, chosen, shares, Weights(*map(ctx.weight, params)), dy, kept)
    return dx, None, dshares, Weights(*map(summed, params, dweights))


_routed.defvjp(_forward, _backward)


def _project_up(ctx: Context, dispatch: Dispatch, x: jax.Array, gate: jax.Array, up: jax.Array) -> Hidden:
    rows = dispatch.to_rows(x)
    product = functools.partial(grouped_product, sizes=dispatch.sizes, in_kernel=ctx.grouped_kernel)
    return product(rows, gate), product(rows, up)


def _project_down(
    ctx: Context,
    dispatch: Dispatch,
    activation: Activation,
    hidden: Hidden,
    shares: jax.Array,
    down: jax.Array,
) -> jax.Array:
    gate, up = hidden
    # Applied before the last product, a share has a gradient that does not need that product's result.
    share = shares.ravel()[dispatch.choices, None]
    weighted = (ACTIVATIONS[activation](gate) * up).astype(jnp.float32) * share
    rows = grouped_product(weighted.astype(up.dtype), down, dispatch.sizes, in_kernel=ctx.grouped_kernel)
    return dispatch.to_tokens(rows)


def _sum_over_chunks(function: Callable[[Dispatch], Any], dispatch: Dispatch, peers: int) -> Any:
    """As many as this device's experts have rows for, so that an uneven load costs time and not memory."""
    size = math.ceil(_HEADROOM * len(dispatch.choices) / peers)

    def add(number: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, function(dispatch.chunk(number, size)))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, dispatch))
    return jax.lax.fori_loop(0, -(-dispatch.sizes.sum() // size), add, zeros)


def _outside_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replicas and stages are a `vmap` with one entry on a device. In it, loops would copy all they hold."""
    return sequential_vmap(function)


def _gathered(
    split: ExpertParallel, x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: Weights
) -> tuple[jax.Array, jax.Array, jax.Array, Weights]:
    """With the experts numbered from this device's first."""
    first = split.first_expert(len(weights.up))
    return split.gather(x), split.gather(chosen) - first, split.gather(shares), weights


def _dims(params: Weights, *leading: str) -> Weights:
    return Weights(*(" ".join((*leading, *param.dims)) for param in params))
