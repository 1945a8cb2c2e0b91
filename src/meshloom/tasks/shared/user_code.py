"""Functions that the user names in settings. Nothing is imported because a stored model or run names it."""

import functools
import importlib
import re
import runpy
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, require

_KEYS = r"(?s)task\..*(preprocess|postprocess|metrics)"
_NO_CODE = r"[\w ,-]*"  # Whatever else a value holds might spell a function's name once it is parsed.


def is_function(name: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name))


def code_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that name any code, as `--set` would take them."""
    listed = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in settings.items()
        if re.fullmatch(_KEYS, key)
    }
    return {key: value for key, value in listed.items() if not re.fullmatch(_NO_CODE, value)}


def without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(settings)
    for key in code_in(settings):
        metrics = kept.pop(key)
        if isinstance(metrics, list | tuple):
            kept[key] = [metric for metric in metrics if re.fullmatch(_NO_CODE, str(metric))]
    return kept


def unconfirmed(stored: Mapping[str, Any], given: Collection[str]) -> str:
    """The flags with which the user could name again whatever code some stored settings name."""
    return " ".join(
        f"--set {shlex.quote(f'{key}={value}')}" for key, value in code_in(stored).items() if key not in given
    )


def require_confirmed(stored: Mapping[str, Any], given: Collection[str], *, source: object) -> None:
    flags = unconfirmed(stored, given)
    require(
        not flags,
        f"{source} names Python code, which runs only when you name it. If you trust it, add {flags}",
    )


@functools.cache
def load_function(name: str) -> Callable[..., Any]:
    """From `FILE.py:NAME`, or `MODULE:NAME` for a module that is installed or in the working folder."""
    home, _, attribute = name.rpartition(":")
    file = Path(home if home.endswith(".py") else f"{home.replace('.', '/')}.py").expanduser()
    try:
        found = (
            runpy.run_path(str(file))
            if file.is_file() or home.endswith(".py")
            else vars(importlib.import_module(home))
        )
    except Exception as error:
        raise InputError(
            f"{name}: {home} cannot be imported ({error!r}). Check the name, and the code."
        ) from error
    require(callable(found.get(attribute)), f"{name}: {home} has no function {attribute}. Check the name.")
    return found[attribute]


def call(name: str, *arguments: Any, location: str) -> Any:
    function = load_function(name)
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{location}: {name} raised {error!r}. Repair the function, or the data.") from error
