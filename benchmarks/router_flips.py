"""How often rounding flips a router's near tie between two meshes, and how far their runs then part.

python benchmarks/router_flips.py --dtype float32

Flips are counted from each expert's number of tokens, so two in one layer and step that cancel are missed.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import meshloom as ml
from meshloom.jobs.task_job import TaskJob, task_job
from meshloom.mesh.param import map_params
from meshloom.mesh.placement import to_devices, to_host
from meshloom.training.evaluation import Evaluator

LAYERS = 4
ACTIVE = 2
MLP = 64
SHAPE = {"model.architecture": "llama", "model.layers": LAYERS, "model.embed": 64, "data.vocab_size": 512}
SPARSE = {"model.experts": 8, "model.active_experts": ACTIVE, "model.mlp": MLP}
DENSE = {"model.mlp": ACTIVE * MLP}

Row = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    mesh: str = "expert=2,tensor=2"
    """It is compared with one device, and so is the next."""
    dense_mesh: str = "data=2,tensor=2"
    dtype: Literal["float32", "bfloat16"] = "float32"
    steps: int = 300
    lr: float = 2e-3
    data: Path = Path("../shared/data/text/tiny-shakespeare.txt.gz")


def job_of(settings: Settings, model: dict[str, int], mesh: str, seed: int = 0) -> TaskJob:
    options = {"steps": settings.steps, "lr": settings.lr, "dtype": settings.dtype, "seed": seed}
    config = ml.recipes.lm(
        size="tiny", data=settings.data, batch=32, length=64, mesh=mesh, set=SHAPE | model, **options
    )
    return task_job(config)


def metrics_of(job: TaskJob) -> list[Row]:
    return [step.metrics for step in job.trainer().steps(job.initial_state(), job.batches, until=job.steps)]


def flips(ours: Row, theirs: Row) -> int:
    moved = np.abs(np.subtract(ours["expert_load"], theirs["expert_load"])).sum() / 2
    return round(moved * ours["tokens"] * ACTIVE)


def with_the_same_weights(alone: TaskJob, split: TaskJob) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """The run on one device, and what both meshes make of each next batch with that run's weights."""

    def evaluator(job: TaskJob) -> Evaluator:
        return Evaluator(lambda model, batch, ctx: (job.loss(model, batch, ctx), None), job.ctx)

    def moved(param: ml.Param) -> ml.Param:
        return to_devices(split.layout, to_host(alone.layout, param), param)

    on_one, on_mesh = evaluator(alone), evaluator(split)
    run = []
    pairs = []
    for step in alone.trainer().steps(alone.initial_state(), alone.batches, until=alone.steps):
        run.append(step.metrics)
        following = step.number % alone.steps
        ours = on_one(step.state.model, [alone.batches[following]])
        theirs = on_mesh(map_params(moved, step.state.model), [split.batches[following]])
        pairs.append((ours.figures, theirs.figures))
    return run, pairs


def parting(run: list[Row], reference: list[Row]) -> str:
    differences = [
        abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(run, reference, strict=True)
    ]
    steps = sorted({min(step, len(run)) for step in (1, 20, 100, len(run))})
    return ", ".join(f"{max(differences[:step]):.1e} by step {step}" for step in steps)


def main(settings: Settings) -> None:
    logging.getLogger("meshloom").setLevel(logging.ERROR)
    ml.Layout(settings.mesh).open()
    split = job_of(settings, SPARSE, settings.mesh)
    reference, pairs = with_the_same_weights(job_of(settings, SPARSE, "data=1"), split)
    routed = LAYERS * sum(ours["tokens"] for ours, _ in pairs)
    print(f"With the same weights: {sum(flips(*pair) for pair in pairs):,} flips in {routed:,} routings.")
    for name, has_flip in (("with", True), ("without", False)):
        differences = [abs(a["loss"] / b["loss"] - 1) for a, b in pairs if bool(flips(a, b)) == has_flip]
        print(f"  {len(differences)} steps {name} one: losses within {max(differences, default=0):.1e}")

    run = metrics_of(split)
    first = next((n + 1 for n, pair in enumerate(zip(run, reference, strict=True)) if flips(*pair)), None)
    print(f"As two runs, the first flip is at step {first}. The largest relative difference in loss:")
    print(f"  experts: {parting(run, reference)}", flush=True)
    dense = (metrics_of(job_of(settings, DENSE, mesh)) for mesh in (settings.dense_mesh, "data=1"))
    print(f"  dense: {parting(*dense)}")
    print(f"  another seed: {parting(metrics_of(job_of(settings, SPARSE, 'data=1', seed=1)), reference)}")


main(tyro.cli(Settings, description=__doc__))
