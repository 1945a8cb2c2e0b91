"""meshloom's trainer, with its own data pipeline inside the timing."""

import time
from typing import Any

import jax
from breakdown import breakdown
from protocol import FOLDER, PLAN, process_memory, prove, reply, turns

from meshloom import recipes
from meshloom.jobs.task_job import Job
from meshloom.mesh.devices import on_accelerator
from meshloom.planning.hardware import peak_memory
from meshloom.training.evaluation import Evaluator

job = Job(getattr(recipes, PLAN["recipe"].replace("-", "_"))(config=FOLDER / "config.json"))
state = job.initial_state()
trainer = job.trainer()
prove(
    lambda: Evaluator(job.task.forward, job.ctx)(state.model, [job.batches[0]]).figures["loss"],
    on_gpu=on_accelerator(),
)
building: dict[int, float] = {}


class Timed:
    def __getitem__(self, step: int) -> Any:
        start = time.thread_time()
        batch = job.batches[step]
        building[step] = time.thread_time() - start
        return batch


steps = trainer.steps(state, Timed(), until=PLAN["steps"])
done = []
for turn in turns():
    if turn.start == 1:  # The turn that warms up.
        for number in range(PLAN["steps"]):
            trainer.compile(done[-1].state, trainer.feed([job.batches[number]]))
    done += [next(steps) for _ in turn]
    jax.block_until_ready(done[-1].state)

peak_bytes = peak_memory() if on_accelerator() else process_memory()
state = done[-1].state
feeds = [trainer.feed([job.batches[number]]) for number in range(PLAN["profiled"])]
reply(
    peak_bytes=peak_bytes,
    kernel=job.ctx.kernel,
    flops=[job.flops(step.metrics) for step in done],
    fill=[step.metrics["fill"] for step in done],
    building=[building[number] for number in range(len(done))],
    profile=breakdown(trainer, state, feeds),
)
