"""`meshloom verify DIR`: on this machine, does a checkpoint of an exact run follow from the one before it?"""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from meshloom import settings
from meshloom.arguments import checked
from meshloom.config.changes import compare, refuse_adjustments
from meshloom.errors import require
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.exact import differences
from meshloom.jobs.job import Job
from meshloom.jobs.own.job import Problem
from meshloom.jobs.stored_job import config_to_resume, job_of_run, read_stored, require_same_data
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.devices import find_devices
from meshloom.mesh.exact.replicas import count_replicas
from meshloom.mesh.param import named_arrays, with_arrays
from meshloom.planning.bits.history import Stretch, stretches
from meshloom.planning.bits.trace import Trace, compare_traces, with_replicas
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.logs import Row, read_log
from meshloom.training.exact.fingerprint import as_text, combined, hashes_of
from meshloom.training.state import State

log = logging.getLogger(__name__)

# A replay evaluates nothing, so the held-out data need not be at hand.
_WITHOUT_EXTRAS = {
    **dict.fromkeys(["eval.data", "eval.target_data"], ()),
    **dict.fromkeys(["eval.patience", "eval.stop_at"]),
    "checkpoint.best": "loss",
    "checkpoint.export": "auto",
    "train.fingerprint_steps": False,
}


@checked
def replay(
    directory: str | os.PathLike[str], *, set: Mapping[str, Any] | None = None, problem: Problem | None = None
) -> dict[str, Any]:
    """What `verify DIR --json` prints. It takes the steps up to the last checkpoint, or `DIR@STEP`, again.

    `set` may have settings that do not change the run, such as execution.mesh. A run of your own model needs
    its `problem`. Nothing is written to the run.
    """
    processes.join()
    run = RunDirectory.named(os.fspath(directory))
    given = settings.flatten(set or {})
    config = config_to_resume(run, given, problem=problem)
    keep_compiled_programs(config.cache)
    for key in given:
        traits = settings.traits(config, key)
        require(
            settings.FREE in traits and settings.ROUNDS not in traits,
            f"A replay takes the run's own {key}. Leave it out.",
        )
    changes = compare(run.config, config, where=run.path)  # As `problem` may have other fields.
    refuse_adjustments(changes, config, where=run.path)
    start, stop = _checkpoints(run)
    parts = stretches(run, config, first=start + 1, last=stop)
    jobs = [_job(run, stretch, given) for stretch in parts]
    unlike = [
        each
        for job, stretch in zip(jobs, parts, strict=True)
        if job.exactness and stretch.exactness
        for each in differences(stretch.exactness.conditions, job.exactness.conditions)
    ]

    mesh = format_mesh(jobs[-1].layout.sizes)
    log.info("Replaying from step %s to %s, on the mesh %s.", f"{start:,}", f"{stop:,}", mesh)
    stored = as_text(hashes_of(_state_at(stop, jobs[-1], run)))
    logged = _logged(run, "metrics", start, stop)
    tensors = {
        step: row.get("tensors", {}) for step, row in _logged(run, "fingerprints", start, stop).items()
    }
    tensors[stop] = stored
    pairs = (
        (Trace(actual.step, logged.get(actual.step, {}), tensors.get(actual.step, {})), actual)
        for actual in _replayed(jobs, parts, run, fingerprinted=tensors)
    )
    found = compare_traces(pairs)
    return {
        "same": found["first_difference"] is None,
        "from": start,
        "to": stop,
        "mesh": mesh,
        "fingerprint": combined(stored),
        **found,
        "other_conditions": list(dict.fromkeys(unlike)),
    }


def _checkpoints(run: RunDirectory) -> tuple[int, int]:
    """The steps of the two. Before the first checkpoint comes the start, which the seed gives."""
    saved = run.checkpoints.steps()
    require(
        saved,
        f"The run in {run.path} has no checkpoint to check. Keep them, with checkpoint.keep_when_finished.",
    )
    stop = run.checkpoints.choose(run.which, metric=run.config.checkpoint.best) if run.which else saved[-1]
    return max((step for step in saved if step < stop), default=0), stop


def _job(run: RunDirectory, stretch: Stretch, given: Mapping[str, Any]) -> Job:
    """Unless it is given a mesh, it has the run's replica, as often as the devices at hand allow."""
    require(
        stretch.config.train.exact,
        f"Step {stretch.last:,} of the run in {run.path} was not exact, so its bits cannot be repeated. Name "
        "a checkpoint after exact steps, as in DIR@STEP, or start a run with --exact.",
    )
    config = stretch.config.override({**_WITHOUT_EXTRAS, **given})
    if "execution.mesh" not in given:
        layout = replace(stretch.config.execution.layout, devices=1)  # Only for its sizes.
        size = layout.size // count_replicas(layout)
        wanted = config.execution.devices if "execution.devices" in given else max(size, processes.count())
        config = config.override(with_replicas(layout, max(len(find_devices(wanted)) // size, 1)))
    job = job_of_run(config, run, resuming=True)
    require_same_data(job, run, changes=given)
    assert job.exactness
    recorded = stretch.exactness or job.exactness
    require(
        job.exactness.replica == recorded.replica,
        f"The run's replica was {recorded.replica}, and on this mesh it is {job.exactness.replica}, which "
        "would change its bits. Change only data and fsdp.",
    )
    job.prepare(run)
    return job


def _state_at(step: int, job: Job, run: RunDirectory) -> State:
    found = RunDirectory(run.path, str(step)).from_checkpoint(functools.partial(read_stored, job))
    assert found
    state, _ = found
    return replace(state, model=job.restored(state.model, run))


def _logged(run: RunDirectory, name: str, start: int, stop: int) -> dict[int, Row]:
    return {row["step"]: row for row in read_log(run.path, name) if start < row["step"] <= stop}


def _replayed(
    jobs: list[Job], parts: list[Stretch], run: RunDirectory, *, fingerprinted: Mapping[int, object]
) -> Iterator[Trace]:
    start = parts[0].first - 1
    state = _state_at(start, jobs[0], run) if start else jobs[0].initial_state()
    for job, stretch in zip(jobs, parts, strict=True):
        state = with_arrays(job.abstract_state(), named_arrays(state))  # For this stretch's optimizer.
        for step in job.trainer().steps(state, job.batches, until=stretch.last):
            state = step.state
            hashes = hashes_of(state) if step.number in fingerprinted else {}
            yield Trace(step.number, step.metrics, as_text(hashes))
