"""Attention in an accelerator's own kernel: cuDNN's on GPUs, and Splash, written in Pallas, on TPUs."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from meshloom.mesh.layout import ATTENTION_HEADS, Layout
from meshloom.mesh.partition import on_each_device
from meshloom.nn.attention.spec import AttentionSpec, Backend
from meshloom.nn.context import Kernel
from meshloom.nn.linear import PRODUCT

_LANES = 128
_LARGEST_TILE = 512


def cudnn_backend(implementation: Literal["cudnn", "xla"] = "cudnn") -> Backend:
    """With "xla", JAX's reference takes the kernel's place, so that the rest can be tested without a GPU."""
    kernel = functools.partial(_cudnn, implementation=implementation)
    features = frozenset({"window", "shared_prefix", "grouped_query"})
    return Backend(features, functools.partial(_on_each_device, kernel, multiple=2))  # type: ignore[arg-type]


def splash_backend(*, interpret: bool = False) -> Backend:
    kernel = functools.partial(_splash, interpret=interpret)
    features = frozenset({"window", "soft_cap", "grouped_query"})
    return Backend(features, functools.partial(_on_each_device, kernel, multiple=_LANES))  # type: ignore[arg-type]


def _on_each_device(
    kernel: Callable[..., jax.Array],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    layout: Layout,
    *,
    multiple: int,
) -> jax.Array:
    """The partitioner cannot see into a kernel, and would gather its inputs.

    The kernel gets lengths that are a `multiple`, and all its vectors as [batch, seq, heads, head].
    """

    def pad(x: jax.Array) -> jax.Array:
        widths = [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(x.shape)]
        return jnp.pad(x, widths, constant_values=-1)  # As a segment id, that of no example.

    vectors = ["batch", "_", ATTENTION_HEADS]
    sharded = on_each_device(layout, kernel, inputs=[vectors, vectors, vectors, ["batch"]], output=vectors)
    out = sharded(*jax.tree.map(pad, (q, k.swapaxes(1, 2), v.swapaxes(1, 2), spec)))
    return out[:, : q.shape[1]]


def _cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, *, implementation: Literal["cudnn", "xla"]
) -> jax.Array:
    """The examples are kept apart by a mask, which JAX's `vmap` of the kernel would want for each head.

    So a `vmap` is made a loop, which on one device has one turn. The backward pass starts again from the
    inputs, and so keeps no mask.
    """

    def attend(vectors: Any, spec: AttentionSpec) -> jax.Array:
        q, k, v = vectors
        mask = replace(spec, causal=False).visible()  # The kernel's own causal mask lets it skip blocks.
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, scale=1.0, is_causal=spec.causal, implementation=implementation
        )

    def gradients(inputs: Any, dout: jax.Array) -> Any:
        vectors, spec = inputs
        _, vjp = jax.vjp(lambda vectors: attend(vectors, spec), vectors)
        return vjp(dout)[0]

    forward = sequential_vmap(attend)
    backward = sequential_vmap(gradients)
    differentiable = jax.custom_vjp(lambda *inputs: forward(*inputs))
    differentiable.defvjp(
        lambda *inputs: (forward(*inputs), inputs), lambda inputs, dout: (backward(inputs, dout), None)
    )
    return differentiable((q, k, v), spec)


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, *, interpret: bool) -> jax.Array:
    """Indices stand in for positions, since an example's tokens lie side by side."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It is slow to import.

    shape = (q.shape[1], k.shape[1])
    query_ids = spec.queries.ids
    mask: Any
    if spec.window is not None:
        mask = splash.LocalMask(shape, (spec.window - 1, 0 if spec.causal else spec.window - 1), offset=0)
    elif spec.causal:
        mask = splash.CausalMask(shape)
    else:
        mask = splash.FullMask(shape)
        # Every query must see some key, and in cross-attention the padding may have none of its own.
        query_ids = jnp.where(query_ids > 0, query_ids, spec.keys.ids[:, :1])
    query_tile, key_tile = (math.gcd(length, _LARGEST_TILE) for length in shape)
    tiles = splash.BlockSizes(
        query_tile,
        key_tile,
        block_q_dkv=query_tile,
        block_kv_dkv=key_tile,
        block_q_dq=query_tile,
        block_kv_dq=key_tile,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * q.shape[2]),
        block_sizes=tiles,
        attn_logits_soft_cap=spec.soft_cap,
        residual_checkpoint_name=PRODUCT,
        interpret=interpret,
    )
    by_head = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(query_ids, spec.keys.ids)).swapaxes(1, 2)


KERNELS: Mapping[Kernel, Backend] = {
    "cudnn": cudnn_backend(),
    "splash": splash_backend(),
    "interpreted": splash_backend(interpret=True),
}
