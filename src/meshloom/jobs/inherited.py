"""What a new run takes from the settings that its `--init` model was trained with."""

import contextlib
import json
import logging
import shlex
from typing import Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import InputError
from meshloom.notices import held_notices
from meshloom.pretrained.folder import PretrainedModel
from meshloom.readers.rows import Column
from meshloom.tasks.features import Features
from meshloom.tasks.shared.templates import template_columns

log = logging.getLogger(__name__)

_COLUMNS = ("data.text_field", "data.pair_field", "data.label_field", "task.label_columns")
_TEMPLATES = ("task.template", "task.target_template")
_WORDING = (*_COLUMNS, *_TEMPLATES, "task.prefix", "task.classes")
_OF_CHATS = ("task.system", "task.merge_system", "task.template_variables")
_LENGTHS = ("data.length", "data.target_length")


def with_inherited(
    config: RunConfig, features: Features[Any], pretrained: PretrainedModel | None
) -> RunConfig:
    """Its columns, templates and prefix, for data that has its columns and lacks one of the usual ones."""
    ours = settings.keys(config)
    theirs = {
        key: x for key, x in _differing(config, pretrained).items() if key in _WORDING and not ours[key]
    }
    if "task.label_columns" in theirs:
        theirs.pop("data.label_field", None)  # Which may only have listed those.
    names = [name for key in _COLUMNS for name in _listed(theirs.get(key))]
    needed = [Column("", "", (), name) for name in names]
    needed += [column for key in _TEMPLATES for column in template_columns(theirs.get(key))]
    if not needed or any(ours.get(key) for key in _TEMPLATES):
        return config
    with contextlib.suppress(InputError):  # Whatever is wrong is reported when the data is read.
        with held_notices():
            row = next(features.rows(config.data, "train"))
        lacks_one = any(len(row.matching(column)) != 1 for column in features.usual_columns(config.data))
        if lacks_one and all(map(row.has, needed)):
            log.warning("As %s was trained: %s", config.init, _flags(theirs))
            return config.override(theirs)
    return config


def name_differences(config: RunConfig, pretrained: PretrainedModel | None) -> None:
    if differing := _differing(config, pretrained):
        log.warning(
            "%s was trained with other settings. To keep them, add %s", config.init, _flags(differing)
        )


def _differing(config: RunConfig, pretrained: PretrainedModel | None) -> dict[str, Any]:
    if pretrained is None:
        return {}
    recipes = {pretrained.settings.get("recipe"), config.recipe}
    keys: tuple[str, ...] = (*_WORDING, *_LENGTHS) if len(recipes) == 1 else ()
    if recipes <= {"chat", "dpo"}:
        keys += _OF_CHATS
    ours = settings.keys(config)
    stated = {key: pretrained.settings[key] for key in keys if pretrained.settings.get(key)}
    return {
        key: value for key, value in stated.items() if key in ours and _listed(value) != _listed(ours[key])
    }


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _flags(chosen: dict[str, Any]) -> str:
    texts = {key: json.dumps(x) if isinstance(x, list | tuple) else x for key, x in chosen.items()}
    return " ".join(f"--set {shlex.quote(f'{key}={text}')}" for key, text in texts.items())
