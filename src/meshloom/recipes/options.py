"""The options that every recipe takes, which are the command line's flags."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, cast

from meshloom.config.files import read_config_file
from meshloom.config.run_config import RunConfig
from meshloom.data.in_memory import Data, SurelyPath, as_paths
from meshloom.errors import InputError, require, unknown_option
from meshloom.rundir.formats import migrated_settings
from meshloom.settings import flatten, is_none
from meshloom.storage.files import cache_folder
from meshloom.storage.paths import PathLike, locate


class Options(TypedDict, total=False):
    data: Data
    target_data: PathLike | Sequence[PathLike]
    eval_data: Data
    eval_fraction: float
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
    lora: int
    optimizer: str
    dtype: str
    seed: int
    exact: bool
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
    "eval_fraction": "eval.fraction",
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
    "lora": "lora.rank",
    "optimizer": "optimizer.name",
    "dtype": "train.dtype",
    "seed": "train.seed",
    "exact": "train.exact",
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
        given[name] = f"./{given[name]}" if is_none(given[name]) else given[name]
    changes = flatten(given.pop("set", {}))
    if file := given.pop("config", None):
        from_file = _read_settings(file, confirmed=changes)
        try:
            defaults = defaults.override(from_file)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    for name in given:
        if name not in KEYS:
            raise unknown_option(name, Options.__annotations__)
    return defaults.override({**sized, **{KEYS[name]: value for name, value in given.items()}, **changes})


def with_saved_data(options: Options) -> Options:
    """Data in memory goes into the cache, as files that the config can name."""
    cache = stated_setting(options, "cache")
    folder = cache_folder(None if is_none(cache) else os.fspath(cache)) / "data"
    saved: dict[str, Any] = {name: options.get(name) for name in ("data", "eval_data")}
    for name, value in saved.items():
        if isinstance(value, list | tuple) and all(isinstance(x, str) and len(x.split()) == 1 for x in value):
            saved[name] = list(map(SurelyPath, value))  # Nobody trains on a list of bare words.
    return cast(
        Options, {**options, **{name: as_paths(x, folder) for name, x in saved.items() if x is not None}}
    )


def init_of(options: Options) -> str | None:
    """The model to start from, which the recipe's other defaults depend on."""
    init = stated_setting(options, "init")
    return None if is_none(init) else str(init)


def stated_setting(options: Options, key: str) -> Any:
    """What the options make of one setting, for a recipe that must know before it chooses its defaults."""
    changes = flatten(options.get("set") or {})
    flags = {KEYS[name]: value for name, value in options.items() if name in KEYS and value is not None}
    from_file = _read_settings(options["config"], confirmed=changes) if options.get("config") else {}
    return (from_file | flags | changes).get(key)


def _read_settings(file: PathLike, *, confirmed: Collection[str]) -> dict[str, Any]:
    path = locate(os.fspath(file))
    return migrated_settings(read_config_file(path, confirmed=confirmed), source=path)
