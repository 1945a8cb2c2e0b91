"""Settings: the fields of frozen, nested configs, what they say of themselves, and changing them by key."""

import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from meshloom.errors import InputError, require, unknown

C = TypeVar("C")


class Trait(enum.Enum):
    """What a setting says of itself, as in `lr: Annotated[float, ADJUSTABLE]`.

    One that is neither FREE nor ADJUSTABLE changes the run, and may not differ when that goes on.
    """

    FREE = enum.auto()
    """It does not change the run. Paths and ways of reading are judged by the tokens that they give."""
    ADJUSTABLE = enum.auto()
    """It changes the run, but neither the state's shape nor the place in the data, so `resume` may."""
    ROUNDS = enum.auto()
    """Though it is FREE, it changes how numbers are rounded, so an exact run must keep it."""
    DECIDED_ONCE = enum.auto()
    """Left at "auto", it stays as the run's first start decided."""
    INFERENCE = enum.auto()
    """`eval`, `predict` and `generate` take it."""
    EXPORTED = enum.auto()
    """An export records it, so that the model is used as it was trained."""
    NOT_EXPORTED = enum.auto()
    """Though its section is."""
    BUILT_IN_ONLY = enum.auto()
    """It would do nothing for a model of the user's own."""


FREE = Trait.FREE
ADJUSTABLE = Trait.ADJUSTABLE
ROUNDS = Trait.ROUNDS
DECIDED_ONCE = Trait.DECIDED_ONCE
INFERENCE = Trait.INFERENCE
EXPORTED = Trait.EXPORTED
NOT_EXPORTED = Trait.NOT_EXPORTED
BUILT_IN_ONLY = Trait.BUILT_IN_ONLY
# Only these pass from a section to its settings. Whether a setting changes the run is always its own word.
_INHERITED = {INFERENCE, EXPORTED, BUILT_IN_ONLY}

_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_TABLES_OF_VALUES = ("class_weights",)  # Their keys are the user's own, and no settings.
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "none"}


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        require(equals, f"--set {assignment!r} has no value. Write it as KEY=VALUE.")
        settings[key.strip()] = value
    return settings


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and not f"{prefix}{key}".endswith(_TABLES_OF_VALUES):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def keys(config: Any, *, prefix: str = "") -> dict[str, Any]:
    """Every setting of a config, with its value."""
    return flatten(dataclasses.asdict(config), prefix)


def traits(config: Any, key: str) -> set[Trait]:
    """Of the setting at a dotted key. A key that the config lacks has only those of its sections."""
    name, _, rest = key.partition(".")
    field = next((field for field in dataclasses.fields(config) if field.name == name), None)
    if field is None:
        return set()
    own = set(_annotations(type(config))[name])  # type: ignore[arg-type]
    if not rest:
        return own
    section = getattr(config, name)
    if "section" in field.metadata:
        section = field.metadata["section"]()
        rest = rest.partition(".")[2]
    return (own & _INHERITED) | (traits(section, rest) if dataclasses.is_dataclass(section) else set())


@functools.cache
def _annotations(kind: type) -> dict[str, tuple[Any, ...]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: getattr(hint, "__metadata__", ()) for name, hint in hints.items()}


def is_none(value: Any) -> bool:
    """As a setting, `none` and `null` mean None, in any letter case."""
    return str(value).strip().lower() in ("none", "null")


def override(config: C, settings: Mapping[str, Any], *, prefix: str = "") -> C:
    """A copy with the settings changed. Each section changes at once, so its checks see the final values."""
    config = _with_sections(config, settings, prefix=prefix)
    known = [prefix + key for key in keys(config)]
    for key in settings:
        if key not in known:
            raise unknown("setting", key, known)
    return _override(config, settings, prefix=prefix)


