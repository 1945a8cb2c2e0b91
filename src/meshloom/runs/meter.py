"""Turning steps into lines of metrics.jsonl, with their speed, and tracing them."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from meshloom.jobs.job import Job
from meshloom.planning.hardware import peak_flops, peak_memory
from meshloom.rundir.logs import Row
from meshloom.storage.files import write_atomically
from meshloom.training.loop import Step


class Meter:
    def __init__(self, job: Job) -> None:
        self._job = job
        devices = job.layout.size
        self._peak = peak_flops(tflops_per_device=job.config.execution.peak_tflops, devices=devices)
        self.start()

    def start(self) -> None:
        self._clock = time.perf_counter()

    def rows(self, dispatch: Sequence[Step]) -> list[Row]:
        """Waits for a dispatch. Its steps share one speed, as they arrive together."""
        if not dispatch:
            return []
        tokens = sum(step.metrics.get("tokens", 0) for step in dispatch)
        flops = sum(self._job.flops(step.metrics) or 0 for step in dispatch)
        before = self._clock
        self._clock = time.perf_counter()
        seconds = self._clock - before
        speed = {
            "tokens_per_second": tokens / seconds if "tokens" in dispatch[0].metrics else None,
            "mfu": flops / seconds / self._peak if flops and self._peak else None,
            "peak_memory_bytes": peak_memory(),
        }
        return [{"step": step.number, "time": time.time(), **step.metrics, **speed} for step in dispatch]


@contextlib.contextmanager
def traced(wanted: bool, folder: Path) -> Iterator[None]:
    if not wanted:
        yield
        return
    with tempfile.TemporaryDirectory() as local:  # The folder may be on an object store.
        with jax.profiler.trace(local):
            yield
        for file in Path(local).rglob("*.*"):
            write_atomically(folder / file.relative_to(local).as_posix(), file.read_bytes())
