"""The devices that a job runs on: the machine's accelerators, or virtual ones on its CPU."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from meshloom.errors import require

MAX_VIRTUAL = 256  # Each is a few threads.


def find_devices(wanted: int | None) -> Sequence[Any]:
    """All the accelerators, whatever is wanted. Without any, `wanted` virtual devices if JAX still allows."""
    if wanted is not None and jax.config.values["jax_num_cpu_devices"] < wanted <= MAX_VIRTUAL:
        with contextlib.suppress(RuntimeError):  # Too late if JAX has already used a device.
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = jax.devices()
    if wanted is None or on_accelerator():
        return devices
    require(wanted <= MAX_VIRTUAL, f"{wanted:,} virtual devices are too many. The limit is {MAX_VIRTUAL}.")
    require(
        wanted <= len(devices),
        f"The mesh needs {wanted} devices, but JAX has already started with {len(devices)}. Before anything "
        f"uses JAX, call jax.config.update('jax_num_cpu_devices', {wanted}).",
    )
    return devices[:wanted]


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"
