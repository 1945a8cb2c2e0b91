"""From a config to the work that it describes."""

from collections.abc import Mapping

from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.runs.config import RunConfig
from meshloom.runs.job import Job
from meshloom.runs.own import OwnJob
from meshloom.runs.planning.search import with_planned_mesh
from meshloom.runs.scoring import Metric
from meshloom.runs.trying import with_example
from meshloom.runs.work import Work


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
        with_example(with_planned_mesh(config)), tokenizer=tokenizer, resuming=resuming, metrics=metrics
    )
