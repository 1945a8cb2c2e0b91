"""Checks the shapes in annotations while the tests run."""

from typing import Self

from beartype import BeartypeConf, beartype


def check(function):
    if function.__name__ == "__init__" and any(
        "None" in str(x) for x in function.__annotations__.values() if x
    ):
        return function  # JAX puts markers of its own in a layer's absent parts.
    if function.__annotations__.get("return") is Self:  # beartype can check it only on a whole class.
        del function.__annotations__["return"]
    return beartype(function, conf=BeartypeConf(is_pep484_tower=True))
