"""Starting or resuming a run: every check, and then the state to start from."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from meshloom.config.changes import Change, compare, refuse_adjustments, with_earlier_decisions
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.job import Job
from meshloom.jobs.stored_job import job_of_run, read_stored, require_same_data
from meshloom.jobs.task_job import open_job
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.param import LAYER
from meshloom.mesh.placement import as_params, has_pipeline
from meshloom.planning.search import with_planned_mesh
from meshloom.rundir.checkpoints import Record
from meshloom.rundir.directory import EXPORT, Checkpoint, RunDirectory
from meshloom.runs import exact, mlperf
from meshloom.runs.cadence import Cadence
from meshloom.runs.tracking.feed import require_trackers
from meshloom.storage.paths import locate
from meshloom.training.loop import Trainer
from meshloom.training.state import State

log = logging.getLogger(__name__)


def given_directory(config: RunConfig) -> RunDirectory | None:
    if not config.out:
        return None
    directory = RunDirectory(locate(config.out))
    require(
        directory.holds_run() or directory.is_free(),
        f"{directory.path} is already there, and is neither a run nor an empty folder. Choose another --out.",
    )
    return directory


def new_directory(recipe: str) -> RunDirectory:
    def reserve() -> str:
        stem = f"runs/{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            with contextlib.suppress(FileExistsError):  # Another job started in the same second.
                Path(name).mkdir(parents=True)
                break
        return name

    return RunDirectory(Path(processes.on_leader(reserve)))


def prepare_job(
    config: RunConfig,
    directory: RunDirectory | None,
    *,
    on_purpose: bool,
    metric_names: Collection[str],
) -> tuple[Job, dict[str, Change] | None]:
    """The job, and how its settings differ from those of the run in the directory, if there is one."""
    if config.execution.mlperf:
        mlperf.library()
    require_trackers(config)
    if directory is None or not directory.holds_run():
        job = open_job(with_planned_mesh(config), metric_names=metric_names)
        changes = None
        job.introduce()
    else:
        stored = directory.config
        where = directory.path
        require(
            stored.recipe == config.recipe,
            f"The run in {where} is one of {stored.recipe}, and not {config.recipe}. Choose another --out.",
        )
        require(
            not directory.has_only_export(),
            f"The run in {where} is finished, and has no checkpoint to go on from. Its model is in "
            f"{where / EXPORT}. To train that further, give it as --init with another --out.",
        )
        config = with_planned_mesh(with_earlier_decisions(config, stored))
        job = job_of_run(config, directory, resuming=on_purpose, metric_names=metric_names)
        changes = compare(stored, job.config, where=where)
        require_same_data(job, directory, changes)
        if not on_purpose:  # After the data, from which some defaults follow, such as the warm-up.
            refuse_adjustments(changes, job.config, where=where)
        exact.require_same_rounding(job, directory, changes)
    exact.announce(job)
    # This is also where processes wait for the slowest to prepare.
    views = processes.gather([job.fingerprints["data"], job.steps, changes is None])
    odd = next((process for process, view in enumerate(views) if view != views[0]), None)
    require(odd is None, f"Processes 0 and {odd} see different data, settings or --out. Give all the same.")
    return job, changes


def first_state(job: Job, directory: RunDirectory) -> tuple[State, Record | None]:
    where = directory.path

    def read(checkpoint: Checkpoint) -> State:
        step = checkpoint.record.step
        require(
            step <= job.steps, f"The run in {where} is at step {step:,}, so it cannot end at {job.steps:,}."
        )
        return read_stored(job, checkpoint)

    if found := directory.from_checkpoint(read):
        state, checkpoint = found
        log.info("Resuming from step %s.", f"{checkpoint.record.step:,}")
        if checkpoint.record.step == job.steps:
            log.info("That was the last step, so nothing is trained. For more, resume with a higher --steps.")
        return replace(state, model=job.restored(state.model, directory)), checkpoint.record
    return job.initial_state(), None


def announce(job: Job, state: State) -> None:
    weights = sum(math.prod(param.shape) for param in as_params(job.layout, state.model).values())
    mesh = format_mesh(job.layout.sizes)
    log.info("%s weights on the mesh %s, for %s steps.", f"{weights:,}", mesh, f"{job.steps:,}")
    stages = job.layout.ways(LAYER)
    if has_pipeline(job.layout) and stages > job.config.execution.microbatches:
        log.warning("The stages will mostly wait for each other. Try --microbatches %s.", 4 * stages)


def compile_steps(job: Job, trainer: Trainer, state: State, cadence: Cadence) -> None:
    execution = job.config.execution
    step = int(state.step)
    if step + execution.steps_per_dispatch > cadence.last_step:
        return
    log.info("Compiling the step.")
    is_timed = execution.precompile or execution.mlperf or execution.profile or job.config.eval.stop_at
    if is_timed or processes.count() > 1:
        for batch in job.usual_batches():
            trainer.compile(state, trainer.feed([batch for _ in range(execution.steps_per_dispatch)]))
    else:
        # Nobody is kept waiting, and the run starts sooner if it compiles shapes as they come.
        trainer.compile_next(state, job.batches, until=cadence.next_pause(step))
