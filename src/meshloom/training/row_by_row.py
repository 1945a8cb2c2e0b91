"""Summing over microbatches with much padding: each is cut to a width, and empty ones are skipped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax


def sum_over_rows(function: Callable[[Any], Any], batch: Any, widths: Sequence[int]) -> Any:
    """Of `function` on each microbatch. Only columns that are zeros in all its arrays are left out.

    There is a loop for each width, whose length is known only as it runs, so one program serves every step.
    """
    lengths = functools.reduce(jnp.maximum, map(_used_columns, jax.tree.leaves(batch)))
    shortest_first = jnp.argsort(lengths)
    ends = [(lengths <= width).sum() for width in (0, *widths[:-1])] + [len(lengths)]

    def microbatch(number: jax.Array | int, width: int | None) -> Any:
        return jax.tree.map(lambda x: x[shortest_first[number], :, :width], batch)

    def add(width: int | None, number: jax.Array, total: Any) -> Any:
        return optax.tree.add(total, function(microbatch(number, width)))

    total = optax.tree.zeros_like(jax.eval_shape(lambda: function(microbatch(0, None))))
    for start, stop, width in zip(ends, ends[1:], (*widths[:-1], None), strict=False):
        total = jax.lax.fori_loop(start, stop, functools.partial(add, width), total)
    return total


def _used_columns(x: jax.Array) -> jax.Array:
    """For each microbatch of an array of [microbatches, rows, columns, ...]."""
    is_used = (x != 0).any(axis=(1, *range(3, x.ndim)))
    return (is_used * jnp.arange(1, x.shape[2] + 1)[None]).max(axis=1)
