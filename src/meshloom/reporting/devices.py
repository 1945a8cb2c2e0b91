"""Which part of each dimension each device of a mesh holds."""

import itertools
import math
from typing import NamedTuple

from meshloom.mesh.axes import STORAGE, parse_mesh, parse_rules

MOST_SHOWN = 32


class Part(NamedTuple):
    dim: str
    number: int
    of: int


class Device(NamedTuple):
    place: dict[str, int]
    """Along each axis."""
    parts: list[Part]


def devices_of(mesh: str, rules: str | None, *, is_own: bool) -> tuple[list[Device], int]:
    """The first devices, and how many there are. A user's model may have none of our dimensions."""
    own = parse_rules(rules)
    sizes = {axis: size for axis, size in parse_mesh(mesh, own).items() if size > 1}
    splits = {**({"batch": STORAGE["batch"]} if is_own else STORAGE), **own}

    def device(place: dict[str, int]) -> Device:
        parts = []
        for dim, axes in splits.items():
            number = 0
            ways = 1
            for axis in filter(sizes.__contains__, axes):
                number = number * sizes[axis] + place[axis]
                ways = ways * sizes[axis]
            parts += [Part(dim, number, ways)] * (ways > 1)
        return Device(place, parts)

    places = itertools.islice(itertools.product(*map(range, sizes.values())), MOST_SHOWN)
    return [device(dict(zip(sizes, place, strict=True))) for place in places], math.prod(sizes.values())
