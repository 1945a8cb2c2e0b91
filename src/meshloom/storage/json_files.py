"""JSON in from files that people wrote, and strict JSON out."""

import json
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, require


def strict_json(value: Any, *, indent: int | None = None) -> str:
    """JSON with null for each number that is not finite."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # Given bytes, json works out the encoding and skips a BOM.
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg}). Repair the file.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON ({error}).") from None
    require(isinstance(value, dict), f"{path}: expected a JSON object. Check that this is the right file.")
    return value
