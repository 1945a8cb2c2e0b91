"""Saying why a run failed, and what to do about it."""

import re

import jax

from meshloom.errors import InputError, RunError
from meshloom.jobs.job import Job
from meshloom.mesh import processes
from meshloom.storage.paths import is_store_failure
from meshloom.training.loop import Step

_LOST_PEER = "gloo|nccl|unavailable|coordination|connected state"


def explain(error: BaseException, job: Job) -> RunError | None:
    """A library's error in the user's terms, if it is one that a user can act on."""
    cause = str(error).strip().partition("\n")[0]
    is_users = isinstance(error, InputError)
    from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and not is_users
    exhausted = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
    if isinstance(error, MemoryError) or (from_xla and exhausted):
        return RunError(
            f"Out of memory ({cause}). These save memory and leave the run the same: --microbatches "
            f"{2 * job.config.execution.microbatches}, --set execution.remat=full, and fsdp in place of data "
            "in --mesh."
        )
    if from_xla and processes.count() > 1 and re.search(_LOST_PEER, cause, re.IGNORECASE):
        return RunError(f"Another process has died or stalled ({cause}). Start the job again to resume it.")
    if isinstance(error, OSError) or is_store_failure(error):
        return RunError(f"Reading or writing failed: {cause}. Saved checkpoints are untouched.")
    return None


def divergence(step: Step, job: Job) -> RunError:
    return RunError(
        f"{step.bad_in_a_row} steps in a row were not finite, and were skipped. In the last, step "
        f"{step.number}, the first bad tensor was {step.first_bad_tensor}, and the examples were "
        f"{job.examples_of(step.number)}. Resume with a lower optimizer.lr, or train.skip."
    )
