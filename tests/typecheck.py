"""Checks the shapes in annotations while the tests run."""

import functools
from typing import Self

import jax
import optax
from beartype import BeartypeConf, beartype

MARKERS = (object, bool, type(None), optax.MaskedNode, jax.ShapeDtypeStruct)
MUON_LABELS = ("matrices", "others")


def is_marker(value):
    return type(value) in MARKERS or (isinstance(value, str) and value in MUON_LABELS)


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
        """And also in parts that have no gradient or another optimizer, and in `vmap`'s axes."""
        is_marked = any(map(is_marker, (*arguments, *fields.values())))
        return (function if is_marked else checked)(*arguments, **fields)

    return unless_marked
