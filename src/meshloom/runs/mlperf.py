"""MLPerf's log events, which time a run from its first step to its target."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshloom.errors import from_extra
from meshloom.jobs.task_job import TaskJob
from meshloom.rundir.logs import Row


class MlperfLog(logging.Handler):
    """The library formats each event, and `write` is given the line."""

    def __init__(self, job: TaskJob, write: Callable[[str], None]) -> None:
        super().__init__()
        self._job = job
        self._write = write
        logger = logging.Logger("mlperf")
        logger.addHandler(self)
        self._events = library().MLLogger(logger, root_dir=str(Path(__file__).parents[2]))
        self._log("start", "init_start")

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record.getMessage())

    def start(self) -> None:
        job = self._job
        config = job.config
        hyperparameters = {
            "submission_benchmark": config.model.architecture,
            "seed": config.train.seed,
            "global_batch_size": config.train.batch_tokens or config.train.batch,
            "max_sequence_length": config.data.length,
            "opt_name": config.optimizer.name,
            "opt_base_learning_rate": config.optimizer.lr,
            "opt_learning_rate_warmup_steps": config.optimizer.warmup,
            "train_samples": job.train.size,
            "eval_samples": sum(split.sampled for split in job.held_out.values()),
        }
        for key, value in hyperparameters.items():
            self._log("event", key, value)
        self._log("end", "init_stop")
        self._log("start", "run_start")

    def evaluating(self, step: int) -> None:
        self._log("start", "eval_start", **self._progress(step))

    def evaluated(self, step: int, score: float | None) -> None:
        self._log("event", "eval_accuracy", score, **self._progress(step))
        self._log("end", "eval_stop", **self._progress(step))

    def stop(self, *, reached: bool) -> None:
        self._log("end", "run_stop", status="success" if reached else "aborted")

    def _progress(self, step: int) -> Row:
        examples = self._job.batches.steps.span(step - 1)[1] if step else 0
        return {"step_num": step, "samples_count": examples, "epoch_num": examples / self._job.train.size}

    def _log(self, kind: str, key: str, value: Any = None, **metadata: Any) -> None:
        getattr(self._events, kind)(key, value, metadata)


def library() -> Any:
    return from_extra("mlperf_logging.mllog.mllog", extra="mlperf", needed_for="execution.mlperf")
