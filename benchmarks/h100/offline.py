"""Compiles a training step for H100s on a machine that has none. Only for `isolation.run_python`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from meshloom.config.run_config import RunConfig
from meshloom.jobs.kernels import choice
from meshloom.mesh import layout
from meshloom.mesh.placement import stored_shardings
from meshloom.planning import sketch
from meshloom.training.feed import stack_steps

CUDNN = (9, 10, 2)
# Of the H100 SXM with 80 GB, by the names of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


def described_devices(count: int) -> Sequence[Any]:
    device = " ".join(f"{name}: {value}" for name, value in H100.items())
    major, minor, patch = CUDNN
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA H100 80GB HBM3"
        gpu_device_info {{ {device} }}
        dnn_version_info {{ major: {major} minor: {minor} patch: {patch} }}
    """
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return topology.devices


@contextlib.contextmanager
def on_h100s(count: int) -> Iterator[None]:
    """Answers what meshloom and JAX ask of the machine. The kernel's trial counts as passed."""
    devices = described_devices(count)
    major, minor, patch = CUDNN
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(layout, "find_devices", return_value=devices),
        mock.patch.object(sketch, "local_shards", lambda layout: range(layout.batch_shards)),
        mock.patch.object(choice, "trial", return_value=None),
        mock.patch.object(cudnn, "check_cudnn_version", return_value=10_000 * major + 100 * minor + patch),
        mock.patch.object(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 9),
    ):
        yield


def compile_step(
    config: RunConfig, edit_batch: Callable[[Any], Any] = lambda batch: batch
) -> tuple[sketch.Sketch, jax.stages.Compiled]:
    """The step as a run on H100s would compile it, but that XLA cannot time its choices of kernels."""
    with on_h100s(config.execution.layout.size):
        step = sketch.sketch(config)
        trainer = step.trainer()
        shards = step.layout.batch_shards
        feed = stack_steps(
            step.usual_batches(), microbatches=trainer.microbatches, shards=shards, local_shards=range(shards)
        )
        by_rows = step.layout.sharding(["_", "_", "batch"])
        feed = jax.tree.map(lambda x: _placed(x, by_rows), edit_batch(feed))
        state = step.abstract_state()
        state = jax.tree.map(_placed, state, stored_shardings(step.layout, state))
        return step, trainer.compile(state, feed)


def _placed(x: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
