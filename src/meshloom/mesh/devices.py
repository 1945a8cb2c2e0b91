"""The devices that a job runs on: the machine's accelerators, or virtual ones on its CPU."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.cpu_memory import run_in_calling_thread

MAX_VIRTUAL = 256  # Each is a few threads.
# A virtual device holds one of XLA's threads while it waits in a collective, and may be in several at once.
# With only one each, they can all be waiting. Meshes too large to run here are left as they are.
_THREADS_PER_DEVICE = 3
_MAX_WITH_EXTRA_THREADS = 32


def find_devices(wanted: int | None) -> Sequence[Any]:
    """All the accelerators, whatever is wanted. Without any, `wanted` virtual devices if JAX still allows.

    Each process's devices are neighbours, so the inner axes of a mesh stay inside a machine.
    """
    per_process = math.ceil((wanted or 0) / processes.count())
    if jax.config.values["jax_num_cpu_devices"] < per_process and 0 < per_process <= MAX_VIRTUAL:
        with contextlib.suppress(RuntimeError):  # Too late if JAX has already used a device.
            jax.config.update("jax_num_cpu_devices", per_process)
            if 1 < per_process <= _MAX_WITH_EXTRA_THREADS:
                threads = max(os.cpu_count() or 1, _THREADS_PER_DEVICE * per_process)
                os.environ.setdefault("PJRT_NPROC", str(threads))
    if processes.count() == 1 and jax.config.values["jax_num_cpu_devices"] <= 1:
        run_in_calling_thread()
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if wanted is None or on_accelerator():
        return devices
    require(
        per_process <= MAX_VIRTUAL, f"{wanted:,} virtual devices are too many. The limit is {MAX_VIRTUAL}."
    )
    require(
        wanted % processes.count() == 0,
        f"{wanted} devices cannot be shared out among {processes.count()} processes. "
        f"Give --mesh or --devices a multiple, as in --devices {per_process * processes.count()}.",
    )
    require(
        wanted <= len(devices),
        f"The mesh needs {wanted} devices, but JAX has already started with {len(devices)}. Before anything "
        f"uses JAX, call jax.config.update('jax_num_cpu_devices', {per_process}).",
    )
    return [device for index, device in enumerate(devices) if index % jax.local_device_count() < per_process]


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"
