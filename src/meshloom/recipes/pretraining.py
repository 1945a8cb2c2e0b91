"""The recipe for pretraining BERT."""

from dataclasses import replace
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.config.sections import EvalConfig, TrainConfig
from meshloom.data.config import DataConfig
from meshloom.models.registry import FAMILIES, family_of
from meshloom.recipes.options import Options
from meshloom.recipes.start import chosen_family, finish, is_tiny, pretrained_config
from meshloom.storage.paths import PathLike
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.training.optimizers import OptimizerConfig


@checked
def bert_pretrain(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Pretrain BERT on raw text or TFRecords, or with --init, go on pretraining one on your own text.

    `size` is tiny, small, medium, base (the default) or large, one of another family, such as
    modernbert-base or albert-base, or the path of a config.json or bert_config.json.
    """
    # The schedule of Devlin et al. (2019).
    config = RunConfig(
        recipe="bert-pretrain",
        model=FAMILIES["bert"].sizes["base"],
        data=DataConfig(),
        task=PretrainingConfig(),
        optimizer=OptimizerConfig(lr=1e-4, warmup=0.01),
        train=TrainConfig(steps=1_000_000, batch=256),
        eval=EvalConfig(every=10_000),
    )
    model = pretrained_config(options)
    family = family_of(model) if model else chosen_family(config, options, size=size)
    config = replace(config, task=PretrainingConfig(next_sentence="pretraining" in family.classes))
    if model:
        config = replace(
            config,
            model=model,
            data=DataConfig(verbatim=family.keeps_whitespace),
            optimizer=OptimizerConfig(lr=5e-5, warmup=0.06),
            train=TrainConfig(epochs=3, batch=32),
            eval=EvalConfig(every="auto"),
        )
    elif is_tiny(size):
        config = replace(
            config.override({"model.init": "neighbours", "model.init_std": 0.04}),
            data=DataConfig(vocab_size=8192),
            optimizer=OptimizerConfig(lr=1.5e-3, warmup=0.05),
            train=TrainConfig(steps=3000, batch=32),
            eval=EvalConfig(every=500),
        )
    return finish(config, options, size=size)
