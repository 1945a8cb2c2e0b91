"""When a run pauses its training: to evaluate, to save, to start or end a trace, or to stop."""

import logging
import time
from collections.abc import Callable

from meshloom.config.periods import Period
from meshloom.jobs.job import Job
from meshloom.mesh.local import any_process
from meshloom.runs.watch import Signals

log = logging.getLogger(__name__)


class Cadence:
    """All processes agree on the step. Clocks and signals differ, so the processes poll each other."""

    def __init__(self, job: Job, signals: Signals, *, stop_after: Period, started: float) -> None:
        self._job = job
        self._signals = signals
        self._stop_after = stop_after
        self._started = started
        self._save_every = job.config.checkpoint.period
        every = job.config.eval.every
        self._eval_every = every if job.held_out and isinstance(every, int) else None
        self.last_step = min(job.steps, stop_after.steps or job.steps)
        self.signalled = False
        self._save_is_due = False
        self.reset_save_timer()

    def next_pause(self, step: int) -> int:
        traced = self._job.config.execution.profiled
        multiples = [(step // n + 1) * n for n in (self._eval_every, self._save_every.steps) if n]
        return min(n for n in (self.last_step, *multiples, traced.start - 1, traced.stop - 1) if n > step)

    def poll(self) -> Callable[[], list[bool]]:
        """Ask every process: was there a signal, is the time up, is a save due?"""
        out_of_time = self._stop_after.has_passed(since=self._started)
        save_is_due = self._save_every.has_passed(since=self._saved_at)
        return any_process(self._job.layout, [self._signals.received, out_of_time, save_is_due])

    def pause(self, step: int) -> None:
        """Agree on what happens after this step."""
        answers = self.poll()
        self.signalled, out_of_time, self._save_is_due = answers()
        if self.signalled or out_of_time:
            self.last_step = step
            log.info("Stopping after step %s.", f"{step:,}")

    def evaluates(self, step: int) -> bool:
        return step == self._job.steps or _is_multiple(step, self._eval_every)

    def saves(self, step: int) -> bool:
        return self._save_is_due or step == self.last_step or _is_multiple(step, self._save_every.steps)

    def reset_save_timer(self) -> None:
        self._saved_at = time.monotonic()


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
