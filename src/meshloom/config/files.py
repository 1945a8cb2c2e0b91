"""Reading a config from a file: TOML that a user wrote, or a run's config.json."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import make_dataclass
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.config.run_config import FORMAT, OWN, RunConfig, blank_config, own_config
from meshloom.errors import InputError, require
from meshloom.readers.encoding import detect_encoding, read_lines
from meshloom.storage.json_files import read_json_object
from meshloom.tasks.user_code import require_confirmed

RECORDED = ("format", "versions", "fingerprints")  # What config.json holds besides the settings.


def read_settings(path: Path, *, confirmed: Collection[str] = ()) -> dict[str, Any]:
    """The dotted keys in a TOML file, or in a run's config.json, whose code must be `confirmed`."""
    require(path.is_file(), f"{path}: no such file. Give --config a TOML file, or a run's config.json.")
    text = "\n".join(line for _, line in read_lines(path, detect_encoding(path)))
    if text.lstrip().startswith("{"):
        tree = read_json_object(path)
        if "recipe" in tree:
            require_confirmed(settings.flatten(tree), confirmed, source=path)
    else:
        try:
            tree = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid TOML: {error}. Repair that line.") from None
    return _settings_in(tree, source=path)


def load_config(description: Mapping[str, Any], *, source: Path) -> RunConfig:
    """The config that a run's config.json describes. A key that it lacks is newer, and has its default."""
    stored = _settings_in(description, source=source)
    try:
        if stored.get("recipe") == OWN:  # Its class is in the user's program, so only its settings are here.
            own = {
                key.removeprefix("model."): stored.pop(key)
                for key in list(stored)
                if key.startswith("model.")
            }
            return own_config(
                make_dataclass("Stored", [(name, object) for name in own], frozen=True)(**own)
            ).override(stored)
        return blank_config(str(stored.get("recipe"))).override(stored)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _settings_in(tree: Mapping[str, Any], *, source: Path) -> dict[str, Any]:
    require(
        tree.get("format", FORMAT) == FORMAT,
        f"{source}: a run of format {tree.get('format')}, where {FORMAT} is known. Upgrade meshloom.",
    )
    return settings.flatten({key: value for key, value in tree.items() if key not in RECORDED})
