"""`meshloom explain`: where each tensor lives, and what the compiled step holds and sends."""

import math
from collections import Counter
from typing import Any

import jax

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.job import TrainStep
from meshloom.jobs.task_job import open_job
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.collectives import Collective, collectives
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.mesh.placement import as_params, bytes_per_device, placed, stored_axes
from meshloom.planning.bits.footprint import exact_footprint
from meshloom.planning.search import with_planned_mesh
from meshloom.planning.sketch import sketch


@checked
def explain(config: RunConfig) -> dict[str, Any]:
    """What `explain --json` prints. The step is compiled for the largest batch, without any weights."""
    processes.join()
    keep_compiled_programs(config.cache)
    config = config.override({"execution.steps_per_dispatch": 1})
    config = with_planned_mesh(config)
    step = open_job(config) if config.is_own or config.has_data else sketch(config)
    layout = step.layout
    state = step.abstract_state()
    temporary, peak, found = _exact_step(step) if config.train.exact else _ordinary_step(step)
    tensors = [_tensor(path, param, layout) for path, param in as_params(layout, state.model).items()]
    largest_first = sorted(found.items(), key=lambda item: -item[0].bytes * item[1])
    return {
        "mesh": format_mesh(layout.sizes),
        "backend": jax.default_backend(),
        "dtype": step.config.train.dtype,
        "parameters": sum(math.prod(each["shape"]) for each in tensors),
        "parameter_bytes_per_device": sum(each["bytes_per_device"] for each in tensors),
        "optimizer_bytes_per_device": bytes_per_device(layout, state.optimizer_state),
        "temporary_bytes_per_device": temporary,
        "peak_bytes_per_device": peak,
        "communication_bytes": sum(each.bytes * count for each, count in found.items()),
        "tensors": tensors,
        "collectives": [
            {
                "kind": each.kind,
                "axis": "+".join(each.axes),
                "shapes": each.shapes,
                "count": count,
                "bytes": each.bytes * count,
            }
            for each, count in largest_first
        ],
    }


def compile_step(step: TrainStep) -> Any:
    trainer = step.trainer()
    return trainer.compile(
        placed(step.layout, step.abstract_state()), trainer.feed(step.usual_batches()[-1:])
    )


def _ordinary_step(step: TrainStep) -> tuple[int, int, Counter[Collective]]:
    """A device's temporary and peak bytes, and the collectives."""
    program = compile_step(step)
    memory = program.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs
    return memory.temp_size_in_bytes, peak, collectives(program.as_text() or "", step.layout.sizes)


def _exact_step(step: TrainStep) -> tuple[int, int, Counter[Collective]]:
    temporary, found = exact_footprint(step)
    return temporary, bytes_per_device(step.layout, step.abstract_state()) + temporary, found


def _tensor(path: str, param: Param, layout: Layout) -> dict[str, Any]:
    return {
        "name": path,
        "shape": list(param.shape),
        "dims": list(param.dims),
        "axes": ["+".join(axes) or None for axes in stored_axes(layout, param)],
        "bytes_per_device": bytes_per_device(layout, param),
    }
