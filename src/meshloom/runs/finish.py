"""The end of a run: which model it exports, and what becomes of its checkpoints."""

import logging
from pathlib import Path

from meshloom.inference.scorer import warn_if_trivial
from meshloom.jobs.job import Job
from meshloom.jobs.model_card import run_card, write_card
from meshloom.mesh import processes
from meshloom.models.config import Model
from meshloom.rundir.checkpoints import Checkpoints, Record
from meshloom.rundir.directory import EXPORT, Checkpoint, RunDirectory
from meshloom.rundir.scores import lower_is_better

log = logging.getLogger(__name__)


def _best_model(job: Job, out: Path) -> tuple[Model, Record]:
    def read(checkpoint: Checkpoint) -> Model:
        return checkpoint.read({"model": job.stored(job.abstract_state().model)}, job.layout)["model"]

    found = RunDirectory(out, "best").from_checkpoint(read)
    assert found
    model, checkpoint = found
    metric = job.config.checkpoint.best or ""
    extreme = "lowest" if lower_is_better(metric) else "highest"
    log.info(
        "Exporting step %s, which has the %s %s. It is also %s@best.",
        f"{checkpoint.record.step:,}",
        extreme,
        metric.removeprefix("-"),
        out,
    )
    return model, checkpoint.record


def export(job: Job, model: Model, record: Record, out: Path, *, has_best: bool) -> Record:
    """The last model or the best, whose record it returns. There is no best if no score was a number."""
    if job.config.exports_best and has_best:
        model, record = _best_model(job, out)
    job.export_run(model, out)
    if not job.config.is_own:
        as_stored = RunDirectory(out)  # With the settings of the latest resume.
        write_card(out / EXPORT, lambda: run_card(as_stored, step=record.step, scores=record.scores))
    for name, scores in record.scores.items():
        warn_if_trivial(name, scores)
    return record


def drop_checkpoints(checkpoints: Checkpoints, *, exported_step: int) -> None:
    """The exported one goes last, so that after a kill the same command gives the same export."""

    def drop() -> None:
        for step in sorted(checkpoints.steps(), key=lambda step: step == exported_step):
            checkpoints.delete(step)

    processes.on_leader(drop)
    log.info("Deleted the checkpoints, as checkpoint.keep_when_finished is false.")
