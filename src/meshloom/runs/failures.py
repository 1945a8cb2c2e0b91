"""Saying why a run failed, and what to do about it."""

import re
import traceback

import jax

from meshloom.errors import InputError, RunError
from meshloom.jobs.job import Job
from meshloom.mesh import processes
from meshloom.storage.paths import is_store_failure

_LOST_PEER = "gloo|nccl|unavailable|coordination|connected state"


def explain(error: BaseException, job: Job) -> RunError | None:
    """A library's error in the user's terms, if it is one that a user can act on."""
    cause = str(error).strip().partition("\n")[0]
    is_users = isinstance(error, InputError)
    from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and not is_users
    exhausted = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
    if isinstance(error, MemoryError) or (from_xla and exhausted):
        return RunError(f"Out of memory ({cause}). {_ways_to_save_memory(job)}")
    if from_xla and processes.count() > 1 and re.search(_LOST_PEER, cause, re.IGNORECASE):
        return RunError(f"Another process has died or stalled ({cause}). Start the job again to resume it.")
    if isinstance(error, OSError) or is_store_failure(error):
        return RunError(f"Reading or writing failed: {cause}. Saved checkpoints are untouched.")
    return None


def _ways_to_save_memory(job: Job) -> str:
    if groups := job.config.train.groups:
        return (
            "In an exact run, fsdp in place of data in --mesh saves memory. Before its first checkpoint, so "
            f"do --set train.exact_groups={2 * groups} and --set execution.remat=full."
        )
    return (
        "These save memory and leave the run the same: --microbatches "
        f"{2 * job.config.execution.microbatches}, --set execution.remat=full, and fsdp in place of data "
        "in --mesh."
    )


def message(error: BaseException) -> str:
    """For status.json. Only our own errors make sense without their type."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return traceback.format_exception_only(error)[0].strip()
