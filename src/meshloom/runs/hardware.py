"""How well a run uses its devices."""

import functools
import resource
import sys
import time

import jax
import jax.numpy as jnp

from meshloom.mesh import processes
from meshloom.mesh.devices import on_accelerator

# The makers' figures for dense 16-bit products, in TFLOP/s. The first name found in a device's kind counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "V100": 125,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6": 918,
}


def peak_flops(*, tflops_per_device: float | None, devices: int) -> float | None:
    """What all the devices together can do in a second, if that is known. On a CPU it is measured."""
    if tflops_per_device is None and not on_accelerator():
        return _measure_cpu() * processes.count()
    known = (peak for name, peak in _PEAKS.items() if name in jax.devices()[0].device_kind)
    tflops = tflops_per_device or next(known, None)
    return tflops and tflops * 1e12 * devices


def peak_memory() -> int:
    """The most bytes that any of this process's devices has held. On a CPU, that the process has."""
    if stats := [stat for device in jax.local_devices() if (stat := device.memory_stats())]:
        return max(stat["peak_bytes_in_use"] for stat in stats)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@functools.cache
def _measure_cpu(size: int = 2048) -> float:
    with jax.disable_jit(False):
        matrix, square, times = jnp.ones((size, size), jnp.float32), jax.jit(lambda x: x @ x), []
        for _ in range(4):
            start = time.perf_counter()
            square(matrix).block_until_ready()
            times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
