"""What --exact costs on one device: exact and ordinary steps take turns on the same examples.

GLIBC_TUNABLES=glibc.malloc.hugetlb=1 python benchmarks/speed/exact_cost.py --jobs pretrain sst2
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro
from jobs import JOBS, Training
from referee import wake_memory

from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.task_job import TaskJob, task_job
from meshloom.training.loop import Step

TRAINING = {name: job for name, job in JOBS.items() if isinstance(job, Training)}


@dataclass(frozen=True)
class Settings:
    jobs: tuple[Literal[tuple(TRAINING)], ...] = tuple(TRAINING)
    dtype: Literal["float32", "bfloat16"] = "float32"
    rounds: int = 8
    groups: int | None = None
    """In place of the default."""
    data: Path = Path("../shared/data")


def warm_steps(job: TaskJob, count: int) -> Iterator[Step]:
    """The first steps, after they have been taken once, so that every program has been compiled and run."""
    job.prepare(steps=count)
    trainer = job.trainer()
    for step in trainer.steps(job.initial_state(), job.batches, until=count):
        step.wait()
    del step
    return trainer.steps(job.initial_state(), job.batches, until=count)


def measure(name: str, settings: Settings) -> str:
    ordinary = TRAINING[name].job(settings.data, batch=TRAINING[name].batch, dtype=settings.dtype)
    changes = {"train.exact": True, "train.exact_groups": settings.groups or "auto"}
    exact = task_job(ordinary.config.override(changes))
    runs = [warm_steps(job, settings.rounds + 1) for job in (ordinary, exact)]
    seconds = np.zeros((settings.rounds + 1, 2))
    losses = np.zeros_like(seconds)
    for turn in np.ndindex(seconds.shape):
        wake_memory()
        start = time.perf_counter()
        step = next(runs[turn[1]])
        jax.block_until_ready(step.state)
        seconds[turn] = time.perf_counter() - start
        losses[turn] = step.metrics["loss"]
    np.testing.assert_allclose(*losses[0], rtol=1e-4 if settings.dtype == "float32" else 2e-2)
    timed = seconds[1:]  # The first step also waits for its batch.
    costs = timed[:, 1] / timed[:, 0] - 1
    total = timed[:, 1].sum() / timed[:, 0].sum() - 1
    spread = f"{total:+.0%} ({costs.min():+.0%} to {costs.max():+.0%})"
    return f"| `{name}` | {exact.config.train.groups} | {timed[:, 0].mean():.2f} | {spread} |"


def main(settings: Settings) -> None:
    logging.getLogger("meshloom").setLevel(logging.ERROR)
    keep_compiled_programs(None)
    print("| job | groups | seconds for an ordinary step | an exact one takes |\n| --- | --- | --- | --- |")
    for name in settings.jobs:
        print(measure(name, settings), flush=True)


main(tyro.cli(Settings, description=__doc__))
