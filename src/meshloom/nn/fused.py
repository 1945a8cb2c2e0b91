"""Attention in an accelerator's own kernel: cuDNN's on GPUs, and Splash, written in Pallas, on TPUs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from meshloom.mesh.layout import ATTENTION_HEADS, Layout
from meshloom.mesh.partition import on_each_device
from meshloom.nn.context import Kernel
from meshloom.nn.linear import PRODUCT
from meshloom.nn.segments import Segments

_LANES = 128  # Splash wants lengths that are multiples of this, and cuDNN even ones.
_LARGEST_TILE = 512


def attend(
    kernel: Kernel,
    q: Float[Array, "batch n heads head"],
    k: Float[Array, "batch heads seq head"],
    v: Float[Array, "batch heads seq head"],
    asking: Segments,
    held: Segments,
    *,
    causal: bool,
    layout: Layout,
) -> Float[Array, "batch n heads head"]:
    """`q` comes scaled. Places stand in for positions, since an example's tokens lie side by side."""
    multiple = 2 if kernel == "cudnn" else _LANES
    vectors = ["batch", "_", ATTENTION_HEADS]

    def padded(x: jax.Array) -> jax.Array:
        widths = [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(x.shape)]
        return jnp.pad(x, widths, constant_values=-1)  # As an id, that of no example.

    function = _cudnn if kernel == "cudnn" else functools.partial(_splash, interpret=kernel == "interpreted")
    # The partitioner cannot see into a kernel, and would gather its inputs.
    on_each = on_each_device(
        layout,
        functools.partial(function, causal=causal),
        inputs=[vectors] * 3 + [["batch"]] * 2,
        output=vectors,
    )
    return on_each(*map(padded, (q, k.swapaxes(1, 2), v.swapaxes(1, 2), asking.ids, held.ids)))[
        :, : q.shape[1]
    ]


def _cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, asking: jax.Array, held: jax.Array, *, causal: bool
) -> jax.Array:
    """The examples are kept apart by a mask, which JAX's `vmap` of the kernel would want for each head.

    So a `vmap` is made a loop, which on one device has one turn. The backward pass starts again from the
    inputs, and so keeps no mask.
    """

    def kernel(vectors: Any, asking: jax.Array, held: jax.Array) -> jax.Array:
        q, k, v = vectors
        together = asking[:, None, :, None] == held[:, None, None, :]
        return jax.nn.dot_product_attention(
            q, k, v, mask=together, scale=1.0, is_causal=causal, implementation="cudnn"
        )

    def gradients(inputs: Any, dmixed: jax.Array) -> Any:
        return jax.vjp(lambda vectors: kernel(vectors, *inputs[1:]), inputs[0])[1](dmixed)[0]

    forward = sequential_vmap(kernel)
    backward = sequential_vmap(gradients)
    both = jax.custom_vjp(lambda *inputs: forward(*inputs))
    both.defvjp(lambda *inputs: (forward(*inputs), inputs), lambda *kept: (backward(*kept), None, None))
    return both((q, k, v), asking, held)


def _splash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    asking: jax.Array,
    held: jax.Array,
    *,
    causal: bool,
    interpret: bool,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It is slow to import.

    shape = (q.shape[1], k.shape[1])
    queries, keys = (math.gcd(length, _LARGEST_TILE) for length in shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask(shape) if causal else splash.FullMask(shape)] * q.shape[2]),
        block_sizes=splash.BlockSizes(
            queries, keys, block_q_dkv=queries, block_kv_dkv=keys, block_q_dq=queries, block_kv_dq=keys
        ),
        residual_checkpoint_name=PRODUCT,
        interpret=interpret,
    )
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), splash.SegmentIds(asking, held)).swapaxes(
        1, 2
    )
