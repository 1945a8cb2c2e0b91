"""A recipe's steps for a loop that the user owns. It has no run directory, and saves nothing by itself."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError
from meshloom.inference.export import free_folder
from meshloom.inference.scorer import UserMetric
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.lora.job import LoraJob
from meshloom.jobs.model_card import training_card, write_card
from meshloom.jobs.task_job import open_job
from meshloom.mesh import processes
from meshloom.planning.search import with_planned_mesh
from meshloom.runs.evaluations import Evaluations
from meshloom.training.loop import Step


class Loop:
    """`for step in Loop(config)` takes the very steps that `run(config)` would."""

    def __init__(self, config: RunConfig, *, metrics: Mapping[str, UserMetric] | None = None) -> None:
        processes.join(deadline=config.execution.deadline_seconds)
        keep_compiled_programs(config.cache)
        # One step to a dispatch, so that the state is always that of the step just yielded.
        config = config.override({"execution.steps_per_dispatch": 1})
        self._job = open_job(with_planned_mesh(config), metric_names=list(metrics or {}))
        self._evaluations = Evaluations(self._job, metrics)
        self._scores: dict[str, dict[str, Any]] = {}
        self._job.introduce()
        self._job.prepare()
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
        scores = self._evaluations.scores(self.state.model)
        self._scores = {name: row | {"step": int(self.state.step)} for name, row in scores.items()}
        return scores

    def export(self, out: str | os.PathLike[str], *, adapter: bool = False) -> None:
        """With LoRA, the merged model, or only the `adapter`."""
        job = self._job
        folder = free_folder(out)
        if adapter:
            if not isinstance(job, LoraJob):
                raise InputError("This job has no adapter. Give its recipe a rank, as in lora=16.")
            job.export_adapter(self.state.model, folder)
            return
        job.export(self.state.model, folder)
        if not job.config.is_own:
            card = training_card(
                job.config, init_commit=job.init_commit, step=int(self.state.step), scores=self._scores
            )
            write_card(folder, lambda: card)
