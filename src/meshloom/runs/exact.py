"""What a run does besides if it is exact: it logs fingerprints, and keeps to the way in which it rounds."""

import logging
from collections.abc import Mapping

from meshloom import settings
from meshloom.config.changes import Change
from meshloom.errors import require
from meshloom.jobs.exact import differences, warn_of_idle_replicas
from meshloom.jobs.job import Job
from meshloom.mesh import processes
from meshloom.rundir.directory import RunDirectory
from meshloom.runs.journal import Journal
from meshloom.training.exact.fingerprint import as_text, combined, hashes_of
from meshloom.training.state import State

log = logging.getLogger(__name__)


def announce(job: Job) -> None:
    """Every process must take part."""
    if not job.exactness:
        if job.config.train.fingerprint_steps:
            log.warning("train.fingerprint_steps is ignored, as the run is not --exact.")
        return
    log.info("The run is exact. Groups in a step: %s at most.", job.config.train.groups)
    warn_of_idle_replicas(job.config, job.layout)
    first, *others = processes.gather(job.exactness.conditions)
    for rank, theirs in enumerate(others, start=1):
        found = differences(first, theirs)
        require(
            not found, f"An exact run needs machines that are alike. In process {rank}, {'; '.join(found)}."
        )


def log_fingerprint(state: State, journal: Journal) -> str:
    """For a checkpoint. Every process must take part."""
    step = int(state.step)
    fingerprint = combined(as_text(hashes_of(state)))
    log.info("Step %s has the fingerprint %s.", f"{step:,}", fingerprint)
    journal.event("fingerprint", step, fingerprint=fingerprint)
    return fingerprint


def require_same_rounding(job: Job, directory: RunDirectory, changes: Mapping[str, Change]) -> None:
    recorded = directory.exactness
    if not (job.exactness and recorded and directory.checkpoints.steps()):
        return
    keys = [key for key in changes if settings.ROUNDS in settings.traits(job.config, key)]
    found = [f"{key} is {changes[key].new} here and {changes[key].old} there" for key in keys]
    if job.exactness.replica != recorded.replica:
        replicas = f"{job.exactness.replica} here and {recorded.replica} there"
        found.append(f"a replica is {replicas} (only data and fsdp may change)")
    require(
        not found,
        f"The run in {directory.path} is exact, and this would change its bits: {'; '.join(found)}. "
        "To give up exactness, use `meshloom resume` with --set train.exact=false.",
    )
    if changed := differences(recorded.conditions, job.exactness.conditions):
        log.warning(
            "This machine is not like the last one: %s. The run goes on, but its bits may part from those "
            "that it would have had there.",
            "; ".join(changed),
        )
