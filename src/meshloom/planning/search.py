"""The layouts on which a job fits, fastest first."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from meshloom.config.run_config import RunConfig
from meshloom.config.sections import ExecutionConfig
from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.mesh.axes import MAX_DEVICES, STORAGE, Sizes, format_mesh, meshes, misfit, ways
from meshloom.mesh.layout import Layout
from meshloom.mesh.topology import spans_slices
from meshloom.nn.context import Remat
from meshloom.planning.costs import Cost, Seconds
from meshloom.planning.hardware import Chip, Hardware, present_hardware
from meshloom.planning.sketch import sketch
from meshloom.planning.workload import Workload

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    cost: Cost
    seconds: Seconds


def data_parallel(config: RunConfig) -> RunConfig:
    """On the devices that are here, with none of the choices that are to be made."""
    devices = math.prod(config.execution.layout.sizes.values())
    return replace(config, execution=ExecutionConfig(devices=devices, packing=config.execution.packing))


def best_layouts(work: Workload, hardware: Hardware, given: ExecutionConfig) -> list[Choice]:
    """The best choice on each mesh. Microbatches and rematerialisation stay as `given`, if they were set."""
    best = []
    for sizes in _possible_meshes(work, hardware):
        costs = _within_memory(work, sizes, hardware.chip, given)
        choices = [Choice(cost, cost.seconds(hardware)) for cost in costs]
        best += sorted(choices, key=_total)[:1]
    return sorted(best, key=_total)


def devices_needed(work: Workload, hardware: Hardware, given: ExecutionConfig) -> int | None:
    """These, or else the first doubling with which something fits."""
    while hardware.devices <= MAX_DEVICES:
        for sizes in _possible_meshes(work, hardware):
            if any(_within_memory(work, sizes, hardware.chip, given)):
                return hardware.devices
        hardware = hardware.resized(2 * hardware.devices)
    return None


def with_planned_mesh(config: RunConfig) -> RunConfig:
    """What `--mesh auto` stands for. It assumes examples of full length, so that it errs towards fitting."""
    execution = config.execution
    if execution.mesh != "auto" or config.is_own:
        return config
    if config.train.exact:  # The plan could choose what changes its bits, and differently on each machine.
        log.info("For an exact run, --mesh auto is data parallelism. To save memory, name a mesh with fsdp.")
        return replace(config, execution=replace(execution, mesh=None))
    require(
        not execution.rules, "--mesh auto plans for the standard rules. Name a mesh, or leave out --rules."
    )
    layout = Layout(None, execution.devices)
    work = Workload.of(sketch(data_parallel(config)))

    def choose() -> dict[str, object]:
        found = best_layouts(work, present_hardware(layout), execution)
        if not found:
            raise InputError(
                f"By its estimate, --mesh auto finds no layout of {layout.size} devices in which this job "
                "fits. See `meshloom plan`, or name a mesh."
            )
        cost = found[0].cost
        return {"mesh": format_mesh(cost.sizes), "microbatches": cost.microbatches, "remat": cost.remat}

    chosen = processes.on_leader(choose)
    log.info("Chose the mesh %s, with %s microbatches and remat=%s.", *chosen.values())
    return config.override({f"execution.{key}": value for key, value in chosen.items()})


def _total(choice: Choice) -> float:
    return sum(choice.seconds)


def _possible_meshes(work: Workload, hardware: Hardware) -> Iterator[Sizes]:
    spanning = (sizes for sizes in meshes(hardware.devices) if spans_slices(sizes, hardware.slices))
    return (sizes for sizes in spanning if not misfit(work.params, STORAGE, sizes, padded=work.params))


def _within_memory(work: Workload, sizes: Sizes, chip: Chip, given: ExecutionConfig) -> Iterator[Cost]:
    rows = math.ceil(work.rows / ways("batch", STORAGE, sizes))
    counts = [given.microbatches] if given.microbatches > 1 else [1 << n for n in range(rows.bit_length())]
    remats: tuple[Remat, ...] = get_args(Remat) if given.remat == "none" else (given.remat,)
    costs = (Cost(work, sizes, count, remat) for count in counts for remat in remats)
    return (cost for cost in costs if cost.memory() <= chip.memory)
