"""How near `plan` comes to the compiler's memory and communication, and to the clock.

python benchmarks/planning.py compiler [SEED]    20 jobs drawn at random, on eight virtual devices
python benchmarks/planning.py experts [SEED]     likewise, for models with experts
python benchmarks/planning.py memory             what stages, microbatches and `sequence` save
python benchmarks/planning.py clock              some jobs that this machine can run
"""

import itertools
import random
import sys
import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np

import meshloom as ml
from meshloom.config.run_config import RunConfig
from meshloom.mesh.axes import format_mesh, meshes
from meshloom.planning.sketch import sketch

SIZES = {
    "bert_pretrain": ("small", "medium", "base", "large"),
    "classify": ("small", "base"),
    "lm": ("small", "medium"),
    "t5_pretrain": ("small", "base", "v1.1-base"),
    "translate": ("base", "big"),
}
SPARSE = [
    {"model.experts": 8, "model.active_experts": 2, "model.mlp": 2560},
    {"model.experts": 64, "model.active_experts": 8, "model.mlp": 384},
]
TIMED = [
    ("bert_pretrain", "small", 16, 128, "data=1", 1),
    ("classify", "medium", 8, 128, "data=2", 1),
    ("lm", "small", 2, 256, "data=1", 1),
    ("t5_pretrain", "small", 4, 128, "tensor=2", 1),
    ("bert_pretrain", "small", 4, 512, "fsdp=2", 2),
    ("classify", "small", 16, 128, "stage=2", 4),
]


def drawn(seed: int, count: int = 20, *, sparse: bool = False) -> Iterator[RunConfig]:
    draws = random.Random(seed)
    sizes = {"lm": ("llama-360m",)} if sparse else SIZES
    while count:
        recipe = draws.choice(list(sizes))
        size = draws.choice(sizes[recipe])
        possible = [mesh for mesh in meshes(draws.choice([4, 8])) if sparse or mesh["expert"] == 1]
        config = getattr(ml.recipes, recipe)(
            size=size,
            mesh=format_mesh(draws.choice(possible)),
            batch=draws.choice([32, 64, 128]),
            length=draws.choice([128, 256, 512]),
            microbatches=draws.choice([1, 2, 4]),
            dtype="float32",
            set={"execution.remat": draws.choice(["none", "none", "dots", "full"])},
        )
        if sparse:
            config = config.override(
                draws.choice(SPARSE) | {"model.layers": 8, "model.heads": 12, "model.kv_heads": 4}
            )
        try:
            sketch(config)
        except ml.InputError:
            continue
        count -= 1
        yield config


def named(config: RunConfig) -> str:
    model = config.model
    execution = config.execution
    job = f"{config.recipe} {model.layers}x{model.embed} {config.train.batch}x{config.data.length}"
    job += f" {model.active_experts} of {model.experts}" if model.experts else ""
    return f"{job:<34}{execution.mesh:<30}{execution.microbatches} {execution.remat:<5}"


def compiler(seed: str = "0") -> None:
    compare(drawn(int(seed)))


def experts(seed: str = "0") -> None:
    compare(drawn(int(seed), sparse=True))


def compare(configs: Iterable[RunConfig]) -> None:
    ratios = []
    for config in configs:
        (planned,) = ml.plan(config, "h200")["layouts"]
        compiled = ml.explain(config)
        ratios.append(
            [planned[key] / compiled[key] for key in ("peak_bytes_per_device", "communication_bytes")]
        )
        print(f"{named(config)} memory {ratios[-1][0]:.2f}  communication {ratios[-1][1]:.2f}", flush=True)
    for name, errors in zip(("memory", "communication"), np.abs(np.transpose(ratios) - 1), strict=True):
        near = (errors <= 0.15).sum()
        print(f"{name}: {near} within 15%; median {np.median(errors):.1%}, worst {errors.max():.1%}")


def memory() -> None:
    def show(mesh: str, microbatches: int = 1, remat: str = "none", **options: int) -> None:
        # By default `data=1` unrolls its layers and the meshes scan them, which would not be comparable.
        chosen = {"execution.remat": remat, "execution.unroll": False, "model.positions": options["length"]}
        config = ml.recipes.lm(size="small", mesh=mesh, microbatches=microbatches, set=chosen, **options)
        report = ml.explain(config)
        peak = report["peak_bytes_per_device"] / 1e6
        temporary = report["temporary_bytes_per_device"] / 1e6
        layers = sum(each["bytes_per_device"] for each in report["tensors"] if "layer" in each["dims"]) / 1e6
        print(f"{named(config)} MB: state {peak - temporary:.0f}, layers {layers:.0f}, other {temporary:.0f}")

    for mesh, batch in itertools.product(("data=1", "sequence=4"), (2, 4)):
        show(mesh, batch=batch, length=4096)
    show("data=1", batch=32, length=512)
    for microbatches, remat in itertools.product((1, 4, 16), ("none", "full")):
        show("stage=4", microbatches, remat, batch=32, length=512)


def clock() -> None:
    for recipe, size, batch, length, mesh, microbatches in TIMED:
        options = {"size": size, "batch": batch, "length": length, "mesh": mesh, "microbatches": microbatches}
        config = getattr(ml.recipes, recipe)(**options)
        job = sketch(config)
        ends = []
        state = job.blueprint.create(seed=0, given={})
        for step in job.trainer().steps(state, job.usual_batches() * 5, until=5):
            jax.block_until_ready(step.state)
            ends.append(time.perf_counter())
        planned = ml.plan(config)["layouts"][0]["step_seconds"]
        measured = np.median(np.diff(ends))
        print(
            f"{named(config)} {planned:.2f} s planned, {measured:.2f} s measured: {planned / measured:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    {"compiler": compiler, "experts": experts, "memory": memory, "clock": clock}[sys.argv[1]](*sys.argv[2:])
