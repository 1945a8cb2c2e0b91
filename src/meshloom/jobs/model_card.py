"""An export's README.md: where the model came from, how it was trained, and how to do that again."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import printable
from meshloom.mesh import processes
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.kept_files import json_bytes, write_files
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.formats import describe
from meshloom.rundir.logs import Row, read_log
from meshloom.storage.hub import at_commit, model_file

CARD = "README.md"
RUN_CONFIG = "meshloom_run.json"

Card = dict[str, bytes]
"""The card, and the file that its command reads."""

# These belong to a machine, and do not change the run.
_LOCAL = {"cache": None, "execution.mesh": None, "execution.devices": None, "execution.rules": None}
_SHOWN_SECTIONS = ("data.", "task.", "optimizer.", "train.")
_DATA_KEYS = r"data\.(target_)?paths|(eval|task\.mixture\..+)\.(eval_)?(target_)?data|task\.index"


def write_card(folder: Path, card: Callable[[], Card]) -> None:
    processes.on_leader(lambda: write_files(folder, card()))


def run_card(directory: RunDirectory, *, step: int, scores: Mapping[str, Row]) -> Card:
    changes = _changes_on_the_way(directory)
    return training_card(
        directory.config, init_commit=directory.init_commit, step=step, scores=scores, notes=changes
    )


def training_card(
    config: RunConfig,
    *,
    init_commit: str | None,
    step: int,
    scores: Mapping[str, Row],
    notes: Iterable[str] = (),
) -> Card:
    base = config.init and at_commit(config.init, init_commit)
    config = config.override(_LOCAL | {"init": base})
    chosen = {key: value for key, value in settings.keys(config).items() if value not in (None, (), [])}
    data = {key: value for key, value in chosen.items() if re.fullmatch(_DATA_KEYS, key)}
    shown = {key: chosen[key] for key in chosen if key.startswith(_SHOWN_SECTIONS) and key not in data}
    command = ["meshloom", "train", config.recipe, "--config", RUN_CONFIG, "--out", "run"]
    blocks = [
        _front_matter(base if init_commit else None),
        f"# {config.model.architecture}, trained with meshloom",
        f"Step {step:,} of a run of the recipe `{config.recipe}`.",
        "## Base model",
        _verbatim([base]) if base else "None: it started from random weights.",
        "## Data",
        _assignments(data),
        "## Scores",
        _score_table(scores),
        "## Settings",
        _assignments(shown),
        "## Repeating the run",
        f"`{RUN_CONFIG}` has every setting. With the data at the paths above, run this in this folder:",
        _verbatim([shlex.join(command)]),
        *notes,
    ]
    return {CARD: _page(blocks), RUN_CONFIG: json_bytes(describe(config))}


def folder_card(pretrained: PretrainedModel) -> Card:
    """For a model that is only converted. The export of a run keeps that run's card."""
    run_config = model_file(pretrained.name, RUN_CONFIG) if pretrained.settings else None
    card = run_config and model_file(pretrained.name, CARD)
    if run_config and card:
        return {CARD: card.read_bytes(), RUN_CONFIG: run_config.read_bytes()}
    base = at_commit(pretrained.name, pretrained.commit)
    blocks = [
        _front_matter(base if pretrained.commit else None),
        f"# {pretrained.model.architecture}, exported with meshloom",
        "It has the weights of this model, without further training. See there for its data and licence.",
        _verbatim([base]),
    ]
    return {CARD: _page(blocks)}


def _front_matter(base_on_hub: str | None) -> str:
    lines = ["---", "tags:", "- meshloom"]
    if base_on_hub:
        lines.append(f"base_model: {json.dumps(base_on_hub.partition('@')[0])}")
    return "\n".join([*lines, "---"])


def _score_table(scores: Mapping[str, Row]) -> str:
    lines = [
        f"| {_escaped(dataset)} | {row['step']:,} | {_escaped(name)} | {value:.6g} |"
        for dataset, row in scores.items()
        for name, value in row.items()
        if isinstance(value, int | float) and name not in ("step", "time", "seconds")
    ]
    if not lines:
        return "None: it was not evaluated by this step."
    return "\n".join(["| held-out data | step | score | value |", "| --- | --- | --- | --- |", *lines])


def _changes_on_the_way(directory: RunDirectory) -> list[str]:
    """A resume may change settings that alter the run, and one command does not repeat that."""
    lines = [
        f"step {event['step']}: {key} from {json.dumps(change['old'])} to {json.dumps(change['new'])}"
        for event in read_log(directory.path, "events")
        for key, change in event.get("changes", {}).items()
        if settings.FREE not in settings.traits(directory.config, key)
    ]
    if not lines:
        return []
    return ["That uses the last settings from the start, whereas this run was changed:", _verbatim(lines)]


def _assignments(chosen: Mapping[str, Any]) -> str:
    return _verbatim(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in chosen.items())


def _verbatim(lines: Iterable[str]) -> str:
    """An indented block, which unlike a fenced one no text in it can end."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .-]", r"\\\g<0>", printable(text))


def _page(blocks: list[str]) -> bytes:
    return ("\n\n".join(blocks) + "\n").encode()
