"""`meshloom.run` and `meshloom.resume`."""

import os
from collections.abc import Mapping
from typing import Any

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.inference.scorer import UserMetric
from meshloom.jobs.own.job import Problem
from meshloom.runs.progress import showing
from meshloom.runs.result import Result
from meshloom.runs.run import Listener, Run


@checked
def run(
    config: RunConfig,
    *,
    stop_after: int | str | None = None,
    metrics: Mapping[str, UserMetric] | None = None,
    on_step: Listener | None = None,
    on_eval: Listener | None = None,
    progress: bool | None = None,
) -> Result:
    """Train, evaluate and export, as `meshloom train` does. If `config.out` holds this run, go on with it.

    `metrics` are added to every evaluation. In process 0, `on_step` is given each line of metrics.jsonl, and
    `on_eval` each of eval.jsonl. If one of these raises, the run saves first.
    `progress` shows by default in a terminal or a notebook.
    """
    with showing(progress) as is_shown:
        return Run(config, stop_after=stop_after, metrics=metrics).complete(
            on_step, on_eval, progress=is_shown
        )


@checked
def resume(
    directory: str | os.PathLike[str],
    *,
    set: Mapping[str, Any] | None = None,
    problem: Problem | None = None,
    stop_after: int | str | None = None,
    metrics: Mapping[str, UserMetric] | None = None,
    on_step: Listener | None = None,
    on_eval: Listener | None = None,
    progress: bool | None = None,
) -> Result:
    """Go on with `DIR`, or from `DIR@STEP`. The settings in `set` take effect from that step.

    A run of your own model needs its `problem` again.
    """
    with showing(progress) as is_shown:
        resumed = Run.resumed(
            os.fspath(directory), set or {}, problem=problem, stop_after=stop_after, metrics=metrics
        )
        return resumed.complete(on_step, on_eval, progress=is_shown)
