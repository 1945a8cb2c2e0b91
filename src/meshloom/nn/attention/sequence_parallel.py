"""Sequence parallelism in attention: the devices trade their parts of the sequence for parts of the heads.

Heads that do not divide are padded here. The partitioner would gather them all to do that.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from meshloom.mesh.layout import ATTENTION_HEADS, Layout
from meshloom.nn.attention.spec import AttentionSpec


def attend_by_heads(
    attend: Callable[..., jax.Array],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    layout: Layout,
) -> jax.Array:
    """`attend`, with whole sequences of a few heads on each device."""
    heads = q.shape[2]
    q = _split_heads(q, layout, axis=2)
    k = _split_heads(k, layout, axis=1)
    v = _split_heads(v, layout, axis=1)
    out = attend(q, k, v, _for_whole_sequences(spec, layout), layout)
    out = layout.constrain(out, ["batch", "_", ATTENTION_HEADS])
    out = layout.constrain(out, "batch seq heads head")
    shards = layout.ways("heads")
    unpadded = out.reshape(*out.shape[:2], shards, -1, out.shape[3])[:, :, :, : heads // shards]
    return unpadded.reshape(*out.shape[:2], heads, out.shape[3])


def _split_heads(x: jax.Array, layout: Layout, *, axis: int) -> jax.Array:
    """`axis` is that of the heads."""
    dims = "batch seq heads head" if axis == 2 else "batch heads seq head"
    x = layout.constrain(_pad_heads(x, layout, axis=axis), dims)
    return layout.constrain(x, ["batch", *["_"] * (axis - 1), ATTENTION_HEADS])


def _for_whole_sequences(spec: AttentionSpec, layout: Layout) -> AttentionSpec:
    segments = (spec.queries, spec.keys, spec.prefix_ids)
    queries, keys, prefix_ids = jax.tree.map(lambda x: layout.constrain(x, "batch _"), segments)
    bits = jax.tree.map(lambda x: _split_heads(x[..., None], layout, axis=1)[..., 0], spec.dropout_bits)
    bias = spec.bias and Partial(lambda bias, indices: _pad_heads(bias(indices), layout, axis=1), spec.bias)
    return replace(spec, queries=queries, keys=keys, prefix_ids=prefix_ids, dropout_bits=bits, bias=bias)


def _pad_heads(x: jax.Array, layout: Layout, *, axis: int) -> jax.Array:
    """Each shard of the heads gets its own padding, so that no head moves."""
    shards = layout.ways("heads")
    padding = -(x.shape[axis] // shards) % (layout.ways(ATTENTION_HEADS) // shards)
    if not padding:
        return x
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    widths = [(0, padding if number == axis + 1 else 0) for number in range(x.ndim + 1)]
    return jnp.pad(x.reshape(*before, shards, -1, *after), widths).reshape(*before, -1, *after)
