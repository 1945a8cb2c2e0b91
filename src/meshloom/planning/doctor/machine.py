"""What a process has, and the checks that need no computing."""

import os
import platform
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import jax

from meshloom.jobs.versions import CUDA_PLUGIN, accelerator_libraries, library_versions
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.tuning import cpu_has_bfloat16
from meshloom.planning.doctor.finding import Finding

ROOT = Path("/")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"  # Of PCI. Cards without a display have it too, and NVIDIA's bridges do not.


class Machine(TypedDict):
    host: str
    devices: list[str]
    """The kind of each."""
    versions: dict[str, str]


def describe(devices: Sequence[Any]) -> Machine:
    kinds = [device.device_kind for device in devices]
    return Machine(host=socket.gethostname(), devices=kinds, versions=versions())


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), **library_versions(), **accelerator_libraries()}
    driver = ROOT / "proc/driver/nvidia/version"
    if driver.exists() and (number := re.search(r"\d+\.\d+(\.\d+)?", driver.read_text())):
        found["nvidia driver"] = number[0]
    return found


def check_accelerator() -> Finding:
    """JAX falls back to the CPU with a line of warning at most, and a job then runs 100 times too slowly."""
    if on_accelerator():
        return Finding("ok", f"JAX uses the {jax.default_backend().upper()}.")
    has_driver = any(ROOT.glob("dev/nvidia[0-9]*"))
    if not has_driver and not _has_nvidia_card():
        return Finding("ok", "JAX uses the CPU, and no NVIDIA card is present.")
    platforms = jax.config.values["jax_platforms"]
    if platforms and not re.search("cuda|gpu", platforms):
        detail = f"There is an NVIDIA card, but JAX_PLATFORMS is {platforms}."
        return Finding("note", detail, "To use the card, unset that variable.")
    fix = _fix_for_unseen_card(has_driver=has_driver)
    return Finding("failed", "There is an NVIDIA card, but JAX does not see it, and uses the CPU.", fix)


def check_alike(machines: Sequence[Machine]) -> Finding:
    """Processes that differ compile different programs, and then wait for each other for ever."""
    if len(machines) == 1:
        return Finding("skipped", "There is one process.")
    first, *others = map(_facts, machines)
    for rank, facts in enumerate(others, 1):
        for name in first | facts:
            if first.get(name) != facts.get(name):
                detail = (
                    f"Process {rank}, on {machines[rank]['host']}, differs from process 0 in its {name}: "
                    f"{facts.get(name, 'none')} against {first.get(name, 'none')}."
                )
                return Finding("failed", detail, "Give every process the same libraries and devices.")
    return Finding("ok", f"All {len(machines)} have the same libraries and devices.")


def check_bfloat16() -> Finding:
    if on_accelerator():
        return Finding("skipped", "It is the default on an accelerator.")
    if cpu_has_bfloat16():
        return Finding("ok", "This processor multiplies bfloat16 itself, so --dtype bfloat16 can be faster.")
    detail = "This processor reports no instructions for bfloat16, so that will not pay."
    return Finding("note", detail, "Train in float32, which is the default here.")


def summary_of_devices(kinds: Sequence[str]) -> str:
    return ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))


def _facts(machine: Machine) -> dict[str, str]:
    """The driver and Python have no part in the compiled program, and may differ."""
    versions = machine["versions"]
    libraries = {name: versions[name] for name in versions if name not in ("python", "nvidia driver")}
    return {"devices": summary_of_devices(machine["devices"]), **libraries}


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def _fix_for_unseen_card(*, has_driver: bool) -> str:
    if not has_driver:
        return "Install NVIDIA's driver. Or in a container or a Slurm job, ask for a GPU, as with --gpus."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that variable."
    installed = versions()
    plugins = {name: version for name, version in installed.items() if re.fullmatch(CUDA_PLUGIN, name)}
    if not plugins:
        return "Run pip install 'meshloom[cuda]'."
    jaxlib = installed["jaxlib"]
    for name, version in plugins.items():
        if version != jaxlib:
            return f"{name} is {version}, unlike jaxlib. Run pip install '{name}=={jaxlib}'."
    return (
        "Check that nvidia-smi lists the card, that the driver is new enough for the plugin's CUDA, and that "
        "LD_LIBRARY_PATH brings in no other CUDA. With JAX_PLATFORMS=cuda, JAX gives its own reason."
    )
