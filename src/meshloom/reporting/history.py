"""What a run directory says of its run, so far."""

import math
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom import settings
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.logs import Row, read_log, read_samples
from meshloom.storage.json_files import read_json_object

STEP_CURVES = {
    "loss": "Loss",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_NOT_SCORES = ("step", "time", "examples", "tokens", "predictions", "windows", "baseline_accuracy")
_NOT_SETTINGS = ("format", "cache")


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the log has no number."""


@dataclass(frozen=True, eq=False)
class History:
    name: str
    settings: dict[str, Any]
    status: Row
    events: list[Row]
    curves: dict[str, Curve]
    """By title: those with a point for each step, and then each dataset's scores."""
    scores: dict[str, float]
    """The last of each."""
    samples: dict[str, tuple[int, str]]
    evaluations: dict[str, Row]
    """Of each dataset: that of the exported step or else the last, with its `mistakes`."""

    @classmethod
    def read(cls, name: str) -> Self:
        directory = RunDirectory.named(name)
        folder = directory.path
        points: dict[str, array[float]] = {}

        def add(title: str, step: int, value: Any) -> None:
            points.setdefault(title, array("d")).extend((step, value if _is_number(value) else math.nan))

        for row in read_log(folder, "metrics"):
            for key, title in STEP_CURVES.items():
                add(title, row["step"], row.get(key))
        status_file = folder / "status.json"
        status = read_json_object(status_file) if status_file.exists() else {}
        exported = status.get("exported_step") if status.get("status") == "finished" else None
        scores = {}
        evaluations: dict[str, Row] = {}
        for row in read_log(folder, "eval"):
            dataset = str(row.get("dataset"))
            if dataset not in evaluations or evaluations[dataset]["step"] != exported:
                evaluations[dataset] = row
            for key, value in row.items():
                if _is_number(value) and key not in _NOT_SCORES:
                    title = f"{row.get('dataset')}: {key}"
                    add(title, row["step"], value)
                    scores[title] = value
        curves = {title: Curve(*np.reshape(pairs, (-1, 2)).T) for title, pairs in points.items()}
        all_settings = settings.flatten(directory.description)
        for row in read_log(folder, "mistakes"):
            if evaluations.get(row.get("dataset", ""), {}).get("step") == row["step"]:
                evaluations[row["dataset"]] |= row
        return cls(
            name=name,
            settings={key: value for key, value in all_settings.items() if key not in _NOT_SETTINGS},
            status=status,
            events=list(read_log(folder, "events")),
            curves={title: curve for title, curve in curves.items() if np.isfinite(curve.values).any()},
            scores=scores,
            samples=read_samples(folder),
            evaluations=evaluations,
        )

    @property
    def last_step(self) -> int:
        """status.json is as old as the last save."""
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    @property
    def last_start(self) -> Row:
        return next((row for row in reversed(self.events) if row.get("event") in ("start", "resume")), {})

    @property
    def resumes(self) -> dict[int, str | None]:
        """The steps that it resumed from, each with the mesh if that was a new one."""
        meshes = {row["step"]: row.get("new") for row in self.events if row.get("event") == "mesh"}
        return {row["step"]: meshes.get(row["step"]) for row in self.events if row.get("event") == "resume"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
