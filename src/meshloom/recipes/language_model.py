"""The recipes for decoders."""

from dataclasses import replace
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.config.sections import EvalConfig, TrainConfig
from meshloom.data.config import DataConfig
from meshloom.decode.config import DecodeConfig
from meshloom.models.registry import FAMILIES
from meshloom.recipes.options import Options
from meshloom.recipes.start import finish, is_tiny, pretrained_config
from meshloom.storage.paths import PathLike
from meshloom.tasks.lm.task import LmConfig
from meshloom.tasks.rag.config import RagConfig
from meshloom.training.optimizers import OptimizerConfig


@checked
def lm(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Train or fine-tune a language model on running text, or on prompts with their completions.

    `size` is GPT-2's tiny, small (the default, with 124 million weights), medium, large or xl, or llama-tiny,
    -135m, -360m, -1b, -3b, -8b or -70b.
    """
    # The optimizer of GPT-3's smallest model (Brown et al., 2020), which has this size.
    config = RunConfig(
        recipe="lm",
        model=replace(FAMILIES["gpt2"].sizes["small"], dropout=0.0),
        data=DataConfig(length=1024, vocab_size=50_257, verbatim=True),
        task=LmConfig(),
        optimizer=OptimizerConfig(lr=6e-4, schedule="cosine"),
        train=TrainConfig(steps=100_000, batch=512),
        eval=EvalConfig(every=1000),
    )
    if model := pretrained_config(options):
        optimizer = OptimizerConfig(lr=5e-5, warmup=0.06)
        train = TrainConfig(epochs=3, batch=8)
        config = replace(config, model=model, optimizer=optimizer, train=train, eval=EvalConfig(every="auto"))
    elif is_tiny(size):
        config = replace(
            config,
            model=FAMILIES["gpt2"].sizes["small"],
            data=replace(config.data, length=128, vocab_size=4096),
            optimizer=OptimizerConfig(lr=2e-3, warmup=0.05, schedule="cosine"),
            train=TrainConfig(steps=2000, batch=32),
            eval=EvalConfig(every=500),
        )
    return finish(config, options, size=size)


@checked
def rag(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Fine-tune a language model to answer questions, with passages from an `index` in front of each."""
    config = RunConfig(
        recipe="rag",
        model=FAMILIES["gpt2"].sizes["small"],
        data=DataConfig(length=512, vocab_size=50_257, verbatim=True),
        task=RagConfig(),
        optimizer=OptimizerConfig(lr=5e-5, warmup=0.06),
        train=TrainConfig(epochs=3, batch=8),
        eval=EvalConfig(every="auto"),
        decode=DecodeConfig(max_new_tokens=128),
    )
    if model := pretrained_config(options):
        config = replace(config, model=model)
    else:
        data = replace(config.data, length=256, vocab_size=4096) if is_tiny(size) else config.data
        config = replace(config, data=data, optimizer=OptimizerConfig(lr=2e-3 if is_tiny(size) else 6e-4))
    return finish(config, options, size=size)
