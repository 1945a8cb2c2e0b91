"""Naming the dimensions of weights that are plain arrays, by patterns of their paths."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from meshloom.errors import InputError, require, unknown
from meshloom.mesh.param import named_arrays, named_params

WHOLE = "_"
"""The name of a dimension that is not split."""


class NamedDims(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dims: tuple[str, ...]


def parse_dims(text: str, known: Collection[str]) -> tuple[str, ...]:
    """Names that no rule has are refused, as a misspelt one would split nothing, and say nothing."""
    require(isinstance(text, str), f"{text!r} should be names of dimensions, as in 'batch _ mlp'.")
    for name in text.split():
        if name != WHOLE and name not in known:
            advice = f"Write {WHOLE} for one that is not split."
            raise InputError(f"{unknown('dimension or axis', name, known)} {advice}")
    return tuple(text.split())


def paths_matching(pattern: str, paths: Iterable[str]) -> list[str]:
    try:
        return list(filter(re.compile(pattern).search, paths))
    except re.error as error:
        raise InputError(f"The pattern {pattern!r} is not a regular expression ({error}).") from None


def match_paths(patterns: Mapping[str, str], model: Any, known: Collection[str]) -> tuple[NamedDims, ...]:
    """Each plain array gets the names of the first pattern that is found in its dotted path."""
    params = named_params(model)
    unmatched = {path: x.shape for path, x in named_arrays(model).items() if path not in params}
    listing = ", ".join(list(unmatched)[:20]) or "none"
    named = []
    for pattern, text in patterns.items():
        paths = paths_matching(pattern, unmatched)
        require(
            paths,
            f"The pattern {pattern!r} matches no weight, or none that an earlier one has left. "
            f"The plain arrays are: {listing}.",
        )
        dims = parse_dims(text, known)
        for path in paths:
            shape = unmatched.pop(path)
            require(
                len(dims) == len(shape),
                f"The pattern {pattern!r} names {len(dims)} dimensions, but {path} has the shape {shape}. "
                "Name each, or narrow the pattern.",
            )
            named.append(NamedDims(path, shape, dims))
    # Listed too, or one whose path ends in another's would be given that one's names.
    named += [NamedDims(path, shape, ()) for path, shape in unmatched.items()]
    return tuple(sorted(named, key=lambda each: -len(each.path)))


def dims_for_path(named: tuple[NamedDims, ...], path: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """An optimizer keeps a weight's moments under paths that end in the weight's, so those are named too."""
    found = (each for each in named if f".{path}".endswith(f".{each.path}"))
    return next((each.dims for each in found if each.shape == shape), ())
