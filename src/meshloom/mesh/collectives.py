"""The communication in a compiled program, read from its text."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshloom.mesh.axes import Sizes

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(-start)?\(")
_CALLED = re.compile(
    r"(body|calls|to_apply|true_computation|false_computation)=%?([\w.-]+)|branch_computations={(.*?)}"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    shapes: str
    bytes: int
    """Of the whole on one device: after it is gathered, or before it is scattered."""


def collectives(text: str, sizes: Sizes) -> Counter[Collective]:
    """Each with how often it runs, its loops counted."""
    bodies = {}
    entry = ""
    for match in re.finditer(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        bodies[match[2]] = match[3].splitlines()
        entry = match[2] if match[1] else entry
    found = Counter[Collective]()

    def visit(name: str, times: int) -> None:
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                found[_read(match, line, sizes)] += times
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for _, one, several in _CALLED.findall(line):
                for called in re.findall(r"[\w.-]+", one or several):
                    visit(called, times * int(trips[1] if trips else 1))

    visit(entry, 1)
    return found


def _read(match: re.Match[str], line: str, sizes: Sizes) -> Collective:
    kind = match[2]
    arrays = _ARRAY.findall(match[1])
    if match[3] and kind != "all-reduce":  # These also return their operands first, and scalars last.
        arrays = [array for array in arrays if array[2]]
        arrays = arrays[len(arrays) // 2 :]
    size = sum(
        math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8 for _, bits, shape in arrays
    )
    groups = list(_groups(line, math.prod(sizes.values())))
    varies = np.any(
        [np.ptp(np.unravel_index(group, tuple(sizes.values())), axis=1) for group in groups], axis=0
    )
    shapes = Counter(f"{dtype}[{shape}]" for dtype, _, shape in arrays)
    return Collective(
        kind,
        tuple(axis for axis, differs in zip(sizes, varies, strict=True) if differs),
        " ".join(f"{count}x" * (count > 1) + shape for shape, count in shapes.items()),
        size * (len(groups[0]) if kind == "reduce-scatter" else 1),
    )


def _groups(line: str, devices: int) -> Iterator[list[int]]:
    """The devices that work together, by their places in the mesh. XLA has three ways to write them."""

    def numbers(text: str | None) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text or "")]

    def counted(text: str) -> np.ndarray:
        """As in [4,2]T(1,0): all the devices in that shape, transposed."""
        shape, _, order = text.partition("T")
        return (
            np.arange(devices).reshape(numbers(shape)).transpose(numbers(order) or None)
            if order
            else np.arange(devices)
        )

    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        yield from map(numbers, listed[1].split("},"))
    elif iota := re.search(r"replica_groups=\[(\d+),\d+\]<=(\S+)", line):
        yield from counted(iota[2]).reshape(int(iota[1]), -1).tolist()
    elif named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line):
        axes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        ids = named[2] or "[]"
        grid = counted(ids) if ids.startswith("[") else np.array(numbers(ids))
        along = [list(axes).index(name) for name in dict.fromkeys(re.findall(r"'(\w+)'", named[3]))]
        grid = np.moveaxis(grid.reshape(tuple(axes.values())), along, range(-len(along), 0))
        yield from grid.reshape(-1, math.prod(grid.shape[-len(along) :])).tolist()
    else:
        yield list(range(devices))
