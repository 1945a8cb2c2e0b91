"""A run at a glance, for `meshloom status`. Of metrics.jsonl it reads only the end."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

from meshloom.errors import InputError
from meshloom.reporting.pace import seconds_left
from meshloom.reporting.stored import is_number, read_settings, scores_in
from meshloom.rundir.logs import Row, read_log, read_tail
from meshloom.rundir.scores import signed_score
from meshloom.rundir.status import current_status
from meshloom.storage.paths import is_remote

_TAIL_BYTES = 1 << 20
_TAIL_LINES = 200
_NOT_CHOSEN = ("versions.", "fingerprints.")


@dataclass(frozen=True)
class Evaluation:
    step: int
    scores: dict[str, Row]
    """By dataset."""


@dataclass(frozen=True, kw_only=True)
class Overview:
    run: str
    state: str
    error: str | None = None
    step: int | None = None
    steps: int | None = None
    seconds_left: float | None = None
    loss: float | None = None
    disk_bytes: int | None = None
    best_by: str | None = None
    best: Evaluation | None = None
    last: Evaluation | None = None
    exported_step: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A run that cannot be read is in the state "damaged"."""
        try:
            return cls._read(folder)
        except (InputError, OSError) as error:
            return cls(run=str(folder), state="damaged", error=str(error))

    @classmethod
    def _read(cls, folder: Path) -> Self:
        settings = read_settings(folder)
        status = current_status(folder)
        recent = _recent_steps(folder)
        latest = recent[-1] if recent else {}
        steps = status.steps or _count(settings.get("train.steps"))
        left = None
        if status.state == "running" and steps:
            per_dispatch = _count(settings.get("execution.steps_per_dispatch")) or 1
            left = seconds_left(
                recent, resumed_from=_last_start(folder), steps=steps, per_dispatch=per_dispatch
            )
        evaluations = _evaluations(folder)
        metric = str(settings.get("checkpoint.best") or "loss")
        return cls(
            run=str(folder),
            state=status.state,
            error=status.error,
            step=max(status.step, latest.get("step", 0)),  # status.json is as old as the last save.
            steps=steps,
            seconds_left=left,
            loss=latest["loss"] if is_number(latest.get("loss")) else None,
            disk_bytes=_disk_bytes(folder),
            best_by=metric,
            best=_best(evaluations, metric),
            last=evaluations[-1] if evaluations else None,
            exported_step=status.exported_step,
            settings={key: value for key, value in settings.items() if not key.startswith(_NOT_CHOSEN)},
        )


def differing_settings(runs: Sequence[Overview]) -> list[str]:
    """Among the runs that have the setting at all, as one of another recipe or release may not."""
    first: dict[str, Any] = {}
    for run in runs:
        first |= {key: value for key, value in run.settings.items() if key not in first}
    return [key for key, value in first.items() if any(run.settings.get(key, value) != value for run in runs)]


def _count(setting: Any) -> int | None:
    return setting if type(setting) is int and setting > 0 else None


def _recent_steps(folder: Path) -> list[Row]:
    """Enough of them for the pace, also where the experts' load makes each line long."""
    recent = read_tail(folder, "metrics", size=_TAIL_BYTES)
    needed = _TAIL_LINES * len(json.dumps(recent[-1:]))
    return recent if needed <= _TAIL_BYTES else read_tail(folder, "metrics", size=needed)


def _last_start(folder: Path) -> int:
    starts = [row["step"] for row in read_log(folder, "events") if row.get("event") in ("start", "resume")]
    return starts[-1] if starts else 0


def _evaluations(folder: Path) -> list[Evaluation]:
    by_step: dict[int, dict[str, Row]] = {}
    for row in read_log(folder, "eval"):
        by_step.setdefault(row["step"], {})[str(row.get("dataset"))] = scores_in(row)
    return [Evaluation(step, scores) for step, scores in by_step.items()]


def _best(evaluations: Sequence[Evaluation], metric: str) -> Evaluation | None:
    """As for checkpoints: the earliest of equals, and not one from before the first step."""
    scored = {}
    for each in evaluations:
        rows = {dataset: scores | {"step": each.step} for dataset, scores in each.scores.items()}
        value = signed_score(rows, metric, step=each.step)
        if value is not None and each.step > 0:
            scored[value, -each.step] = each
    return scored[max(scored)] if scored else None


def _disk_bytes(folder: Path) -> int:
    if is_remote(folder):
        return cast(Any, folder).fs.du(str(folder))
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A live run deletes old checkpoints.
                total += Path(parent, name).lstat().st_size
    return total
