"""The recipe for pretraining BERT."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from meshloom.data.corpus import DataConfig
from meshloom.errors import InputError, require, unknown
from meshloom.models.bert import SIZES
from meshloom.pretrained.bert import read_config
from meshloom.recipes.options import Options, PathLike, apply_options
from meshloom.runs.config import EvalConfig, RunConfig, TrainConfig
from meshloom.runs.directory import RunDirectory
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.training.optimizers import OptimizerConfig


def bert_pretrain(*, size: PathLike | None = None, **options: Unpack[Options]) -> RunConfig:
    """Pretrain BERT on raw text or TFRecords, with masked words and next sentences.

    `size` is tiny, small, medium, base (the default) or large, or the path of a bert_config.json.
    """
    # The schedule of Devlin et al. (2019).
    config = RunConfig(
        recipe="bert-pretrain",
        model=SIZES["base"],
        data=DataConfig(),
        task=PretrainingConfig(),
        optimizer=OptimizerConfig(lr=1e-4, warmup=0.01),
        train=TrainConfig(steps=1_000_000, batch=256),
        eval=EvalConfig(every=10_000),
    )
    if init := options.get("init"):
        require(size is None, "--init brings its own size. Leave out --size.")
        config = replace(config, model=RunDirectory.named(os.fspath(init)).config.model)
    if size is None:
        return apply_options(config, options, sized={})
    name = os.fspath(size)
    if name.lower() == "tiny":
        config = _for_a_laptop(config)
    if name.lower() in SIZES:
        shape = {
            f"model.{key}": getattr(SIZES[name.lower()], key) for key in ("layers", "embed", "heads", "mlp")
        }
    else:
        shape = _from_file(name, config)
    return apply_options(config, options, sized=shape)


def _for_a_laptop(config: RunConfig) -> RunConfig:
    return replace(
        config,
        model=replace(config.model, init="neighbours", init_std=0.04),
        data=replace(config.data, vocab_size=8192),
        optimizer=OptimizerConfig(lr=1.5e-3, warmup=0.05),
        train=TrainConfig(steps=3000, batch=32),
        eval=EvalConfig(every=500),
    )


def _from_file(name: str, config: RunConfig) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.is_dir():
        path = next((f for f in (path / "bert_config.json", path / "config.json") if f.is_file()), path)
    if not path.is_file():
        require("/" not in name and "." not in name, f"{name}: no bert_config.json there. Check the path.")
        raise unknown("size", name, SIZES)
    shape = {f"model.{key}": value for key, value in read_config(path).items()}
    try:
        vocab = config.override(shape).model.vocab
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # A tokenizer that is trained on the spot fills the model's vocabulary.
    return shape | ({"data.vocab_size": max(vocab, 100)} if vocab else {})
