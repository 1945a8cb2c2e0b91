"""Muon (Jordan et al., 2024): a hidden matrix moves along its momentum, with the singular values evened out.

As in layerwise.py, a matrix is one layer's or expert's, with `heads head` as one side.
"""

import functools
import math
import re
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from meshloom.errors import require
from meshloom.mesh.dim_patterns import paths_matching
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT, LAYER, VOCAB, Param, dotted, is_param, map_params, named_arrays
from meshloom.mesh.whole_layers import on_whole_layers

_TABLE_DIMS = {VOCAB, "positions", "types", "buckets", "classes", "router_logit"}
"""A weight with one of these is an embedding or an output head, whose rows are learnt each by itself.

A router is such a head. Its gradient sums to zero over the experts, and Muon would magnify what rounding
leaves in that direction.
"""
_ADAMW_RMS = 0.2  # Of a usual update. With this size, AdamW's rate and decay carry over (Liu et al., 2025).
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MIN_NORM = 1e-7

# The iteration magnifies rounding, so an accelerator must not drop bits of float32.
_multiply = functools.partial(jnp.matmul, precision="highest")


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.01,
    momentum: float = 0.95,
    adamw: str | None = None,
) -> optax.GradientTransformation:
    """`--optimizer muon` for a model of your own, whose weights may be plain arrays.

    Nothing tells a plain embedding or output head from a hidden matrix, so give `adamw`, a regular expression
    that is found in their dotted paths.
    """

    def are_decayed(weights: Any) -> Any:
        return map_params(lambda x: (len(x.sides) if is_param(x) else x.ndim) > 1, weights)

    return optax.chain(
        scale_by_muon(momentum, others=optax.scale_by_adam(eps=1e-6), excluded=adamw),
        optax.add_decayed_weights(weight_decay, are_decayed),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_muon(
    momentum: float,
    *,
    others: optax.GradientTransformation,
    excluded: str | None = None,
    layout: Layout | None = None,
    dtype: DTypeLike = jnp.float32,
) -> optax.GradientTransformation:
    """`others` is for all but the hidden matrices. With a `layout`, its devices share out the layers.

    The matrices are orthogonalised in `dtype`.
    """

    def label(path: Any, weight: Param | jax.Array) -> str:
        if excluded is not None and re.search(excluded, dotted(path)):
            return "others"
        if isinstance(weight, Param):
            return "matrices" if is_hidden_matrix(weight) else "others"
        require(
            weight.ndim <= 2,
            f"{dotted(path)} has the shape {weight.shape}, and Muon cannot tell which matrices that holds. "
            "Make it an ml.Param, as with the names layer, embed and mlp, or match it with `adamw`.",
        )
        return "matrices" if weight.ndim == 2 else "others"

    def labels(weights: Any) -> Any:
        if excluded is not None:
            _require_match(excluded, list(named_arrays(weights)))
        return jax.tree.map_with_path(label, weights, is_leaf=is_param)

    def direction(update: Param | jax.Array) -> Param | jax.Array:
        return _of_layers(update, layout, dtype) if isinstance(update, Param) else _of_matrices(update, dtype)

    matrices = optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: map_params(direction, updates)),
    )
    return optax.partition({"matrices": matrices, "others": others}, labels)


def is_hidden_matrix(weight: Param) -> bool:
    return len(weight.sides) == 2 and _TABLE_DIMS.isdisjoint(weight.dims)


def _require_match(pattern: str, paths: list[str]) -> None:
    matches = paths_matching(pattern, paths)
    require(matches, f"The pattern {pattern!r} matches no weight. They are: {', '.join(paths[:20])}.")


def _of_layers(update: Param, layout: Layout | None, dtype: DTypeLike) -> Param:
    """The update of a matrix, or of each in a stack."""
    row_dims, column_dims = update.sides
    stacked = tuple(dim for dim in (LAYER, EXPERT) if dim in update.dims)

    def of_stack(x: jax.Array) -> jax.Array:
        columns = math.prod(x.shape[-len(column_dims) :])
        rows = math.prod(x.shape[-len(row_dims + column_dims) : -len(column_dims)])
        return _of_matrices(x.reshape(-1, rows, columns), dtype).reshape(x.shape)

    if not stacked:
        return replace(update, value=of_stack(update.value))
    axes = tuple(map(update.dims.index, stacked))
    first = tuple(range(len(stacked)))
    stack = Param(jnp.moveaxis(update.value, axes, first), (*stacked, *row_dims, *column_dims))
    value = of_stack(stack.value) if layout is None else on_whole_layers(layout, of_stack, stack)
    return replace(update, value=jnp.moveaxis(value, first, axes))


def _of_matrices(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    # An orthogonal matrix's root mean square is one over the root of its longer side.
    return _ADAMW_RMS * max(x.shape[-2:]) ** 0.5 * orthogonalize(x, dtype)


def orthogonalize(x: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Five Newton-Schulz steps on the last two dimensions, which take the singular values to about 1."""
    rows, columns = x.shape[-2:]
    if rows > columns:
        return orthogonalize(x.mT, dtype).mT
    x /= jnp.maximum(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True), _MIN_NORM)
    # Staying with the Gram matrix trades two products with the long side for three small ones. Each such step
    # multiplies its rounding errors by 12, so it is formed again on the way, and in 16 bits at every step.
    rounds = (2, 3) if columns > 1.5 * rows and dtype == jnp.float32 else (1, 1, 1, 1, 1)
    result = x.astype(dtype)
    for steps in rounds:
        result = _multiply(_newton_schulz_factor(_multiply(result, result.mT), steps), result)
    return result.astype(x.dtype)


def _newton_schulz_factor(gram: jax.Array, steps: int) -> jax.Array:
    """What some steps multiply a matrix by, given only its product with its transpose."""
    a, b, c = _COEFFICIENTS
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    factor = a * identity + b * gram + c * _multiply(gram, gram)
    if steps == 1:
        return factor
    next_gram = _multiply(_multiply(factor, gram), factor)
    return _multiply(_newton_schulz_factor(next_gram, steps - 1), factor)
