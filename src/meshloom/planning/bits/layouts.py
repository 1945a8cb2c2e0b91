"""`meshloom verify --exact`: a few steps of one job on several layouts, which must give the same bits."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.jobs.exact import warn_of_idle_replicas
from meshloom.jobs.job import Job
from meshloom.jobs.task_job import open_job
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.exact.replicas import count_replicas
from meshloom.planning.bits.trace import Trace, compare_traces, with_replicas
from meshloom.planning.search import with_planned_mesh
from meshloom.planning.verdict import relative_differences, verdict
from meshloom.training.exact.fingerprint import combined
from meshloom.training.exact.trainer import ExactTrainer

log = logging.getLogger(__name__)


def verify_bits(configs: Sequence[RunConfig], *, steps: int) -> dict[str, Any]:
    """Each is compared with the first, and a lone one with a run in which one replica does all the work."""
    configs = [with_planned_mesh(each).override({"train.fingerprint_steps": True}) for each in configs]
    is_lone = len(configs) == 1
    if is_lone:
        layout = configs[0].execution.layout
        can_shrink = not on_accelerator() and processes.count() == 1
        configs.insert(
            0, configs[0].override(with_replicas(layout, 1 if can_shrink else count_replicas(layout)))
        )
    reference, *jobs = map(open_job, configs)  # Any misfit is found before compiling.
    for job in jobs:
        _warn_if_telling_little(job, reference)

    expected = list(_traces(reference, steps, alone=is_lone))
    compared = [_compare(job, expected) for job in jobs]
    name = format_mesh(reference.layout.sizes)
    if is_lone and count_replicas(reference.layout) > 1:
        name += " (one replica at work)"
    return verdict(compared, reference=name, steps=len(expected)) | {
        "exact": True,
        "groups": reference.config.train.groups,
        "fingerprint": combined(expected[-1].fingerprints),
    }


def _warn_if_telling_little(job: Job, reference: Job) -> None:
    if job.exactness and reference.exactness and job.exactness.replica != reference.exactness.replica:
        log.warning(
            "Only data and fsdp may differ in exact runs, but these replicas are %s and %s.",
            reference.exactness.replica,
            job.exactness.replica,
        )
    if count_replicas(job.layout) == count_replicas(reference.layout) == 1:
        log.warning("With one replica on each side, this shows only that the run repeats.")
    warn_of_idle_replicas(job.config, job.layout)


def _compare(job: Job, expected: list[Trace]) -> dict[str, Any]:
    actual = list(_traces(job, len(expected)))
    theirs, ours = (np.array([step.metrics["loss"] for step in each]) for each in (expected, actual))
    return {
        "mesh": format_mesh(job.layout.sizes),
        "fingerprint": combined(actual[-1].fingerprints),
        "max_loss_difference": float(relative_differences(theirs, ours).max()),
        **compare_traces(zip(expected, actual, strict=True)),
    }


def _traces(job: Job, steps: int, *, alone: bool = False) -> Iterator[Trace]:
    log.info("Running on %s.", format_mesh(job.layout.sizes))
    job.prepare(steps=steps)
    trainer = job.trainer()
    assert isinstance(trainer, ExactTrainer)
    if alone:
        trainer.use_one_replica()
    for step in trainer.steps(job.initial_state(), job.batches, until=min(steps, job.steps)):
        yield Trace(step.number, step.metrics, step.fingerprints)
