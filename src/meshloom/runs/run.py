"""A run from its first step, or its last checkpoint, to its export."""

import contextlib
import logging
import math
import os
import shlex
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from meshloom.arguments import checked
from meshloom.config.periods import parse_period
from meshloom.config.run_config import OWN, RunConfig
from meshloom.errors import Stopped, require
from meshloom.inference.scorer import UserMetric, warn_if_trivial
from meshloom.jobs.model_card import run_card, write_card
from meshloom.jobs.own_job import Problem
from meshloom.jobs.setup import keep_compiled_programs
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.param import LAYER
from meshloom.mesh.placement import as_params, has_pipeline
from meshloom.models.config import Model
from meshloom.rundir.checkpoints import Record, lower_is_better
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.lock import best_effort, lock_for_all
from meshloom.rundir.logs import Row
from meshloom.runs import failures, start, target
from meshloom.runs.cadence import Cadence
from meshloom.runs.evaluations import Evaluations
from meshloom.runs.journal import Journal, WritingJournal
from meshloom.runs.meter import Meter, traced
from meshloom.runs.progress import showing, training_display
from meshloom.runs.result import Result
from meshloom.runs.saver import Saver
from meshloom.runs.watch import Signals, Watchdog
from meshloom.settings import flatten, keys
from meshloom.tasks.shared.user_code import require_confirmed
from meshloom.training.loop import Step

log = logging.getLogger(__name__)


Listener = Callable[[Row], object]


@checked
def run(
    config: RunConfig,
    *,
    stop_after: int | str | None = None,
    metrics: Mapping[str, UserMetric] | None = None,
    on_step: Listener | None = None,
    on_eval: Listener | None = None,
    progress: bool | None = None,
) -> Result:
    """Train, evaluate and export, as `meshloom train` does. If `config.out` holds this run, go on with it.

    `metrics` are added to every evaluation. In process 0, `on_step` is given each line of metrics.jsonl, and
    `on_eval` each of eval.jsonl. `progress` shows by default in a terminal or a notebook.
    """
    with showing(progress) as is_shown:
        return Run(config, stop_after=stop_after, metrics=metrics).complete(
            on_step, on_eval, progress=is_shown
        )


@checked
def resume(
    directory: str | os.PathLike[str],
    *,
    set: Mapping[str, Any] | None = None,
    problem: Problem | None = None,
    stop_after: int | str | None = None,
    metrics: Mapping[str, UserMetric] | None = None,
    on_step: Listener | None = None,
    on_eval: Listener | None = None,
    progress: bool | None = None,
) -> Result:
    """Go on with `DIR`, or from `DIR@STEP`. The settings in `set` take effect from that step.

    A run of your own model needs its `problem` again.
    """
    with showing(progress) as is_shown:
        resumed = Run.resumed(
            os.fspath(directory), set or {}, problem=problem, stop_after=stop_after, metrics=metrics
        )
        return resumed.complete(on_step, on_eval, progress=is_shown)


def resume_command(out: Path) -> str:
    return shlex.join(["meshloom", "resume", str(out)])


