"""meshloom's trainer, with its own data pipeline inside the timing."""

import jax
from protocol import FOLDER, PLAN, reply, turns

from meshloom import recipes
from meshloom.runs.job import Job
from meshloom.training.evaluation import Evaluator

job = Job(getattr(recipes, PLAN["recipe"].replace("-", "_"))(config=FOLDER / "config.json"))
state, trainer = job.initial_state(), job.trainer()
for shape in job.batches.shapes:
    trainer.compile(state, trainer.feed([job.batches.empty(shape)]))
reply(proof=Evaluator(job.task.forward, job.ctx)(state.model, [job.batches[0]]).figures["loss"])

steps = trainer.steps(state, job.batches, until=PLAN["steps"])
for turn in turns():
    for _ in turn:
        step = next(steps)
    jax.block_until_ready(step.state)
