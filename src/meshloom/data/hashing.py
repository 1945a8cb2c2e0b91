"""Randomness on the host, as a hash of where it is used. These functions are part of the run format."""

import zlib

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]
Ints = NDArray[np.int64]


def hashed(*parts: str | int | NDArray[np.integer]) -> Bits:
    """64 random bits for each element of the broadcast parts, through SplitMix64's finaliser."""
    bits = np.zeros(1, np.uint64)
    for part in parts:
        number = zlib.crc32(part.encode()) if isinstance(part, str) else part
        bits = (bits ^ np.asarray(number).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
    return bits


def uniform(bits: Bits) -> NDArray[np.float64]:
    """Numbers in [0, 1)."""
    return (bits >> 11) * 2.0**-53


def below(bits: Bits, limit: int | Ints) -> Ints:
    """Whole numbers in [0, limit)."""
    return (bits % np.asarray(limit).astype(np.uint64)).astype(np.int64)
