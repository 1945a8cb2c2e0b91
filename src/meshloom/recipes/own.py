"""Recipes for models that are none of our families."""

import dataclasses
from typing import Any, Unpack

from meshloom.config.run_config import RunConfig, blank_config, own_config
from meshloom.errors import require
from meshloom.jobs.own.held_out import has_eval_data
from meshloom.jobs.own.job import Problem
from meshloom.recipes.options import Options, apply_options
from meshloom.recipes.start import is_tiny


def recipe(problem: Problem, **options: Unpack[Options]) -> RunConfig:
    """The config of a run of your own model, for `run`, `Loop`, `verify` and `explain`."""
    is_whole = all(callable(getattr(problem, name, None)) for name in ("init", "loss", "batch"))
    require(
        is_whole and dataclasses.is_dataclass(problem) and not isinstance(problem, type),
        "A recipe needs an instance of a dataclass that has the methods init, loss and batch.",
    )
    described: Any = problem
    for name in (field.name for field in dataclasses.fields(described)):
        require(
            isinstance(getattr(problem, name), int | float | str | None),
            f"The field {name} is a setting, to be kept in config.json, so it must be a number or text. "
            "Make it a ClassVar, or for data, a functools.cached_property.",
        )
    defaults = own_config(problem)
    if has_eval_data(problem):
        defaults = defaults.override({"eval.every": "auto"})
    return apply_options(defaults, options, sized={})


def toy(*, size: str | None = None, **options: Unpack[Options]) -> RunConfig:
    """Train dense layers to reproduce their input: the example of named dimensions and --rules."""
    require(size is None or is_tiny(size), "The toy has one size. Use --set model.hidden_odd=N and the like.")
    defaults = {"optimizer.name": "sgd", "optimizer.lr": 0.3, "optimizer.warmup": 0.1, "train.batch": 64}
    return apply_options(blank_config("toy").override(defaults), options, sized={})
