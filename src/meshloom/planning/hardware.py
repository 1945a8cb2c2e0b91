"""What devices can do, as their makers publish it or as measured here, and what a run has used of that."""

import functools
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.mesh import processes
from meshloom.mesh.devices import on_accelerator

_G = 1e9
_T = 1e12
_GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    """Rates are per second, and those of links count what one chip sends."""

    flops: float
    """Of dense products in 16 bits."""
    float32_flops: float
    """At full precision, which GPUs do without their tensor cores, and TPUs in six passes."""
    memory: float
    """The bytes that a job can use. On GPUs, JAX takes three quarters."""
    bandwidth: float
    link: float
    """To neighbours: NVLink, or both ways along one dimension of a TPU's torus."""
    group: int
    """How many are neighbours: a machine, or a pod."""
    network: float
    """Beyond those."""


CHIPS = {
    "a100": Chip(312 * _T, 19.5 * _T, 0.75 * 80 * _GIB, 2039 * _G, 300 * _G, 8, 25 * _G),
    "a100-40gb": Chip(312 * _T, 19.5 * _T, 0.75 * 40 * _GIB, 1555 * _G, 300 * _G, 8, 25 * _G),
    "h100": Chip(989 * _T, 67 * _T, 0.75 * 80 * _GIB, 3350 * _G, 450 * _G, 8, 50 * _G),
    "h200": Chip(989 * _T, 67 * _T, 0.75 * 141 * _GIB, 4800 * _G, 450 * _G, 8, 50 * _G),
    "tpu-v4": Chip(275 * _T, 275 / 6 * _T, 0.95 * 32 * _GIB, 1200 * _G, 90 * _G, 4096, 6 * _G),
    "tpu-v5e": Chip(197 * _T, 197 / 6 * _T, 0.95 * 16 * _GIB, 819 * _G, 90 * _G, 256, 3 * _G),
    "tpu-v5p": Chip(459 * _T, 459 / 6 * _T, 0.95 * 95 * _GIB, 2765 * _G, 180 * _G, 8960, 6 * _G),
    "tpu-v6e": Chip(918 * _T, 918 / 6 * _T, 0.95 * 32 * _GIB, 1640 * _G, 180 * _G, 256, 12 * _G),
}
# The first of these that is found in a device's kind counts.
_KINDS = {
    "H100 PCIe": Chip(756 * _T, 51 * _T, 0.75 * 80 * _GIB, 2000 * _G, 64 * _G, 8, 50 * _G),
    "H100": CHIPS["h100"],
    "H200": CHIPS["h200"],
    "A100": CHIPS["a100"],
    "V100": Chip(125 * _T, 15.7 * _T, 0.75 * 16 * _GIB, 900 * _G, 150 * _G, 8, 12 * _G),
    "TPU v4": CHIPS["tpu-v4"],
    "TPU v5 lite": CHIPS["tpu-v5e"],
    "TPU v5": CHIPS["tpu-v5p"],
    "TPU v6": CHIPS["tpu-v6e"],
}


def known_chip() -> Chip | None:
    return chip_of_kind(jax.devices()[0].device_kind)


def chip_of_kind(kind: str) -> Chip | None:
    """An RTX A1000 is no A100."""
    return next((chip for name, chip in _KINDS.items() if re.search(rf"{name}(?!\d)", kind)), None)


def present_chip(devices: int) -> Chip:
    """One of this job's devices. Virtual ones share the CPU and its memory."""
    if on_accelerator():
        stats = jax.local_devices()[0].memory_stats() or {}
        chip = known_chip() or _measured(sharing=1, memory=16 * _GIB)
        return replace(chip, memory=stats.get("bytes_limit", chip.memory))
    memory = 0.8 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return _measured(sharing=max(devices // processes.count(), 1), memory=memory)


def peak_flops(*, tflops_per_device: float | None, devices: int) -> float | None:
    """What all the devices together can do in a second, if that is known. On a CPU it is measured."""
    if tflops_per_device is not None:
        return tflops_per_device * _T * devices
    if not on_accelerator():
        return _measure_products() * processes.count()
    chip = known_chip()
    return chip.flops * devices if chip else None


def peak_memory() -> int:
    """The most bytes that any of this process's devices has held. On a CPU, that the process has."""
    stats = [device.memory_stats() for device in jax.local_devices()]
    if any(stats):
        return max(each["peak_bytes_in_use"] for each in stats if each)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measured(*, sharing: int, memory: float) -> Chip:
    flops = _measure_products() / sharing
    bandwidth = _measure_bandwidth() / sharing
    return Chip(flops, flops, memory / sharing, bandwidth, bandwidth / 4, 1 << 16, bandwidth / 4)


@functools.cache
def _measure_products() -> float:
    size = 2048 if on_accelerator() or (os.cpu_count() or 1) > 4 else 1024  # Every run waits for this.
    return 2 * size**3 / _least_seconds(lambda x: x @ x, (size, size))


@functools.cache
def _measure_bandwidth() -> float:
    """With an activation, since on a CPU such work is slower than its reading and writing."""
    size = 1 << 25
    return 8 * size / _least_seconds(jax.nn.gelu, (size,))


def _least_seconds(function: Callable[[Any], Any], shape: tuple[int, ...]) -> float:
    with jax.disable_jit(False):
        x = jnp.zeros(shape, jnp.float32)
        compiled = jax.jit(function, donate_argnums=0)
        times = []
        for _ in range(4):
            start = time.perf_counter()
            x = compiled(x).block_until_ready()
            times.append(time.perf_counter() - start)
    return min(times)
