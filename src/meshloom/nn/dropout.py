"""Dropout from a hash of where it is used, so that no mesh, row or microbatch can change a mask.

The hash is part of the run format.
"""

import zlib
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, UInt32

from meshloom.nn.module import module

_GOLDEN = np.uint32(0x9E3779B9)


def mix(bits: jax.Array, number: jax.Array | np.uint32) -> jax.Array:
    """Fold a number into 32 random bits. The constants are those of Chris Wellons's lowbias32."""
    bits = bits + (number.astype(np.uint32) + np.uint32(1)) * jnp.asarray(_GOLDEN)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


@module
class Noise:
    """Random bits for each token. `noise / "mlp"` is the independent noise of that site."""

    bits: UInt32[Array, "batch seq"]

    def __truediv__(self, site: str | int | jax.Array) -> Self:
        number = zlib.crc32(site.encode()) if isinstance(site, str) else site
        return replace(self, bits=mix(self.bits, np.uint32(number) if isinstance(number, int) else number))


def keep_mask(
    bits: UInt32[Array, "*#shape"], index: Integer[Array, "*#shape"], rate: float
) -> Bool[Array, "..."]:
    return mix(bits, index) >= np.uint32(min(rate * 2**32, 2**32 - 1))


def dropout(
    x: Float[Array, "batch seq embed"], rate: float, noise: Noise | None
) -> Float[Array, "batch seq embed"]:
    if noise is None or rate == 0:
        return x
    keep = keep_mask(noise.bits[..., None], jnp.arange(x.shape[-1])[None, None], rate)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
