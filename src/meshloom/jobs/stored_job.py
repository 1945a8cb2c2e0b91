"""The job of a run that has begun, to go on with it or to replay it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from meshloom.config.run_config import OWN, RunConfig
from meshloom.errors import InputError, require
from meshloom.jobs.job import Job
from meshloom.jobs.task_job import open_job
from meshloom.rundir.directory import Checkpoint, RunDirectory
from meshloom.settings import flatten, keys
from meshloom.tasks.shared.user_code import require_confirmed
from meshloom.training.state import State


def config_to_resume(
    directory: RunDirectory, changes: Mapping[str, Any], *, problem: Any = None
) -> RunConfig:
    require(
        (directory.config.recipe == OWN) == (problem is not None),
        f"{directory.path}: a run of your own model, and only that, is resumed or replayed with its class. "
        "Run its program again, or call ml.resume(DIR, problem=..., set=...) or ml.replay(DIR, problem=...).",
    )
    config = directory.config if problem is None else replace(directory.config, model=problem)
    require_confirmed(keys(directory.config), flatten(changes), source=directory.path)
    return config.override(changes)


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
        f"in {where} was trained on. Restore it, or choose another --out. "
        "With --init, a new run starts from this one's weights."
    )
    suspects = [key for key in changes if key.startswith(("data.", "task.")) and key != "data.paths"]
    if suspects:
        message += f" These settings differ: {', '.join(suspects)}."
    raise InputError(message)
