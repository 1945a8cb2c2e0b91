"""The recipes for the original Transformer and for T5."""

from dataclasses import replace
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig, blank_config
from meshloom.config.sections import EvalConfig, TrainConfig
from meshloom.data.config import DataConfig
from meshloom.recipes.options import Options
from meshloom.recipes.start import finish, is_tiny, pretrained_config, size_name
from meshloom.storage.paths import PathLike
from meshloom.training.optimizers import OptimizerConfig

_FINE_TUNING = OptimizerConfig(lr=3e-4, warmup=0.06)


@checked
def translate(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Train a translator on parallel text, from scratch or from a T5.

    `size` is tiny, small, base (the default) or big, of the original Transformer.
    """
    # As Vaswani et al. (2017) trained the base model. A step of theirs has 25,000 tokens on each side.
    blank = blank_config("translate")
    config = replace(
        blank,
        data=DataConfig(length=256, vocab_size=32_768),
        task=replace(blank.task, label_smoothing=0.1),
        optimizer=OptimizerConfig(lr=7e-4, schedule="inverse-sqrt", warmup=0.04, adam_defaults="auto"),
        train=TrainConfig(steps=100_000, batch_tokens=50_000),
        eval=EvalConfig(every="auto", batch=64),
        decode=replace(blank.decode, beams=4),
    )
    if model := pretrained_config(options):
        config = replace(config, model=model, optimizer=_FINE_TUNING, train=TrainConfig(epochs=3))
    elif size_name(size) in ("tiny", "small"):
        config = replace(
            config,
            data=DataConfig(length=128, vocab_size=4096 if is_tiny(size) else 8192),
            optimizer=replace(config.optimizer, lr=2e-3, warmup=0.1, adam_defaults="bert"),
            train=TrainConfig(epochs=10, batch_tokens=2500),
        )
    return finish(config, options, size=size)


@checked
def t5_pretrain(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Pretrain T5 by span corruption on raw text, or with --init, go on pretraining one on your own.

    `size` is tiny, small (the default), base, large, 3b or 11b, or v1.1-small, -base, -large, -xl or -xxl.
    """
    # The baseline of Raffel et al. (2020), with the z-loss of T5X.
    blank = blank_config("t5-pretrain")
    config = replace(
        blank,
        model=replace(blank.model, dropout=0.0),
        data=DataConfig(length=512, vocab_size=32_000),
        task=replace(blank.task, z_loss=1e-4),
        optimizer=OptimizerConfig(name="adafactor", lr=1e-2, schedule="inverse-sqrt", warmup=0.02, clip=None),
        train=TrainConfig(steps=524_288, batch=128),
        eval=EvalConfig(every=5000),
    )
    if model := pretrained_config(options):
        optimizer = OptimizerConfig(name="adafactor", lr=1e-3, warmup=0.06)
        train = TrainConfig(epochs=3, batch=8)
        config = replace(config, model=model, optimizer=optimizer, train=train, eval=EvalConfig(every="auto"))
    elif is_tiny(size):
        config = replace(
            config,
            data=DataConfig(length=128, vocab_size=4096),
            optimizer=replace(config.optimizer, lr=3e-2, warmup=0.1),
            train=TrainConfig(steps=2000),
            eval=EvalConfig(every=500),
        )
    return finish(config, options, size=size)


@checked
def seq2seq(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Fine-tune T5 on any inputs and targets, or on a mixture of tasks from --config.

    Without `init`, `size` is one of those of t5-pretrain.
    """
    config = replace(
        blank_config("seq2seq"),
        data=DataConfig(length=512, target_length=128, vocab_size=4096 if is_tiny(size) else 32_000),
        optimizer=replace(_FINE_TUNING, lr=3e-3) if is_tiny(size) else _FINE_TUNING,
        train=TrainConfig(epochs=3),
        eval=EvalConfig(every="auto"),
    )
    return finish(replace(config, model=pretrained_config(options) or config.model), options, size=size)
