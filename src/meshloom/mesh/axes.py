"""The axes of a mesh, and the rules that send named dimensions to them."""

import itertools
import math
import re
from collections.abc import Callable, Mapping

from meshloom.errors import InputError, require, unknown

# Outermost first. Devices that differ only in `tensor` are neighbours, because they talk the most.
AXES = ("data", "fsdp", "tensor")
MAX_DEVICES = 1 << 16

Rules = Mapping[str, tuple[str, ...]]
Sizes = Mapping[str, int]

COMPUTE: Rules = {"batch": ("data", "fsdp"), "heads": ("tensor",), "mlp": ("tensor",), "vocab": ("tensor",)}
# FSDP is the difference: a weight rests split along `embed`, and is gathered only while it is used.
STORAGE: Rules = {**COMPUTE, "embed": ("fsdp",)}


def parse_mesh(text: str) -> Sizes:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9][0-9]{0,8})\s*", part)):
            raise InputError(f"The mesh {text!r} is not understood. Write it like data=2,tensor=4.")
        if (axis := match[1].lower()) not in AXES:
            raise unknown("mesh axis", axis, AXES)
        require(axis not in sizes, f"The mesh {text!r} names {axis} twice. Give each axis once.")
        sizes[axis] = int(match[2])
    require(math.prod(sizes.values()) <= MAX_DEVICES, f"The mesh {text!r} has over {MAX_DEVICES:,} devices.")
    return {axis: sizes.get(axis, 1) for axis in AXES}


def format_mesh(sizes: Sizes) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "data=1"


def nearest_mesh(wanted: Sizes, *, devices: int, fits: Callable[[Sizes], bool]) -> str:
    """The mesh of `devices` devices that fits and is most like `wanted`. Data parallelism always fits."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    meshes = [
        dict(zip(AXES, (devices // math.prod(inner), *inner), strict=True))
        for inner in itertools.product(divisors, repeat=len(AXES) - 1)
        if devices % math.prod(inner) == 0
    ]

    def distance(sizes: Sizes) -> list[float]:
        return [abs(math.log(sizes[axis] / wanted[axis])) for axis in reversed(AXES)]

    return format_mesh(min(filter(fits, meshes), key=distance))
