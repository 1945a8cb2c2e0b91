"""The recipes for search. Each takes `init`, or a `size` of BERT with random weights."""

import logging
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.jobs.pretrained import open_pretrained
from meshloom.models.embedding import usual_pooling
from meshloom.recipes.fine_tuning import fine_tuning_defaults
from meshloom.recipes.options import Options, init_of
from meshloom.recipes.start import chosen_family, finish
from meshloom.storage.paths import PathLike
from meshloom.tasks.registry import TASKS

log = logging.getLogger(__name__)


@checked
def embed(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Give each text a vector, so that a query's lies close to those of its documents."""
    config = fine_tuning_defaults("embed", size, options, length=512, lr=2e-5, batch=32, epochs=1)
    pooling = usual_pooling(chosen_family(config, options, size=size).defaults)
    config = finish(
        _as_the_model_says(config.override({"task.pooling": pooling}), options), options, size=size
    )
    if config.train.batch == 1:
        log.warning("With --batch 1, there is nothing to learn from but hard negatives. Use --microbatches.")
    return config


@checked
def rerank(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Score how well a document answers a query, with a model that reads both together."""
    config = fine_tuning_defaults("rerank", size, options, length=512, lr=2e-5, batch=16, epochs=1)
    return finish(_as_the_model_says(config, options), options, size=size)


def _as_the_model_says(config: RunConfig, options: Options) -> RunConfig:
    init = init_of(options)
    return config.override(TASKS[config.recipe].settings_of(open_pretrained(init))) if init else config
