"""The recipes that put a head on a model. Each takes `init`, or a `size` of BERT with random weights."""

import logging
from dataclasses import replace
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig, blank_config
from meshloom.config.sections import CheckpointConfig, EvalConfig, TrainConfig
from meshloom.data.config import DataConfig
from meshloom.models.registry import FAMILIES
from meshloom.recipes.options import Options
from meshloom.recipes.start import finish, is_tiny, pretrained_config
from meshloom.storage.paths import PathLike
from meshloom.training.optimizers import OptimizerConfig

log = logging.getLogger(__name__)

# The rates, batches and epochs are among those that Devlin et al. (2019) recommend.


@checked
def classify(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Give a class or a number to each text, or to each pair of texts."""
    config = fine_tuning_defaults("classify", size, options, length=128, lr=4e-5, batch=32, epochs=3)
    return finish(config, options, size=size)


@checked
def qa(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Find the answer to a question in a passage, or that it has none."""
    config = fine_tuning_defaults("qa", size, options, length=384, lr=4e-5, batch=16, epochs=2)
    return finish(config, options, size=size)


@checked
def tag(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Give a tag to each word, such as the kind of name that it is part of."""
    config = fine_tuning_defaults("tag", size, options, length=256, lr=5e-5, batch=32, epochs=3)
    return finish(config, options, size=size)


def fine_tuning_defaults(
    recipe: str, size: PathLike | None, options: Options, *, length: int, lr: float, batch: int, epochs: int
) -> RunConfig:
    tiny = is_tiny(size)
    pretrained = pretrained_config(options)
    if not (size or pretrained or options.get("config")):
        log.warning("Without --init, this trains BERT-base from random weights, which needs very much data.")
    return replace(
        blank_config(recipe),
        model=pretrained or FAMILIES["bert"].sizes["base"],
        data=DataConfig(length=length, vocab_size=8192 if tiny else 30_522),
        optimizer=OptimizerConfig(lr=1e-3 if tiny else lr, warmup=0.1),
        train=TrainConfig(epochs=epochs, batch=batch),
        eval=EvalConfig(every="auto"),
        checkpoint=CheckpointConfig(best="auto"),
    )
