"""A kernel, run by each device on its own rows and heads. The partitioner would gather its inputs."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from meshloom.mesh.layout import ATTENTION_HEADS, Layout
from meshloom.mesh.partition import on_each_device
from meshloom.nn.attention.spec import AttentionSpec

LocalKernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None, AttentionSpec], jax.Array]
"""From queries, keys and values of [batch, seq, heads, head], and any bias of [1, heads, n, seq]."""


def attend_per_device(
    kernel: LocalKernel,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    layout: Layout,
    *,
    multiple: int,
) -> jax.Array:
    """The kernel gets lengths that are a `multiple`."""

    def pad(x: jax.Array, axes: tuple[int, ...] = (1,)) -> jax.Array:
        widths = [(0, -size % multiple if axis in axes else 0) for axis, size in enumerate(x.shape)]
        return jnp.pad(x, widths, constant_values=-1)  # As a segment id, that of no example.

    length = q.shape[1]
    bias = None if spec.bias is None else pad(spec.bias(jnp.arange(length)), (2, 3))
    spec = replace(spec, bias=None, dropout_bits=None)
    q, k, v, spec = jax.tree.map(pad, (q, k.swapaxes(1, 2), v.swapaxes(1, 2), spec))
    vectors = ["batch", "_", ATTENTION_HEADS]
    inputs = [vectors, vectors, vectors, ["_", ATTENTION_HEADS], ["batch"]]
    return on_each_device(layout, kernel, inputs=inputs, output=vectors)(q, k, v, bias, spec)[:, :length]
