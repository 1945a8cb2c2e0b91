"""The recipes that make a chat model of a language model. Each takes `init`, or a `size` of Llama."""

from dataclasses import replace
from typing import Unpack

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig, blank_config
from meshloom.config.sections import EvalConfig, ExecutionConfig, TrainConfig
from meshloom.data.config import DataConfig
from meshloom.recipes.options import Options
from meshloom.recipes.start import finish, is_tiny, pretrained_config
from meshloom.storage.paths import PathLike
from meshloom.training.optimizers import OptimizerConfig


@checked
def chat(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Fine-tune a language model on conversations or instructions, with its chat template."""
    return finish(_defaults("chat", size, options, length=2048, lr=2e-5, epochs=2), options, size=size)


@checked
def dpo(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Teach a language model to prefer chosen answers to rejected ones."""
    config = _defaults("dpo", size, options, length=1024, lr=1e-6, epochs=1)
    # With dropout, the model would differ from its reference before it has learnt anything.
    rates = [
        f"model.{name}" for name, rate in vars(config.model).items() if name.endswith("dropout") and rate
    ]
    return finish(config.override(dict.fromkeys(rates, 0.0)), options, size=size)


def _defaults(
    recipe: str, size: PathLike | None, options: Options, *, length: int, lr: float, epochs: int
) -> RunConfig:
    """The rates are TRL's."""
    config = replace(
        blank_config(recipe),
        data=DataConfig(length=length, vocab_size=4096 if is_tiny(size) else 49_152, verbatim=True),
        optimizer=OptimizerConfig(lr=lr, warmup=0.05),
        train=TrainConfig(epochs=epochs, batch=8),
        execution=ExecutionConfig(row_by_row=True),
        eval=EvalConfig(every="auto"),
    )
    if model := pretrained_config(options):
        return replace(config, model=model)
    return replace(
        config,
        model=replace(config.model, vocab=None),
        task=replace(config.task, chat_template="chatml"),
        optimizer=replace(config.optimizer, lr=2e-3 if is_tiny(size) else 6e-4),
    )
