"""Attention in Splash, the TPU's kernel, which is written in Pallas. Never run on a TPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.nn.attention.per_device import attend_per_device
from meshloom.nn.attention.spec import AttentionSpec, Backend
from meshloom.nn.saving import PRODUCT

_LANES = 128
_LARGEST_TILE = 512


def splash_backend(*, interpret: bool = False) -> Backend:
    kernel = functools.partial(_attend, interpret=interpret)
    attend = functools.partial(attend_per_device, kernel, multiple=_LANES)
    return Backend(frozenset({"window", "soft_cap", "grouped_query"}), attend)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None, spec: AttentionSpec, *, interpret: bool
) -> jax.Array:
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
