"""Comparing a config with that of a stored run. Each setting's field says whether it may differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.settings import ADJUSTABLE, DECIDED_ONCE, FREE, Trait

# The fields of a user's model say nothing of themselves, so its rates of dropout are known by their names.
_OWN_DROPOUT = ("model.dropout", "model.attention_dropout", "model.embedding_dropout", "model.head_dropout")


@dataclass(frozen=True)
class Change:
    old: Any
    new: Any


def with_earlier_decisions(config: RunConfig, stored: RunConfig) -> RunConfig:
    """What the run's first start decided stays, though other hardware, say, would decide otherwise."""
    decided = settings.keys(stored)
    undecided = [key for key, value in settings.keys(config).items() if value == "auto" and key in decided]
    return config.override({key: decided[key] for key in undecided if DECIDED_ONCE in _traits(config, key)})


def compare(stored: RunConfig, new: RunConfig, *, where: object) -> dict[str, Change]:
    """The settings that differ. Refuses those that no run can change."""
    before = settings.keys(stored)
    after = settings.keys(new)
    in_both = [key for key in before if key in after and key != "out"]  # Another family has other keys.
    changes = {key: Change(before[key], after[key]) for key in in_both if before[key] != after[key]}
    fixed = {key: change for key, change in changes.items() if not {FREE, ADJUSTABLE} & _traits(new, key)}
    require(
        not fixed,
        f"{_another_run(fixed, where)} "
        "A run cannot change that. For a new one from its weights, use --init and another --out.",
    )
    return changes


def refuse_adjustments(changes: Mapping[str, Change], config: RunConfig, *, where: object) -> None:
    """Of the changes that `compare` allows, those that only `resume` may make."""
    adjusted = {key: change for key, change in changes.items() if FREE not in _traits(config, key)}
    require(
        not adjusted,
        f"{_another_run(adjusted, where)} For a new run, choose another --out. "
        "To change this one from its last step on, use `meshloom resume` with --set or --steps.",
    )


def _another_run(changes: Mapping[str, Change], where: object) -> str:
    listing = "; ".join(f"{key} is {each.new} here and {each.old} there" for key, each in changes.items())
    return f"This is not the run in {where}: {listing}."


def _traits(config: RunConfig, key: str) -> set[Trait]:
    if config.is_own and key.startswith(_OWN_DROPOUT):
        return {ADJUSTABLE}
    return settings.traits(config, key)
