"""Turning steps into lines of metrics.jsonl, with their speed, and tracing them."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax

from meshloom.jobs.job import Job
from meshloom.mesh.devices import on_accelerator
from meshloom.planning.hardware import peak_flops, peak_memory
from meshloom.rundir.expert_load import logged_load
from meshloom.rundir.logs import Row
from meshloom.storage.files import write_atomically
from meshloom.training.loop import Step


@dataclass(frozen=True)
class Dispatch:
    steps: Sequence[Step]
    seconds: Future[float]


class Meter:
    """A thread notes when each dispatch ends. The run reads them late, and at times two at once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        config = job.config
        tflops = config.execution.peak_tflops
        self._peak = peak_flops(tflops_per_device=tflops, devices=job.layout.size, dtype=config.train.dtype)
        self._peak_is_measured = tflops is None and not on_accelerator()
        self._timer = ThreadPoolExecutor(1, thread_name_prefix="meter")
        self.start()

    def start(self) -> None:
        """The devices must be idle."""
        self._sent = self._ended = time.perf_counter()

    def watch(self, steps: Sequence[Step]) -> Dispatch:
        """Those of a dispatch that has just been sent."""
        previous_sent = self._sent
        self._sent = time.perf_counter()
        return Dispatch(steps, self._timer.submit(self._time, steps[-1], previous_sent))

    def rows(self, dispatch: Dispatch) -> list[Row]:
        """Waits for a dispatch. Its steps share one speed, as they arrive together."""
        steps = dispatch.steps
        seconds = dispatch.seconds.result()
        tokens = sum(step.metrics.get("tokens", 0) for step in steps)
        flops_per_second = sum(self._job.flops(step.metrics) or 0 for step in steps) / seconds
        if self._peak and self._peak_is_measured:  # It was too low if the machine was busy then.
            self._peak = max(self._peak, flops_per_second)
        speed = {
            "tokens_per_second": tokens / seconds if "tokens" in steps[0].metrics else None,
            "mfu": flops_per_second / self._peak if flops_per_second and self._peak else None,
            "peak_memory_bytes": peak_memory(),
        }
        return [
            {"step": step.number, "time": time.time(), **step.metrics, **logged_load(step.metrics), **speed}
            for step in steps
        ]

    def _time(self, step: Step, previous_sent: float) -> float:
        # If it has ended unseen, the one before may have been seen late too, and it began sooner than that.
        began = min(self._ended, previous_sent) if step.is_done else self._ended
        step.wait()
        self._ended = time.perf_counter()
        return self._ended - began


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
