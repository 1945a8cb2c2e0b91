"""The formats of a run directory, and the migrations that let an older run go on as it began.

| format | differs from the one before in                                                           |
| ------ | ---------------------------------------------------------------------------------------- |
| 1      |                                                                                          |
| 2      | A gated feed-forward's arrays are `gate` and `up`, where they were `up` and `gated`.     |
|        | `optimizer.power` is null unless the schedule is polynomial.                             |
|        | An older `lm` or `rag` run has `task.add_bos` false, and `task.space_before_parts` true. |
| 3      | The settings that `EARLIER` lists under 3, `init_commit`, and the folder `kept/`.        |
|        | The tokenizer lists its control tokens. One that does not reads text as it did before.   |
| 4      | The settings that `EARLIER` lists under 4, mistakes.jsonl, and the folder `data/`.       |
| 5      | The `lora.` settings, with which checkpoints leave the frozen weights out.               |
|        | The folders `base/` and `reference/`.                                                    |
| 6      | An exact run has `exactness` in config.json, a `fingerprint` among each checkpoint's     |
|        | metrics, and perhaps fingerprints.jsonl.                                                 |

config.json and each checkpoint state their own format, as a resumed run keeps its older checkpoints.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, make_dataclass
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.config.run_config import OWN, RunConfig, blank_config, own_config
from meshloom.errors import InputError, require

FORMAT = 6
_NOT_SETTINGS = ("format", "versions", "fingerprints", "init_commit", "exactness")

Stored = Mapping[str, Any]


@dataclass(frozen=True)
class Earlier:
    """The value of a setting with which runs from before that setting go on as they began."""

    key: str
    value: Any
    applies: Callable[[Stored], bool] = lambda _: True
    """To which runs, by their stored settings. A run whose config has no such key must be left out."""


def _where(key: str, *values: Any) -> Callable[[Stored], bool]:
    return lambda stored: stored.get(key) in values


# By the format that brought each setting. One whose default is the earlier behaviour needs no line.
EARLIER: dict[int, list[Earlier]] = {
    2: [
        Earlier("task.add_bos", False, _where("recipe", "lm", "rag")),
        Earlier("task.space_before_parts", True, _where("recipe", "lm", "rag")),
    ],
    3: [
        Earlier("optimizer.trust_ratio", "all", _where("optimizer.name", "lamb")),
        Earlier("optimizer.scale_parameter", True, _where("optimizer.name", "adafactor")),
        Earlier("optimizer.min_factored_size", 128, _where("optimizer.name", "adafactor")),
    ],
    4: [
        Earlier("data.legacy_tables", True, lambda stored: stored.get("recipe") not in (None, OWN, "toy")),
        Earlier("task.multi_label", False, _where("recipe", "classify")),
        Earlier("task.standardize", False, _where("recipe", "classify")),
    ],
}


def describe(config: RunConfig) -> dict[str, Any]:
    """A config as JSON. It leaves out `out`, so that repeating a run does not write over it."""
    return {"format": FORMAT, **{key: value for key, value in asdict(config).items() if key != "out"}}


def migrated_settings(description: Mapping[str, Any], *, source: Path) -> dict[str, Any]:
    """The dotted keys of a config file, as they are in today's format."""
    stored_format = description.get("format", FORMAT)
    require(
        stored_format in range(1, FORMAT + 1),
        f"{source}: a run of format {stored_format}, and the newest known is {FORMAT}. Upgrade meshloom.",
    )
    stored = settings.flatten({key: value for key, value in description.items() if key not in _NOT_SETTINGS})
    if stored_format < 2 and stored.get("optimizer.schedule") != "polynomial":
        stored.pop("optimizer.power", None)
    if stored_format < 3 and stored.get("recipe") in (OWN, "toy"):
        # These are the earlier defaults, which a model that cannot generate would refuse as settings.
        stored = {key: value for key, value in stored.items() if not key.startswith("decode.")}
    return with_released_defaults(stored, stored_format=stored_format)


def with_released_defaults(stored: Stored, *, stored_format: int = 1) -> dict[str, Any]:
    """The settings of a run or its export, with the earlier behaviour where it is too old to state one.

    An export states no format, so whatever it leaves out counts as newer than it.
    """
    newer = [earlier for number in EARLIER if number > stored_format for earlier in EARLIER[number]]
    return {earlier.key: earlier.value for earlier in newer if earlier.applies(stored)} | dict(stored)


def load_config(description: Mapping[str, Any], *, source: Path) -> RunConfig:
    """The config that a run's config.json describes. A key that it lacks is newer, and has its default."""
    stored = migrated_settings(description, source=source)
    try:
        if stored.get("recipe") != OWN:
            return blank_config(str(stored.get("recipe"))).override(stored)
        # The model's class is in the user's program, so only its fields are here.
        fields = {
            key.removeprefix("model."): stored.pop(key) for key in list(stored) if key.startswith("model.")
        }
        stand_in = make_dataclass("Stored", [(name, object) for name in fields], frozen=True)
        return own_config(stand_in(**fields)).override(stored)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def array_name(name: str, *, checkpoint_format: int, config: RunConfig) -> str:
    """What a checkpoint calls the array that has this name today."""
    if checkpoint_format < 2 and not config.is_own and getattr(config.model, "gated", False):
        return re.sub(
            r"\.mlp\.(gate|up)\.", lambda old: ".mlp.up." if old[1] == "gate" else ".mlp.gated.", name
        )
    return name
