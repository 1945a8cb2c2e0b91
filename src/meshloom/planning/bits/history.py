"""With which settings, and on what machine, each step of a stored run was taken."""

from dataclasses import dataclass
from typing import Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.rundir.directory import Exactness, RunDirectory, exactness_in
from meshloom.rundir.logs import read_log

_AS_THEY_WERE = ("execution.", "checkpoint.dtype")


@dataclass(frozen=True)
class Stretch:
    """Steps that one start of the run took."""

    first: int
    last: int
    config: RunConfig
    exactness: Exactness | None


def stretches(directory: RunDirectory, config: RunConfig, *, first: int, last: int) -> list[Stretch]:
    """Of the steps from `first` to `last`, as the checkpoints now have them. `config` is the latest.

    It goes back through the events, and undoes each resume's changes. What a resume went back on is left out.
    """
    found = []
    undone: dict[str, Any] = {}
    for event in reversed(list(read_log(directory.path, "events"))):
        if event.get("event") == "settings":
            undone = {key: each["old"] for key, each in event["changes"].items() if _counts(config, key)}
        elif event.get("event") in ("start", "resume"):
            if event["step"] < last and first <= last:
                found.append(Stretch(max(event["step"] + 1, first), last, config, exactness_in(event)))
            last = min(last, event["step"])
            config = config.override(undone)
            undone = {}
    require(
        last < first,
        f"{directory.path}: events.jsonl lacks the start that took step {last:,}, so the settings of that "
        "step are unknown. Restore the file.",
    )
    return found[::-1]


def _counts(config: RunConfig, key: str) -> bool:
    """Others, such as the data's paths, are best as they were last."""
    traits = settings.traits(config, key)
    return settings.FREE not in traits or settings.ROUNDS in traits or key.startswith(_AS_THEY_WERE)
