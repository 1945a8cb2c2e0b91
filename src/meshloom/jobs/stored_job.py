"""The job of a run that has begun, to go on with it or to replay it."""

from collections.abc import Collection
from dataclasses import replace

from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError
from meshloom.jobs.job import Job
from meshloom.jobs.task_job import open_job
from meshloom.rundir.directory import Checkpoint, RunDirectory
from meshloom.training.state import State


def job_of_run(
    config: RunConfig, directory: RunDirectory, *, resuming: bool, metric_names: Collection[str] = ()
) -> Job:
    """With the run's own tokenizer and files. When `resuming`, the `--init` model is not opened."""
    job = open_job(
        config,
        run_tokenizer=None if config.is_own else directory.tokenizer,
        run_files=directory.kept_files,
        resuming=resuming,
        metric_names=metric_names,
    )
    return replace(job, kept_files=directory.kept_files, init_commit=directory.init_commit)


def read_stored(job: Job, checkpoint: Checkpoint) -> State:
    """Its model is only what `Job.stored` keeps."""
    like = job.abstract_state()
    return checkpoint.read(replace(like, model=job.stored(like.model)), job.layout)


def require_same_data(job: Job, directory: RunDirectory, changes: Collection[str]) -> None:
    if job.fingerprints["data"] == directory.description["fingerprints"]["data"]:
        return
    where = directory.path
    if job.config.is_own:
        raise InputError(
            f"The first batch is not that of the run in {where}. Restore the data, or choose another --out."
        )
    message = (
        f"The data has changed: {', '.join(job.config.data.paths)} does not give the tokens that the run "
        f"in {where} was trained on. Restore it, or start a new run from these weights with --init."
    )
    suspects = [key for key in changes if key.startswith(("data.", "task.")) and key != "data.paths"]
    if suspects:
        message += f" These settings differ: {', '.join(suspects)}."
    raise InputError(message)
