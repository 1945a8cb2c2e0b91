"""cuDNN's two calls, as JAX's private primitives.

JAX's own function around them hides the statistics from rematerialisation, always asks for a mask's gradient,
and in 0.10 counts the keys' offsets in query heads, which is wrong where heads are grouped.
"""

import importlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from meshloom.nn.module import module, static


@module
class Ragged:
    """Segments as cuDNN takes them. It reads each array flat, and writes nothing outside a segment.

    Those that are in use come first. An offset counts numbers, and not tokens, from the start of the batch.
    """

    lengths: Integer[Array, "*batch segments"]
    offsets: Integer[Array, "*batch segments_and_end"]


@module
class Call:
    """Within segments, the causal mask, the window and the bias all count from each segment's start."""

    causal: bool = static()
    scale: float = static()
    window: int | None = static(default=None)
    """Only with `causal`."""
    dropout: float = static(default=0.0)
    seed: int = static(default=0)
    queries: Ragged | None = None
    keys: Ragged | None = None


def _private_module() -> Any:
    """Imported on use, so that a JAX that has moved it fails the kernel's trial, and nothing else."""
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def takes_segments() -> bool:
    """From Hopper on."""
    return _private_module().check_compute_capability("9.0")


def forward(
    call: Call, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The output, and the softmax's statistics. Vectors are [batch, seq, heads, head]."""
    cudnn = _private_module()
    version = cudnn.check_cudnn_version()
    layout = cudnn.AttentionLayout.BTNH.value
    cudnn.check_is_flash_attention(q, k, v, layout, version, bias is not None, True, call.queries is not None)
    parameters = _parameters(call, has_bias=bias is not None, with_dbias=False)
    operands = _operands(call, q, k, v, bias)
    out, statistics = cudnn._dot_product_attention_fwd_p.bind(*operands, **parameters, is_training=True)
    return out, statistics


def backward(
    call: Call,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    *,
    out: jax.Array,
    statistics: jax.Array,
    dout: jax.Array,
    with_dbias: bool,
) -> list[jax.Array]:
    """The gradients of q, k and v, and then of the bias if that is asked for."""
    parameters = _parameters(call, has_bias=bias is not None, with_dbias=with_dbias)
    operands = _operands(call, q, k, v, bias)
    return _private_module()._dot_product_attention_bwd_p.bind(*operands, statistics, out, dout, **parameters)


def _operands(
    call: Call, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None
) -> list[jax.Array]:
    unused = jnp.zeros(0, q.dtype)
    segments = [unused] * 4
    if call.queries and call.keys:
        segments = [call.queries.lengths, call.keys.lengths, call.queries.offsets, call.keys.offsets]
    page_tables = [unused] * 2
    return [q, k, v, unused if bias is None else bias, *segments, *page_tables]


def _parameters(call: Call, *, has_bias: bool, with_dbias: bool) -> dict[str, Any]:
    cudnn = _private_module()
    parameters = {
        "scale": call.scale,
        "seed": call.seed,
        "dropout_rate": call.dropout,
        "variadic_args": (has_bias, with_dbias),
        "mask_type": cudnn.MaskType.CAUSAL if call.causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": call.window,
    }
    if "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters:  # After JAX 0.10.
        parameters |= {"score_mod_name": None, "score_mod_jaxpr": None}
    return parameters
