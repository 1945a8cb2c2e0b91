"""A run's evaluations. The devices' part is done at once, and the scoring on a thread of its own."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from meshloom.jobs.job import Work
from meshloom.jobs.scorer import Scored
from meshloom.rundir.logs import Row


class Evaluations:
    def __init__(self, job: Work) -> None:
        self._job = job
        self._pending = list[tuple[Row, Future[Scored]]]()

    def compile(self, model: Any) -> None:
        for split in self._job.held_out.values():
            self._job.scorer.compile(model, split)

    def start(self, model: Any, step: int) -> None:
        """Returns when the model is no longer needed."""
        scoring = ThreadPoolExecutor(1, thread_name_prefix="scoring")
        try:
            for name, split in self._job.held_out.items():
                loss, finish = self._job.scorer.measure(model, split)
                self._pending.append(({"step": step, "dataset": name, "loss": loss}, scoring.submit(finish)))
        finally:
            scoring.shutdown(wait=False)

    @property
    def known(self) -> dict[str, Row]:
        """Of the evaluations that are not collected, what needs no waiting for."""
        return {row["dataset"]: row for row, _ in self._pending}

    @property
    def are_scored(self) -> bool:
        return all(scored.done() for _, scored in self._pending)

    def collect(self) -> Iterator[tuple[Row, list[dict[str, str]]]]:
        """Waits for each line of eval.jsonl, with its samples."""
        while self._pending:
            row, scored = self._pending.pop(0)
            yield row | scored.result().scores, scored.result().samples
