"""What a run directory says of its run, so far."""

import math
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom.reporting.stored import is_number, read_settings, scores_in
from meshloom.rundir.expert_load import read_load
from meshloom.rundir.logs import Row, describe_gaps, read_log
from meshloom.rundir.status import Status, current_status
from meshloom.rundir.tensorboard import read_samples
from meshloom.storage.paths import locate

STEP_CURVES = {
    "loss": "Loss",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "balance_loss": "Balance loss",
    "router_z_loss": "Router z-loss",
    "max_expert_load": "Load of the busiest expert",
}
_LOAD_STEPS = 100


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the log has no number."""


class ExpertLoad(NamedTuple):
    first_step: int
    last_step: int
    relative: np.ndarray
    """Layers by experts: the mean over those steps, where an even load is 1."""


@dataclass(frozen=True, eq=False)
class History:
    name: str
    settings: dict[str, Any]
    status: Status
    events: list[Row]
    curves: dict[str, Curve]
    """By title: those with a point for each step, and then each dataset's scores."""
    scores: dict[str, dict[int, float]]
    """Of each, by step: that of the exported step, and the last."""
    gaps: str | None
    """Which steps metrics.jsonl lacks."""
    samples: dict[str, tuple[int, str]]
    evaluations: dict[str, Row]
    """Of each dataset: that of the exported step or else the last, with its `mistakes`."""
    expert_load: ExpertLoad | None

    @classmethod
    def read(cls, name: str) -> Self:
        folder = locate(name)
        settings = read_settings(folder)
        status = current_status(folder)  # Before the logs, which are never behind it.
        points: dict[str, array[float]] = {}

        def add(title: str, step: int, value: Any) -> None:
            points.setdefault(title, array("d")).extend((step, value if is_number(value) else math.nan))

        logged = []
        last_rows = deque[Row](maxlen=_LOAD_STEPS)
        for row in read_log(folder, "metrics"):
            logged.append(row["step"])
            last_rows.append(row)
            for key, title in STEP_CURVES.items():
                add(title, row["step"], row.get(key))
        exported = status.exported_step if status.state == "finished" else None
        scores: dict[str, dict[int, float]] = {}
        evaluations: dict[str, Row] = {}
        for row in read_log(folder, "eval"):
            dataset = str(row.get("dataset"))
            if dataset not in evaluations or evaluations[dataset]["step"] != exported:
                evaluations[dataset] = row
            for key, value in scores_in(row).items():
                title = f"{dataset}: {key}"
                add(title, row["step"], value)
                of_export = {step: x for step, x in scores.get(title, {}).items() if step == exported}
                scores[title] = of_export | {row["step"]: value}
        curves = {title: Curve(*np.reshape(pairs, (-1, 2)).T) for title, pairs in points.items()}
        for row in read_log(folder, "mistakes"):
            if evaluations.get(row.get("dataset", ""), {}).get("step") == row["step"]:
                evaluations[row["dataset"]] |= row
        return cls(
            name=name,
            settings=settings,
            status=status,
            events=list(read_log(folder, "events")),
            curves={title: curve for title, curve in curves.items() if np.isfinite(curve.values).any()},
            scores=scores,
            gaps=describe_gaps(logged, until=max([status.step, *logged[-1:]])),
            samples=read_samples(folder),
            evaluations=evaluations,
            expert_load=_mean_load(last_rows),
        )

    @property
    def last_step(self) -> int:
        """status.json is as old as the last save."""
        return max([self.status.step, *(int(curve.steps[-1]) for curve in self.curves.values())])

    @property
    def last_start(self) -> Row:
        return next((row for row in reversed(self.events) if row.get("event") in ("start", "resume")), {})

    @property
    def resumes(self) -> dict[int, str | None]:
        """The steps that it resumed from, each with the mesh if that was a new one."""
        meshes = {row["step"]: row.get("new") for row in self.events if row.get("event") == "mesh"}
        return {row["step"]: meshes.get(row["step"]) for row in self.events if row.get("event") == "resume"}


def _mean_load(rows: Iterable[Row]) -> ExpertLoad | None:
    loads = {row["step"]: load for row in rows if (load := read_load(row)) is not None}
    if len({load.shape for load in loads.values()}) != 1:
        return None
    mean = np.mean(list(loads.values()), axis=0)
    return ExpertLoad(min(loads), max(loads), mean * mean.shape[1])
