"""Values that a table's cell holds as text, or leaves out."""

import ast
import json
import warnings
from typing import Any


def is_empty(value: Any) -> bool:
    """NaN is what pandas makes of an empty cell."""
    return value is None or value != value or value == ""


def from_cell(value: Any) -> Any:
    """A list that a cell holds as JSON, or as pandas writes one. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
