"""What XLA is told about compiling a step, on each kind of device."""

import functools
import logging
from collections.abc import Mapping

import jax

log = logging.getLogger(__name__)

Options = dict[str, str | bool]

# A closer look at lifetimes shows that the optimizer's state need not be copied before it is updated. On
# several devices it also lets collectives run side by side, which can leave the CPU without a free thread.
_SINGLE_DEVICE: Mapping[str, Options] = {"cpu": {"xla_cpu_copy_insertion_use_region_analysis": True}}
OVERLAP: Mapping[str, Options] = {
    # The scheduler starts collectives early. Pipelining lets it start them in the layer before.
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_enable_pipelined_all_gather": True,
        "xla_gpu_enable_pipelined_all_reduce": True,
        "xla_gpu_enable_pipelined_reduce_scatter": True,
    },
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
    },
}


def compiler_options(*, devices: int, deterministic: bool, overlap: bool = False) -> Options:
    """With `overlap`, communication overlaps with computation."""
    backend = jax.default_backend()
    wanted: Options = {}
    if devices == 1:
        wanted = _SINGLE_DEVICE.get(backend, {})
    elif overlap:
        wanted = OVERLAP.get(backend, {})
    options = {name: value for name, value in wanted.items() if _is_known(name, value)}
    if deterministic:
        options["xla_gpu_deterministic_ops"] = True
    return options


@functools.cache
def _is_known(name: str, value: str | bool) -> bool:
    """XLA's options come and go between releases, and one that only brings speed must not stop a run."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        log.debug("This release of XLA has no option %s, so it is left out.", name)
        return False
    return True
