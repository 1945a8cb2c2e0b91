"""`meshloom plan`: layouts for some hardware, with their memory and their time."""

import math
import re
from dataclasses import replace
from typing import Any

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError, require
from meshloom.jobs.task_job import task_job
from meshloom.mesh import processes
from meshloom.mesh.axes import MAX_DEVICES, STORAGE, format_mesh, misfit, parse_mesh
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.placement import check_mesh
from meshloom.mesh.topology import spans_slices
from meshloom.planning.costs import Cost
from meshloom.planning.hardware import CHIPS, Hardware, known_chip, present_hardware
from meshloom.planning.search import Choice, best_layouts, data_parallel, devices_needed
from meshloom.planning.sketch import sketch
from meshloom.planning.workload import Workload


@checked
def plan(
    config: RunConfig, hardware: str | None = None, *, top: int = 10, slices: int | None = None
) -> dict[str, Any]:
    """What `plan --json` prints, for `hardware` such as "h100:8", or else for this machine.

    If the config names a mesh, only that is estimated, as it stands.
    TPUs are shared out among `slices`, which are by default as few as their pods allow.
    """
    execution = config.execution
    require(
        not config.is_own and not execution.rules,
        "Planning knows our Transformers on the standard axes. For others, compare layouts with `explain`.",
    )
    require(
        not config.train.exact,
        "Planning knows ordinary steps. Leave out --exact, or compare exact layouts with `explain`.",
    )
    require(top > 0, f"--top is {top}. It must be 1 or more.")
    require(hardware or slices is None, "--slices describes --hardware. Add that, as in tpu-v5e:512.")
    processes.join()
    named = None if execution.mesh in (None, "auto") else parse_mesh(execution.mesh)
    wanted = math.prod(named.values()) if named else execution.devices
    if hardware is None:
        check_mesh(execution.layout)
        target = present_hardware(execution.layout)
    else:
        target = _in_slices(_parse(hardware, wanted), slices)
        dtype = config.train.dtype.replace("auto", "bfloat16")
        config = config.override({"execution.mesh": None, "train.dtype": dtype})
    config = replace(data_parallel(config), eval=type(config.eval)())
    step = task_job(config) if config.has_data else sketch(config)
    work = Workload.of(step)
    if named:
        problem = misfit(work.params, STORAGE, named, padded=work.params)
        require(not problem, f"The mesh {execution.mesh} {problem}. Leave --mesh out, to see those that fit.")
        require(
            spans_slices(named, target.slices),
            f"The mesh {execution.mesh} cannot span {target.slices} TPU slices, for which data must be a "
            f"multiple of {target.slices}. Leave --mesh out, to see those that can.",
        )
        cost = Cost(work, named, execution.microbatches, execution.remat)
        found = [Choice(cost, cost.seconds(target))] if cost.memory() <= target.chip.memory else []
    else:
        found = best_layouts(work, target, execution)
    is_published = hardware or (on_accelerator() and known_chip())
    return {
        "hardware": hardware or "this machine",
        "devices": target.devices,
        "slices": target.slices,
        "dtype": step.config.train.dtype,
        "batch": None if step.config.train.batch_tokens else step.config.train.batch,
        "batch_tokens": step.config.train.batch_tokens,
        "length": step.config.data.length,
        "state_bytes": sum(work.state.values()),
        "times": f"estimates from {'published figures' if is_published else 'rates measured here'}",
        "usable_bytes_per_device": round(target.chip.memory),
        "layouts": [_described(each) for each in found[:top]],
        "devices_needed": None if found else devices_needed(work, target, execution),
    }


def _parse(hardware: str, wanted: int | None) -> Hardware:
    match = re.fullmatch(r"([\w-]+)(?::([1-9]\d{0,8}))?", hardware.strip().lower())
    if not match:
        raise InputError(f"--hardware {hardware!r} is not understood. Write it like h100:8 or tpu-v5p:256.")
    name = match[1] if match[1] in CHIPS else f"tpu-{match[1]}"
    if name not in CHIPS:
        raise InputError(f"Unknown hardware {match[1]!r}. Choose from {', '.join(CHIPS)}.")
    devices = int(match[2] or wanted or 1)
    require(devices <= MAX_DEVICES, f"--hardware has over {MAX_DEVICES:,} devices. Name fewer.")
    require(wanted in (None, devices), f"--hardware has {devices} devices, and the mesh {wanted}. Drop one.")
    return Hardware(CHIPS[name], devices)


def _in_slices(hardware: Hardware, slices: int | None) -> Hardware:
    devices = hardware.devices
    if slices is None:
        return hardware.resized(devices)
    require(hardware.chip.is_tpu, "Only TPUs come in slices. Leave --slices out.")
    require(
        slices > 0 and devices % slices == 0,
        f"{devices} chips cannot be shared out among {slices} slices. --hardware counts those of all slices.",
    )
    pod = hardware.chip.group
    require(devices // slices <= pod, f"A slice of these chips has at most {pod:,}. Give more --slices.")
    return replace(hardware, slices=slices)


def _described(choice: Choice) -> dict[str, Any]:
    cost = choice.cost
    mesh = format_mesh(choice.cost.sizes)
    flags = ["--mesh", mesh, "--microbatches", str(cost.microbatches)]
    if cost.remat != "none":
        flags += ["--set", f"execution.remat={cost.remat}"]
    return {
        "mesh": mesh,
        "microbatches": cost.microbatches,
        "remat": cost.remat,
        "flags": flags,
        "peak_bytes_per_device": round(cost.memory()),
        "communication_bytes": round(sum(each.bytes * each.times for each in cost.transfers())),
        "step_seconds": sum(choice.seconds),
        **{f"{part}_seconds": value for part, value in choice.seconds._asdict().items()},
    }
