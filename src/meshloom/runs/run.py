"""A run from its first step, or its last checkpoint, to its export."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax

from meshloom.config.periods import parse_period
from meshloom.config.run_config import RunConfig
from meshloom.errors import NotFiniteError, RunError, Stopped, require
from meshloom.inference.scorer import UserMetric
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.stored_job import config_to_resume
from meshloom.mesh import processes
from meshloom.rundir.checkpoints import Record
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.lock import best_effort, lock_for_all
from meshloom.rundir.logs import Row
from meshloom.runs import divergence, exact, failures, finish, start, target
from meshloom.runs.cadence import Cadence
from meshloom.runs.evaluations import Evaluations
from meshloom.runs.journal import Journal, WritingJournal
from meshloom.runs.meter import Dispatch, Meter, traced
from meshloom.runs.progress import training_display
from meshloom.runs.result import Result, resume_command
from meshloom.runs.saver import Saver
from meshloom.runs.watch import Signals, Watchdog, watching_set_up
from meshloom.training.loop import Step

log = logging.getLogger(__name__)


Listener = Callable[[Row], object]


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
        deadline = config.execution.deadline_seconds
        processes.join(deadline=deadline)
        with watching_set_up("preparing the data", deadline=deadline):
            directory = resuming or start.given_directory(config)
            self.job, self._changes = start.prepare_job(
                config, directory, on_purpose=resuming is not None, metric_names=list(metrics or {})
            )
        self._evaluations = Evaluations(self.job, metrics, on_batch=self._on_eval_batch)
        self.directory = directory or start.new_directory(config.recipe)
        keep_compiled_programs(self.job.config.cache)
        with watching_set_up("reading the model", deadline=deadline):
            self.job.prepare(self.directory)
        self.step = 0
        self.metrics = Row()
        self._last_update = 0
        self._evals_since_best = 0
        self._error: BaseException | None = None
        """One that spares the training state, and so is raised only once that is saved."""
        self.scores: dict[str, Row] = {}
        self._journal = Journal()
        self._signals = Signals()
        self._cadence = Cadence(self.job, self._signals, stop_after=limit, started=started)
        self._check_lock: Callable[[], None] = lambda: None
        self._watchdog = Watchdog(deadline, on_timeout=self._record_failure)

    @classmethod
    def resumed(cls, name: str, settings: Mapping[str, Any], *, problem: Any = None, **options: Any) -> "Run":
        directory = RunDirectory.named(name)
        require("out" not in settings, "A run cannot be resumed into another directory. Copy it there first.")
        return cls(config_to_resume(directory, settings, problem=problem), resuming=directory, **options)

    def complete(
        self, on_step: Listener | None = None, on_eval: Listener | None = None, *, progress: bool = False
    ) -> Result:
        is_shown = progress and processes.rank() == 0
        with (
            contextlib.closing(self.progress()) as rows,
            training_display(steps=self.job.steps) if is_shown else contextlib.nullcontext() as show,
        ):
            for row in rows:
                if show:
                    show(row)
                listener = on_eval if "dataset" in row else on_step
                if listener and processes.rank() == 0 and self._error is None:
                    with self._saving_before_raising():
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
            deadline = self._watchdog.deadline
            with watching_set_up("loading or compiling", deadline=deadline, on_timeout=self._record_failure):
                self._set_up()
                self._compile_ahead()
            # Without compiling, someone is at a debugger, and takes as long as they like.
            with self._watchdog if compiled else contextlib.nullcontext():
                yield from self._train_and_evaluate()
                self._finish()
        if self._error:
            raise self._error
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
        self.state, record = start.first_state(job, self.directory)
        if record:
            self.step = record.step
            self.metrics = record.metrics
            self.scores = record.scores
            self._evals_since_best = record.stale
            self._last_update = record.step - int(self.state.health.bad_in_a_row)
        processes.gather(None)  # Nothing is cleared while another process still reads.
        if processes.rank() == 0:
            checkpoints.clear_after(self.step)
            self._journal = WritingJournal(self.directory.path, job, step=self.step, changes=self._changes)
        job.keep(self.directory, self.state)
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
        start.announce(job, self.state)

    def _compile_ahead(self) -> None:
        execution = self.job.config.execution
        if execution.compile:
            start.compile_steps(self.job, self._trainer, self.state, self._cadence)
        if execution.compile and (execution.precompile or execution.mlperf):
            self._evaluations.compile(self.state.model)
        processes.gather(None)  # The clock starts for all together.
        self._stopwatch.start()

    def _train_and_evaluate(self) -> Iterator[Row]:
        """Train up to each pause, and there evaluate, save or stop."""
        config = self.job.config
        cadence = self._cadence
        if self.step == 0 and config.eval.at_start:
            self._evaluate()
            yield from self._collect_scores()
        if self.step > 0 and cadence.evaluates(self.step) and not self._is_scored:
            yield from self._make_up_evaluation()
        if self._is_finished and self._last_update < self.step:  # An earlier release saved such weights too.
            self._require_sound()
        has_failed = self._has_any_failed()
        while self.step < cadence.last_step and not self._is_finished and not has_failed:
            with traced(self.step + 1 in config.execution.profiled, self.directory.path / "tensorboard"):
                yield from self._train(until=cadence.next_pause(self.step))
            cadence.pause(self.step)
            evals_since_best = self._evals_since_best
            is_best = False
            if cadence.evaluates(self.step):
                is_best = yield from self._evaluate_against_best()
                has_failed = self._has_any_failed()
            if cadence.saves(self.step) or is_best or self._is_finished or has_failed:
                yield from self._collect_scores()
                if self._needs_trial:
                    self._require_sound()
                record = self._record()
                if not self._is_scored:  # A failed evaluation uses no patience. A resume makes it up.
                    record = replace(record, stale=evals_since_best)
                self._save(record)
        self._stopwatch.stop(self.scores, step=self.step)

    def _evaluate_against_best(self) -> Generator[Row, None, bool]:
        """Says whether this step is the best yet."""
        config = self.job.config
        self._evaluate()
        # Training goes on beside the scoring, unless its results decide something or are to be saved.
        if config.eval.stop_at or config.checkpoint.best not in (None, "loss"):
            yield from self._collect_scores()
        scores = self.scores | self._evaluations.losses
        is_best = self._saver.is_best_yet(replace(self._record(), scores=scores))
        self._evals_since_best = 0 if is_best else self._evals_since_best + 1
        return is_best

    def _make_up_evaluation(self) -> Iterator[Row]:
        """That of the restored step, which was saved without its scores."""
        yield from self._evaluate_against_best()
        yield from self._collect_scores()
        if all(processes.gather(self._is_scored)):
            self._journal.flush()
            self._saver.rescore(self._record())

    @property
    def _is_scored(self) -> bool:
        return all(self.scores.get(name, {}).get("step") == self.step for name in self.job.held_out)

    @property
    def _needs_trial(self) -> bool:
        """Whether to try the weights before a save. Otherwise the next step or the evaluation does."""
        is_unevaluated_end = self._is_finished and not self.job.held_out
        replaces_the_only_one = self.job.config.checkpoint.keep == 1
        return self._last_update < self.step or is_unevaluated_end or replaces_the_only_one

    def _has_any_failed(self) -> bool:
        return any(processes.gather(self._error is not None))

    def _record(self) -> Record:
        return Record(
            self.step, time.time(), processes.count(), self.metrics, self.scores, self._evals_since_best
        )

    def _train(self, *, until: int) -> Iterator[Row]:
        """A dispatch's metrics and poll are read once the next is on its way, so the devices never wait."""
        self._meter.start()
        self._watchdog.heartbeat(f"training step {self.step + 1}")
        unlogged = list[Dispatch]()
        sent = list[Step]()
        poll: Callable[[], list[bool]] | None = None
        for step in self._trainer.steps(self.state, self.job.batches, until=until):
            self.state = step.state
            sent.append(step)
            if step.ends_dispatch:
                unlogged.append(self._meter.watch(sent))
                sent = []
                previous_poll = poll
                poll = self._cadence.poll()
                if self._evaluations.are_scored:  # The logs stay in the order of the steps.
                    while len(unlogged) > 1:
                        yield from self._log(unlogged.pop(0))
                    # On one CPU, a step is done before the next is sent. Peers would not agree on that.
                    if processes.count() == 1 and step.is_done:
                        yield from self._log(unlogged.pop())
                if previous_poll and any(previous_poll()):
                    break
        for dispatch in unlogged:
            yield from self._log(dispatch)

    def _log(self, dispatch: Dispatch) -> Iterator[Row]:
        yield from self._collect_scores()
        for step, row in zip(dispatch.steps, self._meter.rows(dispatch), strict=True):
            row |= self.job.running(row, self.metrics)
            self.step = step.number
            self.metrics = row
            if not row["skipped"]:
                self._last_update = step.number
            self._watchdog.heartbeat(f"training step {self.step + 1}")
            self._journal.row(row, step.fingerprints)
            yield row
            self._saver.check()
            if step.bad_in_a_row >= self.job.config.train.max_bad_steps:
                self._saver.wait()
                raise divergence.too_many_bad_steps(step, self.job, self.directory)

    def _evaluate(self) -> None:
        if not self.job.held_out:
            return
        self._stopwatch.evaluating(self.step)
        try:
            self._evaluations.start(self.state.model, self.step)
        except NotFiniteError as error:
            self._require_sound()
            self._stop_for(RunError(f"The evaluation at step {self.step:,} failed. {error}"))

    def _require_sound(self) -> None:
        self._watchdog.heartbeat(f"checking the weights of step {self.step}")
        self._saver.wait()
        self.state = divergence.require_sound(
            self.state, self.job, self._trainer, self.directory, last_update=self._last_update
        )

    def _on_eval_batch(self, done: int, total: int) -> None:
        self._watchdog.heartbeat("evaluating")

    def _collect_scores(self) -> Iterator[Row]:
        row = None
        collected = []
        while self._evaluations.are_pending:
            with self._saving_before_raising():  # Scoring runs the user's metrics.
                collected.append(self._evaluations.collect())
        for row, scored in collected:
            is_logged = self.scores.get(row["dataset"], {}).get("step") == row["step"]  # Before a resume.
            self.scores = self.scores | {row["dataset"]: row}
            if not is_logged:
                self._journal.evaluation(row, scored)
                yield row
        if row:
            self._stopwatch.evaluated(self.scores, step=row["step"])

    def _save(self, record: Record) -> None:
        self._watchdog.heartbeat(f"saving step {self.step}")
        self._saver.wait()
        if self.job.exactness:
            fingerprint = exact.log_fingerprint(self.state, self._journal)
            self.metrics = self.metrics | {"fingerprint": fingerprint}
            record = replace(record, metrics=self.metrics)
        self._write_status("running")
        self._saver.save(replace(self.state, model=self.job.stored(self.state.model)), record)
        self._cadence.reset_save_timer()

    def _finish(self) -> None:
        self._watchdog.heartbeat("saving the last checkpoint")
        self._saver.close()
        errors = processes.gather(self._error and failures.message(self._error))
        if error := next(filter(None, errors), None):
            self._error = self._error or RunError(f"Process {errors.index(error)} failed: {error}")
            log.info("Stopped after step %s, because of an error.", f"{self.step:,}")
            self._write_status("failed", error=error)
        elif self._is_finished:
            self._export()
        else:
            self._write_status("paused")

    def _export(self) -> None:
        job = self.job
        out = self.directory.path
        if self.step < job.steps and self._is_out_of_patience:
            log.info(
                "Stopping early: %s evaluations brought no better score. To go on, raise eval.patience.",
                self._evals_since_best,
            )
            self._journal.event("stopped early", self.step)
        if skipped := self.metrics.get("skipped_total"):
            log.warning("%s of the %s steps made no update.", f"{skipped:,}", f"{self.step:,}")
        self._watchdog.heartbeat("exporting")
        record = finish.export(job, self.state.model, self._record(), out, has_best=self._saver.has_best)
        self.scores = record.scores
        self._write_status("finished", exported_step=record.step)
        if not job.config.checkpoint.keep_when_finished:
            finish.drop_checkpoints(self.directory.checkpoints, exported_step=record.step)

    def _write_status(self, status: str, **details: Any) -> None:
        self._check_lock()
        self._journal.flush()  # Neither a status nor a checkpoint may be ahead of the logs.
        self._journal.status(status, self.step, **details)

    def _stop_for(self, error: BaseException) -> None:
        """As for a signal, all processes come to a halt at one step, and save it."""
        self._error = self._error or error
        self._signals.received = True

    @contextlib.contextmanager
    def _saving_before_raising(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._signals.received:  # A second Ctrl-C.
                raise
            self._stop_for(error)

    @contextlib.contextmanager
    def _recording_failures(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            explained = failures.explain(error, self.job)
            self._record_failure(failures.message(explained or error))
            if explained:
                raise explained from error
            raise

    def _record_failure(self, message: str) -> None:
        best_effort(lambda: self._write_status("failed", error=message))
