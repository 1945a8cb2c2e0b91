"""Which part of each dimension each device of a mesh holds."""

import itertools
import math
from typing import NamedTuple

from meshloom.mesh.axes import STORAGE, parse_mesh, parse_rules

_MAX_SHOWN = 32


class Part(NamedTuple):
    dim: str
    number: int
    of: int


class Device(NamedTuple):
    coordinates: dict[str, int]
    """Its index along each axis of the mesh."""
    parts: list[Part]


def devices_of(mesh: str, rules: str | None, *, is_own: bool) -> tuple[list[Device], int]:
    """The first devices, and how many there are. A user's model may have none of our dimensions."""
    user_rules = parse_rules(rules)
    sizes = {axis: size for axis, size in parse_mesh(mesh, user_rules).items() if size > 1}
    standard_rules = {"batch": STORAGE["batch"]} if is_own else STORAGE
    splits = {**standard_rules, **user_rules}

    def device(coordinates: dict[str, int]) -> Device:
        parts = []
        for dim, axes in splits.items():
            number = 0
            ways = 1
            for axis in filter(sizes.__contains__, axes):
                number = number * sizes[axis] + coordinates[axis]
                ways = ways * sizes[axis]
            if ways > 1:
                parts.append(Part(dim, number, ways))
        return Device(coordinates, parts)

    shown = itertools.islice(itertools.product(*map(range, sizes.values())), _MAX_SHOWN)
    devices = [device(dict(zip(sizes, indices, strict=True))) for indices in shown]
    return devices, math.prod(sizes.values())
