"""The accelerator's attention kernel against the plain way, on each kind of spec that it takes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from meshloom.jobs.kernels import PLATFORM_KERNELS, trial
from meshloom.nn.context import Kernel
from meshloom.planning.doctor.finding import Finding

_USUAL: Mapping[str, Any] = {"head": 64, "group_size": 1, "dtype": "bfloat16", "causal": False}
CASES: Mapping[str, Mapping[str, Any]] = {
    "bidirectional": {},
    "causal": {"causal": True},
    "grouped heads": {"causal": True, "group_size": 4, "head": 128},
}
_FIX = (
    "Such models fall back to plain attention, which is right but slower. Upgrade JAX and its plugin, and "
    "see docs/accelerators.md for the devices that the kernel needs."
)


def kernel_checks() -> dict[str, Callable[[], Finding]]:
    kernel = PLATFORM_KERNELS.get(jax.default_backend())
    if kernel is None:
        return {"attention": lambda: Finding("skipped", "There is no kernel for this kind of device.")}
    return {f"attention, {name}": functools.partial(_check, kernel, case) for name, case in CASES.items()}


def _check(kernel: Kernel, case: Mapping[str, Any]) -> Finding:
    if problem := trial(kernel, **{**_USUAL, **case}):
        return Finding("failed", f"{problem[0].upper()}{problem[1:]}.", _FIX)
    return Finding("ok", f"The {kernel} kernel gives the values and gradients of plain attention.")
