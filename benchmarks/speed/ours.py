"""meshloom's trainer, with its own data pipeline inside the timing."""

import time
from dataclasses import replace

import jax
from breakdown import breakdown
from protocol import FOLDER, OPTIONS, PLAN, process_memory, prove, reply, turns

from meshloom import recipes
from meshloom.data.batches import Microbatches, map_arrays
from meshloom.jobs.task_job import task_job
from meshloom.mesh.devices import on_accelerator
from meshloom.planning.hardware import peak_memory
from meshloom.training.coupled import CoupledLoss
from meshloom.training.evaluation import Evaluator
from meshloom.training.loop import Step
from meshloom.training.state import State

IS_DPO = PLAN["recipe"] == "dpo"

recipe = getattr(recipes, PLAN["recipe"].replace("-", "_"))
job = task_job(recipe(config=FOLDER / ("dense.json" if "dense" in OPTIONS else "config.json")))
began = time.perf_counter()
job.prepare(steps=PLAN["steps"])
reference_seconds = time.perf_counter() - began if IS_DPO else None
state = job.initial_state()
trainer = job.trainer()


def first_loss() -> float:
    batch = job.batches[0]
    if isinstance(job.loss, CoupledLoss):  # It needs the whole batch at once.
        batch = Microbatches(map_arrays(lambda x: x.reshape(1, -1, *x.shape[2:]), batch.arrays))
    evaluator = Evaluator(lambda model, batch, ctx: (job.loss(model, batch, ctx), None), job.ctx)
    figures = evaluator(state.model, [batch]).figures
    # As `transformers` reports it.
    return figures["loss"] + job.config.model.balance_loss * figures.get("balance_loss", 0)


def first_log_probability() -> float:
    """Of all the first step's answers. DPO's first loss is ln 2 whatever the model and the data."""
    return float(job.batches[0].arrays.reference.sum())


if "dense" in OPTIONS:  # It is another model, so it has no loss to agree on.
    prove(lambda: None, on_gpu=on_accelerator())
else:
    prove(first_log_probability if IS_DPO else first_loss, on_gpu=on_accelerator())
building_seconds: dict[int, float] = {}


class TimedBatches:
    def __getitem__(self, step: int) -> Microbatches:
        start = time.thread_time()
        batch = job.batches[step]
        building_seconds[step] = time.thread_time() - start
        return batch


def after_every_shape(state: State) -> State:
    """XLA sets up a program's kernels as it first runs, so compiling is not enough."""
    step = int(state.step)
    feeds = [trainer.feed([job.batches[number]]) for number in range(PLAN["steps"])]
    for program, feed in {trainer.compile(state, feed): feed for feed in feeds}.items():
        state, _ = program(state, feed)
    return replace(state, step=state.step - (int(state.step) - step))


steps = trainer.steps(state, TimedBatches(), until=PLAN["steps"])
done: list[Step] = []
for turn in turns():
    if turn.start == 1:  # The turn that warms up.
        steps = trainer.steps(after_every_shape(done[-1].state), TimedBatches(), until=PLAN["steps"])
    done += [next(steps) for _ in turn]
    jax.block_until_ready(done[-1].state)

peak_bytes = peak_memory() if on_accelerator() else process_memory()
state = done[-1].state
feeds = [trainer.feed([job.batches[number]]) for number in range(PLAN["profiled"])]
reply(
    peak_bytes=peak_bytes,
    reference_seconds=reference_seconds,
    kernel=job.ctx.kernel,
    flops=[job.flops(step.metrics) for step in done],
    fill=[step.metrics["fill"] for step in done],
    building=[building_seconds[number] for number in range(len(done))],
    profile=breakdown(trainer, state, feeds),
)
