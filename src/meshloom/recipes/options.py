"""The options that every recipe takes, which are the command line's flags."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from meshloom.config.files import read_settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError, require, unknown
from meshloom.settings import flatten
from meshloom.storage.paths import PathLike, locate


class Options(TypedDict, total=False):
    data: PathLike | Sequence[PathLike]
    target_data: PathLike | Sequence[PathLike]
    eval_data: PathLike | Sequence[PathLike]
    eval_target_data: PathLike | Sequence[PathLike]
    index: PathLike
    init: PathLike
    tokenizer: PathLike
    length: int
    target_length: int
    steps: int
    epochs: float
    batch: int
    batch_tokens: int
    lr: float
    optimizer: str
    dtype: str
    seed: int
    eval_every: int
    checkpoint_every: int | str
    mesh: str
    devices: int
    rules: str
    microbatches: int
    deterministic: bool
    cache: PathLike
    out: PathLike
    config: PathLike
    """A TOML file or a run's config.json, which the other options override."""
    set: Mapping[str, Any]
    """Any setting by its dotted key, which overrides all else."""


KEYS = {
    "data": "data.paths",
    "eval_data": "eval.data",
    "target_data": "data.target_paths",
    "eval_target_data": "eval.target_data",
    "target_length": "data.target_length",
    "batch_tokens": "train.batch_tokens",
    "index": "task.index",
    "init": "init",
    "tokenizer": "data.tokenizer",
    "length": "data.length",
    "steps": "train.steps",
    "epochs": "train.epochs",
    "batch": "train.batch",
    "lr": "optimizer.lr",
    "optimizer": "optimizer.name",
    "dtype": "train.dtype",
    "seed": "train.seed",
    "eval_every": "eval.every",
    "checkpoint_every": "checkpoint.every",
    "mesh": "execution.mesh",
    "devices": "execution.devices",
    "rules": "execution.rules",
    "microbatches": "execution.microbatches",
    "deterministic": "execution.deterministic",
    "cache": "cache",
    "out": "out",
}


def apply_options(defaults: RunConfig, options: Options, *, sized: Mapping[str, Any]) -> RunConfig:
    """Later ones win: the defaults, the config file, what `--size` sets, the flags, and `--set`."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    require(
        not {"batch", "batch_tokens"} <= set(given), "Give one of --batch and --batch-tokens, and not both."
    )
    for name in {"out", "index"} & set(given):  # As a setting, that word would mean no folder.
        given[name] = f"./{given[name]}" if str(given[name]).lower() in ("none", "null") else given[name]
    changes = flatten(given.pop("set", {}))
    if file := given.pop("config", None):
        from_file = read_settings(locate(os.fspath(file)), confirmed=changes)
        try:
            defaults = defaults.override(from_file)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    for name in given:
        if name not in KEYS:
            raise unknown("option", name, Options.__annotations__)
    return defaults.override({**sized, **{KEYS[name]: value for name, value in given.items()}, **changes})


def init_of(options: Options) -> str | None:
    """The model to start from, which the recipe's other defaults depend on."""
    file = options.get("config")
    given = {"init": options["init"]} if options.get("init") is not None else {}
    changes = flatten(options.get("set") or {})
    from_file = read_settings(locate(os.fspath(file)), confirmed=changes) if file else {}
    init = (from_file | given | changes).get("init")
    return None if str(init).lower() == "none" else str(init)