def _override(config: Any, settings: Mapping[str, Any], *, prefix: str) -> Any:
    changes = {}
    hints = typing.get_type_hints(type(config))
    for field in dataclasses.fields(config):
        key = prefix + field.name
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            changes[field.name] = _override(value, settings, prefix=f"{key}.")
        elif "section" in field.metadata:
            changes[field.name] = {
                name: _section(each, settings, f"{key}.{name}") for name, each in value.items()
            }
        elif key in settings:
            given = _listed(settings[key]) if field.metadata.get("words") else settings[key]
            changes[field.name] = _convert(key, given, hints[field.name])
    return dataclasses.replace(config, **changes)


def sections(kind: type) -> Any:
    """A field of sections that the user names: `mixture.mrpc.rate` makes the section `mrpc`."""
    return dataclasses.field(default_factory=dict, metadata={"section": kind})


def _with_sections(config: Any, settings: Mapping[str, Any], *, prefix: str) -> Any:
    changes = {}
    for field in dataclasses.fields(config):
        key = f"{prefix}{field.name}."
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            changes[field.name] = _with_sections(value, settings, prefix=key)
        elif kind := field.metadata.get("section"):
            names = [each.removeprefix(key).partition(".")[0] for each in settings if each.startswith(key)]
            changes[field.name] = {name: value.get(name) or kind() for name in (*value, *names)}
    same = all(value == getattr(config, name) for name, value in changes.items())
    return config if same else dataclasses.replace(config, **changes)


def _section(config: Any, settings: Mapping[str, Any], key: str) -> Any:
    try:
        return _override(config, settings, prefix=f"{key}.")
    except InputError as error:
        raise InputError(str(error) if key in str(error) else f"{key}: {error}") from None


def words(default: tuple[str, ...] | None) -> Any:
    """A field that is a list of words, which may also be given with commas between them."""
    return dataclasses.field(default=default, metadata={"words": True})


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{key}={each}" for key, each in value.items()]
    value = value.tolist() if hasattr(value, "tolist") else value
    value = [value] if isinstance(value, int | float) else value
    if isinstance(value, str) and not is_none(value):
        try:
            value = json.loads(value) if value.startswith("[") else value.split(",")
        except ValueError:
            value = value.split(",")
    return [str(item).strip() for item in value] if isinstance(value, list | tuple) else value


def _convert(key: str, value: Any, hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    for option in sorted(options, key=lambda option: option is not type(None)):  # "none" before any text.
        with contextlib.suppress(ValueError, OverflowError):
            return _as(option, value)
    literals = [option for option in options if typing.get_origin(option) is Literal]
    choices = [choice for literal in literals for choice in typing.get_args(literal)]
    others = [_WORDS.get(option, "a list") for option in options if option not in literals]
    if choices and set(others) <= {"none"}:
        raise unknown(key, str(value), choices)
    raise InputError(f"{key} is {value!r}. It must be {' or '.join([*others, *choices])}.")


def _as(kind: Any, value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    word = str(value).strip().lower()
    if typing.get_origin(kind) is tuple:
        opening = ('["', "[]") if typing.get_args(kind)[0] is str else "["  # A text may start with one too.
        items = json.loads(value) if isinstance(value, str) and word.startswith(opening) else value
        if not isinstance(items, list | tuple):
            items = [] if is_none(value) else [items]
        return tuple(_as(typing.get_args(kind)[0], item) for item in items)
    if typing.get_origin(kind) is Literal:
        for choice in typing.get_args(kind):
            if choice.replace("_", "-") == word.replace("_", "-"):
                return choice
    elif kind is type(None) and is_none(value):
        return None
    elif kind is bool and word in _BOOLEANS:
        return _BOOLEANS[word]
    elif kind is str and isinstance(value, str):
        return value
    elif kind is float and math.isfinite(float(word)):
        return float(word)
    elif kind is int and float(word).is_integer() and abs(float(word)) < 2**53:  # Lets 1e6 be a count.
        return int(float(word))
    raise ValueError
