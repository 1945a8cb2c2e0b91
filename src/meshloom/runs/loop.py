"""A recipe's steps for a loop that the user owns. It has no run directory, and saves nothing by itself."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.config.run_config import RunConfig
from meshloom.jobs import setup as fitting
from meshloom.jobs.export import free_folder
from meshloom.jobs.scorer import Metric
from meshloom.mesh import processes
from meshloom.planning.opening import open_work
from meshloom.training.loop import Step


class Loop:
    """`for step in Loop(config)` takes the very steps that `run(config)` would."""

    def __init__(self, config: RunConfig, *, metrics: Mapping[str, Metric] | None = None) -> None:
        processes.join(deadline=config.execution.deadline_seconds)
        fitting.keep_compiled_programs(config.cache)
        # One step to a dispatch, so that the state is always that of the step just yielded.
        self._job = open_work(config.override({"execution.steps_per_dispatch": 1}), metrics=metrics)
        self._job.introduce()
        self._trainer = self._job.trainer()
        self.state = self._job.initial_state()

    def __len__(self) -> int:
        return self._job.steps

    def __iter__(self) -> Iterator[Step]:
        """After a `break`, it goes on from where it was."""
        for step in self._trainer.steps(self.state, self._job.batches, until=self._job.steps):
            self.state = step.state
            yield step

    def evaluate(self) -> dict[str, dict[str, Any]]:
        """The scores on each held-out dataset."""
        job = self._job
        return {name: job.scorer.scores(self.state.model, split) for name, split in job.held_out.items()}

    def export(self, out: str | os.PathLike[str]) -> None:
        self._job.export(self.state.model, free_folder(out))
