"""meshloom's side: a real job, with its data pipeline and the reading of its metrics inside the timing.

It also writes the first weights and every batch, for the peer.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from side import FOLDER, PLAN, Outcome, take_turns
from synthetic import write_data

from meshloom import recipes
from meshloom.jobs.task_job import TaskJob, task_job
from meshloom.mesh.param import named_arrays
from meshloom.planning.doctor.machine import versions
from meshloom.planning.hardware import peak_flops, peak_memory
from meshloom.settings import parse_assignments
from meshloom.training.state import State

_CUDNN_ATTENTION = "__cudnn$fmha"
_CUDNN_WITH_MASK = "__cudnn$fmhaScaleBias"  # These models have no bias of their own.


def make_job() -> TaskJob:
    shape = {name: PLAN[name] for name in ("batch", "length")}
    files = write_data(FOLDER, is_bert=PLAN["recipe"] == "bert_pretrain", vocab=PLAN["vocab"], **shape)
    attention = {"execution.attention": "auto" if PLAN["tiny"] else "fused"}
    config = getattr(recipes, PLAN["recipe"])(
        size=PLAN["size"],
        steps=PLAN["steps"],
        dtype=PLAN["dtype"],
        cache=FOLDER / "cache",
        set=attention | PLAN["settings"] | parse_assignments(PLAN["set"]),
        **shape,
        **files,
    )
    return task_job(config)


def write_for_peer(job: TaskJob, state: State) -> None:
    job.export(state.model, FOLDER / "model")
    model = job.config.model
    settings = {"model": asdict(model), "optimizer": asdict(job.config.optimizer)}
    if rope := getattr(model, "rope", None):
        settings["model"]["frequencies"] = rope.frequencies(model.head_size).tolist()
    (FOLDER / "settings.json").write_text(json.dumps(settings))

    for step in range(job.steps):
        selection, packing = job.batches.plan(step)
        batch = job.batches.examples.collate(selection, packing, packing.rows)
        if batch.tokens.ids.shape != (PLAN["batch"], PLAN["length"]) or (batch.tokens.segment_ids != 1).any():
            raise SystemExit("Some row is not one whole example, and the peer has no mask for that.")
        np.savez(FOLDER / f"batch-{step}.npz", **named_arrays(batch))


class Ours:
    def __init__(self) -> None:
        self.job = make_job()
        state = self.job.initial_state()
        if PLAN["has_peer"]:
            write_for_peer(self.job, state)
        self.trainer = self.job.trainer()
        self.steps = self.trainer.steps(state, self.job.batches, until=self.job.steps)
        self.metrics: dict[str, Any] = {}

    def train(self, count: int) -> Outcome:
        step = next(self.steps)
        for following in itertools.islice(self.steps, count - 1):
            self.metrics = step.metrics  # One step late, as a run reads them.
            step = following
        self.metrics = step.metrics
        jax.block_until_ready(step.state)
        return Outcome(self.metrics["loss"], self.metrics["grad_norm"])

    def describe(self) -> dict[str, Any]:
        # A layer whose spec the kernel does not take goes the plain way, whatever was chosen at the start.
        programs = [program.as_text() for program in self.trainer.programs.values()]
        if self.job.ctx.kernel and not all(_CUDNN_ATTENTION in text for text in programs):
            raise SystemExit("The compiled step does not call cuDNN's attention.")
        if self.job.config.model.experts and not (PLAN["tiny"] or self.job.ctx.grouped_kernel):
            raise SystemExit("The experts' products do not run in their kernel.")
        return {
            "device": jax.devices()[0].device_kind,
            "versions": versions(),
            "attention": self.job.ctx.kernel or "plain",
            "dense_mask": any(_CUDNN_WITH_MASK in text for text in programs),
            "dropout": self.job.config.model.dropout,
            "flops_per_step": self.job.flops(self.metrics),
            "peak_flops": peak_flops(tflops_per_device=self.job.config.execution.peak_tflops, devices=1),
            "peak_bytes": peak_memory(),
        }


def profile(work: Callable[[], Outcome]) -> Iterator[tuple[str, float]]:
    with jax.profiler.trace(FOLDER / "profile"):
        work()
    (trace,) = (FOLDER / "profile").rglob("*.xplane.pb")
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from ((event.name, event.duration_ns / 1e9) for event in line.events)


ours = Ours()
take_turns(ours.train, describe=ours.describe, profile=profile)
