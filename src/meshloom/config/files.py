"""Reading a config file: TOML that a user wrote, or a run's config.json."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.readers.text import read_lines
from meshloom.storage.json_files import read_json_object
from meshloom.tasks.shared.user_code import require_confirmed


def read_config_file(path: Path, *, confirmed: Collection[str] = ()) -> dict[str, Any]:
    """Its nested tables. In a run's config.json, each setting that names code must be `confirmed`."""
    require(path.is_file(), f"{path}: no such file. Give --config a TOML file, or a run's config.json.")
    text = "\n".join(line for _, line in read_lines(path))
    if text.lstrip().startswith("{"):
        tree = read_json_object(path)
        if "recipe" in tree:
            require_confirmed(settings.flatten(tree), confirmed, source=path)
        return tree
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}. Repair that line.") from None
