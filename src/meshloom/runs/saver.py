"""Saving checkpoints in the background, one at a time."""

import functools
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp

from meshloom.config.sections import CheckpointConfig
from meshloom.errors import RunError
from meshloom.mesh import processes
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.placement import constrain_stored
from meshloom.rundir import arrays
from meshloom.rundir.checkpoints import Checkpoints, Record, best, files_needed, to_keep
from meshloom.rundir.chunks import saved_arrays
from meshloom.rundir.scores import signed_score
from meshloom.storage.paths import is_remote
from meshloom.training.state import State


class Saver:
    def __init__(
        self, checkpoints: Checkpoints, config: CheckpointConfig, *, scratch: Path, deadline: float
    ) -> None:
        self.checkpoints = checkpoints
        self.config = config
        self.deadline = deadline
        self._staging = scratch if is_remote(checkpoints.folder) else checkpoints.folder
        self._copy: State | None = None
        self._thread: threading.Thread | None = None
        self._failure: RunError | None = None
        self._best = processes.on_leader(self._best_saved_score)

    @property
    def has_best(self) -> bool:
        return self._best is not None

    def is_best_yet(self, record: Record) -> bool:
        now = signed_score(record.scores, self.config.best, step=record.step)
        return now is not None and (self._best is None or now > self._best)

    def save(self, state: State, record: Record) -> None:
        """Returns once the state is off the devices, and training can go on."""
        self.wait()
        self._note_score(record)
        if not on_accelerator():
            # Orbax would write from the state's own memory, and so make the next step find fresh pages for
            # all of it. Copying into the pages of the last save is several times quicker.
            state = _copy_over(self._copy, state)
            self._copy = state
        staged = (self._staging / f".staged-{uuid.uuid4().hex}").absolute()
        try:
            flush = arrays.start_writing(staged / "arrays", state, state.layout, dtype=self.config.dtype)
        except OSError as error:
            raise self._failed(record, error) from error
        finish = functools.partial(self._finish, flush, staged, record, names=list(saved_arrays(state)))
        # A daemon, so that a store that hangs cannot keep a failed run alive.
        self._thread = threading.Thread(target=finish, daemon=True)
        self._thread.start()

    def rescore(self, record: Record) -> None:
        """Give the checkpoint of that step these scores."""

        def rewrite() -> None:
            saved = self.checkpoints.record(record.step)
            self.checkpoints.write_record(replace(saved, scores=record.scores, stale=record.stale))

        self._note_score(record)
        processes.on_leader(rewrite)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def close(self) -> None:
        """After the last save, so that an export has the memory."""
        self.wait()
        self._copy = None

    def _note_score(self, record: Record) -> None:
        if self.is_best_yet(record):
            self._best = signed_score(record.scores, self.config.best, step=record.step)

    def _finish(
        self, flush: Callable[[], None], staged: Path, record: Record, *, names: Collection[str]
    ) -> None:
        checkpoints = self.checkpoints
        step = record.step
        try:
            flush()
            needed = files_needed(staged / "arrays", names)
            checkpoints.add_files(step, staged / "arrays", process=processes.rank())
            if processes.rank() > 0:
                self._await(lambda: checkpoints.is_committed(step), "process 0")
                return
            for process in range(record.processes):
                self._await(functools.partial(checkpoints.has_files_of, step, process), f"process {process}")
            checkpoints.commit(record, needed=needed)
            self._prune()
        except Exception as error:
            self._failure = self._failed(record, error)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _best_saved_score(self) -> float | None:
        record = best(self.checkpoints.records(), self.config.best)
        return signed_score(record.scores, self.config.best, step=record.step) if record else None

    def _prune(self) -> None:
        config = self.config
        records = self.checkpoints.records()
        kept = to_keep(records, last=config.keep, every=config.keep_period.seconds, metric=config.best)
        for record in records:
            if record.step not in kept:
                self.checkpoints.delete(record.step)

    def _await(self, done: Callable[[], bool], who: str) -> None:
        start = time.monotonic()
        while not done():
            waited = time.monotonic() - start
            if waited > self.deadline:
                raise TimeoutError(f"{who} did not do its part in time. Do all processes see the same --out?")
            time.sleep(min(0.01 + waited / 10, 2))

    def _failed(self, record: Record, error: Exception) -> RunError:
        cause = str(error).partition(" [")[0] or repr(error)  # TensorStore appends its whole spec.
        return RunError(
            f"Saving step {record.step} to {self.checkpoints.folder} failed: {cause}. "
            "Earlier checkpoints are untouched, so resume once that is put right."
        )


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _copy_over(old: State | None, state: State) -> State:
    return constrain_stored(state.layout, jax.tree.map(jnp.copy, state))
