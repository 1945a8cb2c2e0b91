"""What `eval` scores: the data that it is given, or else that which a run held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.pretrained import ExportedRun, SavedRun
from meshloom.pretrained.folder import PretrainedModel
from meshloom.tasks.features import Features, Records


class HeldOutData(NamedTuple):
    features: Features[Any]
    datasets: dict[str, Records]
    run: SavedRun | ExportedRun | None = None
    """The run, if these are its training records, of which it held some out."""


def read_for_evaluation(
    paths: Sequence[str],
    config: RunConfig,
    features: Features[Any],
    pretrained: PretrainedModel,
    changes: Mapping[str, Any],
) -> HeldOutData:
    """`changes` are the user's settings."""
    require(paths or not config.data.target_paths, "--target-data needs its texts. Name them with --data.")
    if (
        not paths
        and isinstance(pretrained, SavedRun | ExportedRun)
        and pretrained.config.recipe == config.recipe
    ):
        own = _of_run(pretrained, features, changes)
        if own.datasets:
            return own
    return HeldOutData(features, {"": features.read(replace(config.data, paths=tuple(paths)), "eval")})


def _of_run(run: SavedRun | ExportedRun, features: Features[Any], changes: Mapping[str, Any]) -> HeldOutData:
    """It is read as the run read it."""
    config = settings.override(run.config, {key: x for key, x in changes.items() if key.startswith("data.")})
    as_in_run = {
        name: getattr(config.task, name)
        for name in features.reading_settings
        if f"task.{name}" not in changes
    }
    features = replace(features, data=config.data, config=replace(features.config, **as_in_run))
    if config.eval.fraction:
        require(
            config.data == run.config.data,
            "Another length or data setting holds out another part. Leave it out, or name --data.",
        )
        return HeldOutData(features, {"": features.read(config.data, "train")}, run)
    is_mixture = bool(getattr(config.task, "mixture", None))
    named = config.held_out if is_mixture else dict(list(config.held_out.items())[:1])
    held_out = features.with_config(config.task).read_held_out(named)
    only = getattr(features.config, "only", None)
    return HeldOutData(
        features, {name: records for name, records in held_out.items() if only in (None, name)}
    )
