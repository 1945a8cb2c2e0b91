"""Checks the shapes in annotations while the tests run."""

import functools
from typing import Self

from beartype import BeartypeConf, beartype

MARKERS = (object, bool, type(None))


def check(function):
    if function.__name__ == "__init__" and any(
        "None" in str(x) for x in function.__annotations__.values() if x
    ):
        return function  # JAX puts markers of its own in a layer's absent parts.
    if function.__annotations__.get("return") is Self:  # beartype can check it only on a whole class.
        del function.__annotations__["return"]
    checked = beartype(function, conf=BeartypeConf(is_pep484_tower=True))
    if function.__name__ != "__init__":
        return checked

    @functools.wraps(function)
    def unless_marked(*arguments, **fields):
        """And also in parts that have no gradient, and in telling `vmap` what is batched."""
        is_marked = any(type(each) in MARKERS for each in (*arguments, *fields.values()))
        return (function if is_marked else checked)(*arguments, **fields)

    return unless_marked
