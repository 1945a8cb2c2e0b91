"""meshloom's trainer, with its own data pipeline inside the timing."""

import jax
from protocol import FOLDER, PLAN, reply, turns

from meshloom.recipes import bert_pretrain
from meshloom.runs.job import Job
from meshloom.training.evaluation import Evaluator

job = Job(bert_pretrain(config=FOLDER / "config.json"))
state, trainer = job.initial_state(), job.trainer()
for shape in job.batches.shapes:
    trainer.compile(state, trainer.feed([job.batches.empty(shape)]))
reply(loss=Evaluator(job.loss, job.ctx)(state.model, [job.batches[0]])["loss"])

steps = trainer.steps(state, job.batches, until=PLAN["steps"])
for turn in turns():
    for _ in turn:
        step = next(steps)
    jax.block_until_ready(step.state)
