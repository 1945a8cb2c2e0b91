"""The devices that a job runs on: the machine's accelerators, or virtual ones on its CPU."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax

from meshloom.errors import require
from meshloom.mesh import processes

MAX_VIRTUAL = 256  # Each is a few threads.
# A virtual device holds one of XLA's threads while it waits in a collective, and may be in several at once.
# With only one each, they can all be waiting. Meshes too large to run here are left as they are.
_THREADS = 3
_CROWDED = 32


def find_devices(wanted: int | None) -> Sequence[Any]:
    """All the accelerators, whatever is wanted. Without any, `wanted` virtual devices if JAX still allows.

    Each process's devices are neighbours, so the inner axes of a mesh stay inside a machine.
    """
    each = -(-(wanted or 0) // processes.count())
    if jax.config.values["jax_num_cpu_devices"] < each and 0 < each <= MAX_VIRTUAL:
        with contextlib.suppress(RuntimeError):  # Too late if JAX has already used a device.
            jax.config.update("jax_num_cpu_devices", each)
            if 1 < each <= _CROWDED:
                os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, _THREADS * each)))
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if wanted is None or on_accelerator():
        return devices
    require(each <= MAX_VIRTUAL, f"{wanted:,} virtual devices are too many. The limit is {MAX_VIRTUAL}.")
    require(
        wanted % processes.count() == 0,
        f"{wanted} devices cannot be shared out among {processes.count()} processes. "
        f"Give --mesh or --devices a multiple, as in --devices {each * processes.count()}.",
    )
    require(
        wanted <= len(devices),
        f"The mesh needs {wanted} devices, but JAX has already started with {len(devices)}. Before anything "
        f"uses JAX, call jax.config.update('jax_num_cpu_devices', {each}).",
    )
    return [device for index, device in enumerate(devices) if index % jax.local_device_count() < each]


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"
