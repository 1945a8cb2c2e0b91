"""Whether memory that programs free on the CPU is kept for reuse, or goes back to the kernel.

XLA allocates scratch memory anew for each call. glibc gives so large a block back at once, and getting it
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
_RETURNING = _USUAL | {_MMAP_THRESHOLD: 1 << 20}

_policies: dict[object, dict[int, int]] = {}


def run_in_calling_thread() -> None:
    """Only the main thread's heap keeps blocks of any size. This counts if JAX has not yet used a device."""
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    runs_in_this_thread = not jax.config.values["jax_cpu_enable_async_dispatch"]
    with _following(_KEEPING) if runs_in_this_thread else contextlib.nullcontext():
        yield


def returning_freed_memory() -> contextlib.AbstractContextManager[None]:
    """For steps of many programs on many threads, whose heaps would each keep the arrays that they made."""
    return _following(_RETURNING)


@contextlib.contextmanager
def _following(policy: dict[int, int]) -> Iterator[None]:
    """Loops may end in any order. The latest that is still open decides, also between its steps."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    user = object()
    _policies[user] = policy
    _configure(policy)
    try:
        yield
    finally:
        del _policies[user]
        _configure(next(reversed(_policies.values()), _USUAL))
        if not _policies:
            release_freed_memory()


def release_freed_memory() -> None:
    """Loading and compiling leave hundreds of megabytes in other threads' heaps, which a step cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _configure(parameters: dict[int, int]) -> None:
    for parameter, value in parameters.items():
        ctypes.CDLL(None).mallopt(parameter, value)
