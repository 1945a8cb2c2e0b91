"""The scores of a user's own model on held-out data: the terms and metrics that its loss returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom.data.batches import Microbatches
from meshloom.inference.scorer import Scored
from meshloom.jobs.own.held_out import HeldOut
from meshloom.jobs.own.job import OwnJob
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_rows
from meshloom.nn.context import Context
from meshloom.nn.module import module, static
from meshloom.training.evaluation import Evaluator
from meshloom.training.metrics import Metrics


@module
class _Padded:
    """A batch on its way to the devices, whose parts must be equal until they are inside a program."""

    arrays: Any
    real_rows: int = static()


@dataclass(frozen=True)
class _Batches(Sequence[Microbatches]):
    held_out: HeldOut
    rows: list[np.ndarray]
    """The numbers of each batch's rows."""
    layout: Layout

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        padded = np.pad(rows, (0, -len(rows) % self.layout.batch_shards), mode="edge")
        arrays = self.held_out.take(local_rows(self.layout, padded))
        return Microbatches(_Padded(jax.tree.map(lambda x: x[None], arrays), real_rows=len(rows)))


class OwnScorer:
    def __init__(self, job: OwnJob) -> None:
        def forward(model: Any, batch: _Padded, ctx: Context) -> tuple[Metrics, None]:
            # Only the user knows what a row of weight 0 looks like, so the loss is shown no padding.
            arrays = jax.tree.map(lambda x: ctx.constrain(x[: batch.real_rows], "batch"), batch.arrays)
            return job.eval_metrics(model, arrays), None

        self.on_batch: Callable[[int, int], None] = lambda done, total: None
        self._layout = job.ctx.layout
        self._evaluator = Evaluator(forward, job.ctx, deterministic=job.config.execution.deterministic)

    def compile(self, model: Any, held_out: HeldOut) -> None:
        self._evaluator(model, _Batches(held_out, held_out.batch_of_each_size(), self._layout))

    def scores(self, model: Any, held_out: HeldOut) -> dict[str, Any]:
        batches = _Batches(held_out, held_out.batches, self._layout)
        return self._evaluator(model, batches, on_batch=self.on_batch).figures

    def start(self, model: Any, held_out: HeldOut) -> tuple[float, Callable[[], Scored]]:
        """As a `Scorer` does, but nothing is left for the host."""
        scores = self.scores(model, held_out)
        return scores["loss"], lambda: Scored(scores, samples=[])
