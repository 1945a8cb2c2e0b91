"""Reusing a program's scratch memory on the CPU.

XLA allocates it anew for each call. glibc gives so large a block back to the kernel at once, and getting it
again, zeroed, takes a tenth of a training step.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import jax

# The parameters of mallopt(3).
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc raises its thresholds to these by itself, but no longer once one has been set.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_RETURNING = {_MMAP_THRESHOLD: 1 << 20}

_keepers: list[object] = []


def run_in_calling_thread() -> None:
    """Only the main thread's heap keeps blocks of any size. This counts if JAX has not yet used a device."""
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    runs_in_this_thread = not jax.config.values["jax_cpu_enable_async_dispatch"]
    if jax.default_backend() != "cpu" or not runs_in_this_thread or platform.libc_ver()[0] != "glibc":
        yield
        return
    _keepers.append(object())
    _configure(_KEEPING)
    try:
        yield
    finally:
        _keepers.pop()
        if not _keepers:
            _configure(_USUAL)
            release_freed_memory()


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For steps of many programs on many threads, whose heaps would each keep the arrays that they made."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    _configure(_RETURNING)
    try:
        yield
    finally:
        _configure(_USUAL)


def release_freed_memory() -> None:
    """Loading and compiling leave hundreds of megabytes in other threads' heaps, which a step cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _configure(parameters: dict[int, int]) -> None:
    for parameter, value in parameters.items():
        ctypes.CDLL(None).mallopt(parameter, value)
