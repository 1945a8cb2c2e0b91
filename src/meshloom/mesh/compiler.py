"""What XLA is told about compiling a step, on each kind of device."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax

from meshloom.mesh.exact import threads
from meshloom.mesh.exact.replicas import Replica
from meshloom.mesh.layout import Layout, OneDevice

log = logging.getLogger(__name__)

Options = dict[str, str | bool]

# A closer look at lifetimes shows that the optimizer's state need not be copied before it is updated. On
# several devices it also lets collectives run side by side, which can leave the CPU without a free thread.
_SINGLE_DEVICE: Mapping[str, Options] = {"cpu": {"xla_cpu_copy_insertion_use_region_analysis": True}}
_TRAINING: Mapping[str, Options] = {
    "gpu": {
        # cuBLASLt adds biases and residuals as it writes a product, and XLA's own products in Triton do not.
        "xla_gpu_enable_triton_gemm": False,
        # One product for keys and values saves less than it costs to cut it apart and join its gradients.
        "xla_gpu_dot_merger_threshold_mb": "0",
    }
}
OVERLAP: Mapping[str, Options] = {
    # The scheduler starts collectives early. Pipelining lets it start them in the layer before.
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
        "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
        "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    },
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
    },
}
# The switches that jaxlib 0.10 has in their place.
_EARLIER_SWITCHES = {
    "xla_gpu_pipeline_all_gather": "xla_gpu_enable_pipelined_all_gather",
    "xla_gpu_pipeline_all_reduce": "xla_gpu_enable_pipelined_all_reduce",
    "xla_gpu_pipeline_reduce_scatter": "xla_gpu_enable_pipelined_reduce_scatter",
}
# The CPU slices bfloat16 as float32, and XLA would convert a stack's weights whole, before the layers' loop.
_NO_HOISTING: Options = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
# The host advances cuDNN's random state as it launches each call. A replayed CUDA graph would not.
KERNEL_DROPOUT: Options = {"xla_gpu_enable_command_buffer": ""}
# Autotuning chooses among kernels by timing them, and each rounds in its own way.
_EXACT: Mapping[str, Options] = {"cpu": threads.OPTIONS, "gpu": {"xla_gpu_autotune_level": "0"}}


def jit_on(
    layout: Layout,
    function: Callable[..., Any],
    *,
    deterministic: bool = False,
    training: bool = False,
    saves_memory: bool = False,
    **arguments: Any,
) -> Any:
    """`jax.jit` with the options that suit a layout. On a Replica or OneDevice, no result can vary."""
    is_exact = isinstance(layout, Replica | OneDevice)
    options = compiler_options(
        devices=layout.size,
        deterministic=deterministic or is_exact,
        training=training,
        saves_memory=saves_memory,
    )
    for name, value in _EXACT.get(jax.default_backend(), {}).items() if is_exact else ():
        options[name] = f"{options[name]},{value}" if name in options else value  # Both may disable passes.
    if is_exact and jax.default_backend() == "cpu":
        function = threads.on_any_threads(function)
    return jax.jit(function, compiler_options=options, **arguments)


def compiler_options(
    *,
    devices: int,
    deterministic: bool,
    overlap: bool = False,
    training: bool = False,
    kernel_dropout: bool = False,
    saves_memory: bool = False,
) -> Options:
    """With `overlap`, communication overlaps with computation. With `kernel_dropout`, cuDNN draws masks."""
    backend = jax.default_backend()
    wanted: Options = {}
    if devices == 1:
        wanted = _SINGLE_DEVICE.get(backend, {})
    elif overlap:
        wanted = OVERLAP.get(backend, {})
    if training:
        wanted = wanted | _TRAINING.get(backend, {})
    if saves_memory:
        wanted = wanted | _NO_HOISTING
    options: Options = {}
    for name, value in wanted.items():
        options |= _as_xla_knows_it(name, value)
    if kernel_dropout:
        options |= KERNEL_DROPOUT
    if deterministic:
        options["xla_gpu_deterministic_ops"] = True
    return options


@functools.cache
def _as_xla_knows_it(name: str, value: str | bool) -> Options:
    """XLA's options come and go between releases, and one that only brings speed must not stop a run."""
    if _is_known(name, value):
        return {name: value}
    if name in _EARLIER_SWITCHES and _is_known(_EARLIER_SWITCHES[name], True):
        return {_EARLIER_SWITCHES[name]: True}
    log.warning("The XLA of JAX %s has no option %s, so steps may be slower.", jax.__version__, name)
    return {}


def _is_known(name: str, value: str | bool) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
