"""From a config to the work that it describes."""

from collections.abc import Mapping

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.job import Work
from meshloom.jobs.own_job import OwnJob
from meshloom.jobs.sample_data import with_sample_data
from meshloom.jobs.scorer import Metric
from meshloom.jobs.task_job import Job
from meshloom.planning.search import with_planned_mesh
from meshloom.tokenization.tokenizer import Tokenizer


def open_work(
    config: RunConfig,
    *,
    tokenizer: Tokenizer | None = None,
    resuming: bool = False,
    metrics: Mapping[str, Metric] | None = None,
) -> Work:
    if config.is_own:
        require(not metrics, "A model of your own has no evaluation. Return an ml.Mean from its loss.")
        return OwnJob(config)
    return Job(
        with_sample_data(with_planned_mesh(config)), tokenizer=tokenizer, resuming=resuming, metrics=metrics
    )
