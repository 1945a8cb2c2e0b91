"""A run's evaluations. The devices' part is done at once, and the scoring on a thread of its own."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from meshloom.inference.own_scorer import OwnScorer
from meshloom.inference.scorer import Scored, Scorer, UserMetric
from meshloom.jobs.job import Job
from meshloom.jobs.own.job import OwnJob
from meshloom.jobs.task_job import TaskJob
from meshloom.pretrained.kept_files import kept_generation
from meshloom.rundir.logs import Row


class Evaluations:
    def __init__(
        self,
        job: Job,
        metrics: Mapping[str, UserMetric] | None,
        *,
        on_batch: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._splits = job.held_out
        self._for_evaluation = job.for_evaluation
        self._pending: list[tuple[Row, Future[Scored]]] = []
        self._scorer = _scorer_of(job, metrics)
        self._scorer.on_batch = on_batch

    def compile(self, model: Any) -> None:
        model = self._for_evaluation(model)
        for split in self._splits.values():
            self._scorer.compile(model, split)

    def scores(self, model: Any) -> dict[str, Row]:
        model = self._for_evaluation(model)
        return {name: self._scorer.scores(model, split) for name, split in self._splits.items()}

    def start(self, model: Any, step: int) -> None:
        """Returns when the model is no longer needed."""
        model = self._for_evaluation(model)
        scoring = ThreadPoolExecutor(1, thread_name_prefix="scoring")
        try:
            for name, split in self._splits.items():
                loss, finish = self._scorer.start(model, split)
                self._pending.append(({"step": step, "dataset": name, "loss": loss}, scoring.submit(finish)))
        finally:
            scoring.shutdown(wait=False)

    @property
    def losses(self) -> dict[str, Row]:
        """The rows of the pending evaluations, with only the loss, which needs no waiting for."""
        return {row["dataset"]: row for row, _ in self._pending}

    @property
    def are_scored(self) -> bool:
        return all(scored.done() for _, scored in self._pending)

    @property
    def are_pending(self) -> bool:
        return bool(self._pending)

    def collect(self) -> tuple[Row, Scored]:
        """Waits for the next line of eval.jsonl, with its samples."""
        row, scored = self._pending.pop(0)
        return row | scored.result().scores, scored.result()


def _scorer_of(job: Job, metrics: Mapping[str, UserMetric] | None) -> Scorer | OwnScorer:
    if isinstance(job, OwnJob):
        return OwnScorer(job)
    assert isinstance(job, TaskJob)
    scorer = Scorer(job.setup, metrics, generation_settings=lambda: kept_generation(job.kept_files))
    for split in job.held_out.values():
        scorer.check(split)
    return scorer
