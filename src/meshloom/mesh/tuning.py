"""Choices that make one kind of device faster, and change no result beyond rounding."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Tuning:
    unrolled_layers: int
    """Stacks up to this deep are unrolled. A scan compiles sooner, but copies what goes in and out of it."""


TUNINGS: Mapping[str, Tuning] = {
    "cpu": Tuning(unrolled_layers=0),
    "gpu": Tuning(unrolled_layers=48),
    "tpu": Tuning(unrolled_layers=0),
}


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Only Linux tells."""
    description = Path("/proc/cpuinfo")
    flags = description.read_text().split() if description.exists() else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)