class Run:
    def __init__(
        self,
        config: RunConfig,
        *,
        stop_after: int | str | None = None,
        resuming: RunDirectory | None = None,
        metrics: Mapping[str, UserMetric] | None = None,
    ) -> None:
        started = time.monotonic()
        limit = parse_period("--stop-after", stop_after)
        processes.join(deadline=config.execution.deadline_seconds)
        directory = resuming or start.given_directory(config)
        self.job, self._changes = start.prepare_job(
            config, directory, on_purpose=resuming is not None, metric_names=list(metrics or {})
        )
        self._evaluations = Evaluations(self.job, metrics, on_batch=self._on_eval_batch)
        self.directory = directory or start.new_directory(config.recipe)
        self.step = 0
        self.metrics = Row()
        self._evals_since_best = 0
        self.scores: dict[str, Row] = {}
        self._journal = Journal()
        self._signals = Signals()
        self._cadence = Cadence(self.job, self._signals, stop_after=limit, started=started)
        self._check_lock: Callable[[], None] = lambda: None
        self._watchdog = Watchdog(config.execution.deadline_seconds, on_timeout=self._record_failure)

    @classmethod
    def resumed(cls, name: str, settings: Mapping[str, Any], *, problem: Any = None, **options: Any) -> "Run":
        directory = RunDirectory.named(name)
        require("out" not in settings, "A run cannot be resumed into another directory. Copy it there first.")
        require(
            (directory.config.recipe == OWN) == (problem is not None),
            f"{name}: a run of your own model, and only that, is resumed with its class. Run its program "
            "again, or to change settings, call ml.resume(DIR, problem=..., set=...).",
        )
        config = directory.config if problem is None else replace(directory.config, model=problem)
        require_confirmed(keys(directory.config), flatten(settings), source=directory.path)
        return cls(config.override(settings), resuming=directory, **options)

    def complete(
        self, on_step: Listener | None = None, on_eval: Listener | None = None, *, progress: bool = False
    ) -> Result:
        is_shown = progress and processes.rank() == 0
        with (
            contextlib.closing(self.progress()) as rows,  # If a listener raises, the lock is released.
            training_display(steps=self.job.steps) if is_shown else contextlib.nullcontext() as show,
        ):
            for row in rows:
                if show:
                    show(row)
                listener = on_eval if "dataset" in row else on_step
                if listener and processes.rank() == 0:
                    listener(dict(row))
        return self.result()

    def result(self) -> Result:
        status: Any = "finished" if self._is_finished else "paused"
        return Result(self.directory.path, status, self.state, self.job.tokenizer, self.metrics, self.scores)

    def progress(self) -> Generator[Row, None, None]:
        """Do the run, and yield each line as it is added to metrics.jsonl or eval.jsonl."""
        compiled = self.job.config.execution.compile
        with (
            lock_for_all(self.directory.path) as self._check_lock,
            self._signals,
            self._recording_failures(),
            jax.disable_jit(not compiled),
        ):
            self._set_up()
            self._compile_ahead()
            # Without compiling, someone is at a debugger, and takes as long as they like.
            with self._watchdog if compiled else contextlib.nullcontext():
                yield from self._train_and_evaluate()
                self._finish()
        if self._cadence.signalled and not self._is_finished:
            raise Stopped(f"Saved step {self.step:,}. Go on with: {resume_command(self.directory.path)}")

    @property
    def _is_finished(self) -> bool:
        return (
            self.step == self.job.steps
            or self._is_out_of_patience
            or target.is_reached(self.job, self.scores, step=self.step)
        )

    @property
    def _is_out_of_patience(self) -> bool:
        patience = self.job.config.eval.patience
        return patience is not None and self._evals_since_best >= patience

    def _set_up(self) -> None:
        job = self.job
        checkpoints = self.directory.checkpoints
        keep_compiled_programs(job.config.cache)
        self.state, record = start.first_state(job, self.directory)
        if record:
            self.step = record.step
            self.metrics = record.metrics
            self.scores = record.scores
            self._evals_since_best = record.stale
        processes.gather(None)  # Nothing is cleared while another process still reads.
        if processes.rank() == 0:
            checkpoints.clear_after(self.step)
            self._journal = WritingJournal(self.directory.path, job, step=self.step, changes=self._changes)
        self._stopwatch = target.Stopwatch(job, self._journal)
        self._saver = Saver(
            checkpoints,
            job.config.checkpoint,
            scratch=job.cache / "scratch",
            deadline=self._watchdog.deadline,
        )
        jax.block_until_ready(self.state)  # The meter measures the devices, which must be idle.
        self._trainer = job.trainer()
        self._meter = Meter(job)
        weights = sum(math.prod(param.shape) for param in as_params(job.layout, self.state.model).values())
        mesh = format_mesh(job.layout.sizes)
        log.info("%s weights on the mesh %s, for %s steps.", f"{weights:,}", mesh, f"{job.steps:,}")
        stages = job.layout.ways(LAYER)
        if has_pipeline(job.layout) and stages > job.config.execution.microbatches:
            log.warning("The stages will mostly wait for each other. Try --microbatches %s.", 4 * stages)

    def _compile_ahead(self) -> None:
        job = self.job
        execution = job.config.execution
        compiles_all = execution.precompile or execution.mlperf
        is_timed = compiles_all or execution.profile or job.config.eval.stop_at
        compiles = execution.compile and self.step + execution.steps_per_dispatch <= self._cadence.last_step
        if compiles and (is_timed or processes.count() > 1):
            for batch in job.usual_batches():
                dispatch = [batch for _ in range(execution.steps_per_dispatch)]
                self._trainer.compile(self.state, self._trainer.feed(dispatch))
        elif compiles:
            # Nobody is kept waiting, and the run starts sooner if it compiles shapes as they come.
            self._trainer.compile_next(self.state, job.batches, until=self._cadence.next_pause(self.step))
        if execution.compile and compiles_all:
            self._evaluations.compile(self.state.model)
        processes.gather(None)  # The deadline starts for all together, whoever had a warm cache.
        self._stopwatch.start()

    def _train_and_evaluate(self) -> Iterator[Row]:
        """Train up to each pause, and there evaluate, save or stop."""
        config = self.job.config
        cadence = self._cadence
        if self.step == 0 and config.eval.at_start:
            self._evaluate()
            yield from self._collect_scores()
        while self.step < cadence.last_step and not self._is_finished:
            with traced(self.step + 1 in config.execution.profiled, self.directory.path / "tensorboard"):
                yield from self._train(until=cadence.next_pause(self.step))
            cadence.pause(self.step)
            evaluates = cadence.evaluates(self.step)
            if evaluates:
                self._evaluate()
            # Training goes on beside the scoring, unless its results decide something or are to be saved.
            if config.eval.stop_at or config.checkpoint.best not in (None, "loss"):
                yield from self._collect_scores()
            scores = self.scores | self._evaluations.losses
            is_best = self._saver.is_best_yet(replace(self._record(), scores=scores))
            if is_best:
                self._evals_since_best = 0
            elif evaluates:
                self._evals_since_best += 1
            if cadence.saves(self.step) or is_best or self._is_finished:
                yield from self._collect_scores()
                self._save(self._record())
        self._stopwatch.stop(self.scores, step=self.step)

    def _record(self) -> Record:
        return Record(
            self.step, time.time(), processes.count(), self.metrics, self.scores, self._evals_since_best
        )

    def _train(self, *, until: int) -> Iterator[Row]:
        """A dispatch's metrics and poll are read once the next is on its way, so the devices never wait."""
        self._meter.start()
        self._watchdog.heartbeat(f"training step {self.step + 1}")
        unlogged = list[Step]()
        dispatch = list[Step]()
        poll: Callable[[], list[bool]] | None = None
        for step in self._trainer.steps(self.state, self.job.batches, until=until):
            self.state = step.state
            dispatch.append(step)
            if step.ends_dispatch:
                previous_poll = poll
                poll = self._cadence.poll()
                if self._evaluations.are_scored:  # The logs stay in the order of the steps.
                    yield from self._log(unlogged)
                    unlogged = []
                    # On one CPU, a step is done before the next is sent. Peers would not agree on that.
                    if processes.count() == 1 and step.is_done:
                        yield from self._log(dispatch)
                        dispatch = []
                unlogged += dispatch
                dispatch = []
                if previous_poll and any(previous_poll()):
                    break
        yield from self._log(unlogged)

    def _log(self, dispatch: list[Step]) -> Iterator[Row]:
        yield from self._collect_scores()
        for step, row in zip(dispatch, self._meter.rows(dispatch), strict=True):
            row |= self.job.running(row, self.metrics)
            self.step = step.number
            self.metrics = row
            self._watchdog.heartbeat(f"training step {self.step + 1}")
            self._journal.row(row)
            yield row
            self._saver.check()
            if step.bad_in_a_row >= self.job.config.train.max_bad_steps:
                self._saver.wait()
                raise failures.divergence(step, self.job)

    def _evaluate(self) -> None:
        if self.job.held_out:
            self._stopwatch.evaluating(self.step)
            self._evaluations.start(self.state.model, self.step)

    def _on_eval_batch(self, done: int, total: int) -> None:
        self._watchdog.heartbeat("evaluating")

    def _collect_scores(self) -> Iterator[Row]:
        row = None
        for row, scored in self._evaluations.collect():
            self.scores = self.scores | {row["dataset"]: row}
            self._journal.evaluation(row, scored)
            yield row
        if row:
            self._stopwatch.evaluated(self.scores, step=row["step"])

    def _save(self, record: Record) -> None:
        self._watchdog.heartbeat(f"saving step {self.step}")
        self._saver.wait()
        self._write_status("running")
        self._saver.save(self.state, record)
        self._cadence.reset_save_timer()

    def _finish(self) -> None:
        self._watchdog.heartbeat("saving the last checkpoint")
        self._saver.wait()
        if not self._is_finished:
            self._write_status("paused")
            return
        if self.step < self.job.steps and self._is_out_of_patience:
            log.info(
                "Stopping early: %s evaluations brought no better score. To go on, raise eval.patience.",
                self._evals_since_best,
            )
            self._journal.event("stopped early", self.step)
        self._watchdog.heartbeat("exporting")
        step, model = self._model_to_export()
        self.job.export(model, self.directory.path / "export")
        if not self.job.config.is_own:
            as_stored = RunDirectory(self.directory.path)  # With the settings of the latest resume.
            write_card(as_stored.path / "export", lambda: run_card(as_stored, step=step, scores=self.scores))
        for name, scores in self.scores.items():
            warn_if_trivial(name, scores)
        self._write_status("finished", exported_step=step)

    def _model_to_export(self) -> tuple[int, Model]:
        job = self.job
        config = job.config
        if not (config.exports_best and self._saver.has_best):  # A score may never have been a number.
            return self.step, self.state.model
        best = RunDirectory(self.directory.path, "best")
        with best.checkpoint(scratch=job.cache / "scratch") as checkpoint:
            assert checkpoint is not None
            record = checkpoint.record
            restored = checkpoint.read({"model": job.abstract_state().model}, job.layout)
        metric = config.checkpoint.best or ""
        extreme = "lowest" if lower_is_better(metric) else "highest"
        log.info(
            "Exporting step %s, which has the %s %s. It is also %s@best.",
            f"{record.step:,}",
            extreme,
            metric.removeprefix("-"),
            best.path,
        )
        self.scores = record.scores
        return record.step, restored["model"]

    def _write_status(self, status: str, **details: Any) -> None:
        self._check_lock()
        self._journal.flush()  # Neither a status nor a checkpoint may be ahead of the logs.
        self._journal.status(status, self.step, **details)

    @contextlib.contextmanager
    def _recording_failures(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            explained = failures.explain(error, self.job)
            self._record_failure(str(explained or error) or type(error).__name__)
            if explained:
                raise explained from error
            raise

    def _record_failure(self, message: str) -> None:
        best_effort(lambda: self._write_status("failed", error=message))
