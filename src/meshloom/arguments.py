"""Checking the arguments of the public functions, so that a wrong one is named where it is given."""

import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from meshloom.errors import InputError, unknown

P = ParamSpec("P")
R = TypeVar("R")

# Wider than the annotations, so that NumPy's numbers, a Series or a generator will do.
_ACCEPTED: dict[Any, Any] = {
    int: numbers.Real,
    float: numbers.Real,
    bool: object,
    Sequence: Iterable,
    Any: object,
}
_WORDS: dict[Any, str] = {
    type(None): "None",
    str: "a string",
    int: "a number",
    float: "a number",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
    Callable: "a function",
}


class ArgumentError(InputError, TypeError):
    """Also a TypeError, which is what Python itself would raise."""


def checked(function: Callable[P, R]) -> Callable[P, R]:
    signature = inspect.signature(function)
    name = function.__name__

    @functools.cache
    def hints() -> dict[str, Any]:
        found = typing.get_type_hints(function)
        options = typing.get_args(found.pop("options", None))  # Of Unpack[Options].
        of_options = typing.get_type_hints(options[0]) if options else {}
        return found | {key: hint | None for key, hint in of_options.items() if key == "set"}

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            known = [each for each in signature.parameters if each != "self"]
            strange = [key for key in keywords if key not in known and "options" not in known]
            cause = (
                unknown("argument", strange[0], known)
                if strange
                else f"{error}. It takes {_usage(signature)}."
            )
            raise ArgumentError(f"{name}: {cause}") from None
        for key, value in {**given, **keywords}.items():
            if key in hints():
                _check(value, hints()[key], f"{name}: `{key}`")
        return function(*arguments, **keywords)

    return call


def _check(value: Any, hint: Any, what: str) -> None:
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kinds = [typing.get_origin(option) or option for option in options]
    classes = [_ACCEPTED.get(kind, kind) for kind in kinds]
    if not all(isinstance(each, type) and not getattr(each, "_is_protocol", False) for each in classes):
        return
    if not isinstance(value, tuple(classes)):
        words = dict.fromkeys(_WORDS.get(kind, f"a {kind.__name__}") for kind in kinds)
        advice = " Make one with a recipe, such as ml.recipes.classify." * ("a RunConfig" in words)
        raise ArgumentError(
            f"{what} must be {' or '.join(words)}, and is of type {type(value).__name__}.{advice}"
        )


def _usage(signature: inspect.Signature) -> str:
    plain = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return str(inspect.Signature(plain))
