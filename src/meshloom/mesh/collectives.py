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
    """Of the full array on one device: after it is gathered, or before it is scattered."""


def collectives(text: str, sizes: Sizes) -> Counter[Collective]:
    """The collectives in a program's HLO text, each with how often it runs, loops included."""
    bodies = {}
    entry = ""
    for match in re.finditer(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        bodies[match[2]] = match[3].splitlines()
        if match[1]:
            entry = match[2]
    found = Counter[Collective]()

    def visit(name: str, times: int) -> None:
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                found[_read(match, line, sizes)] += times
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            repeats = int(trip_count[1]) if trip_count else 1
            for _, callee, branches in _CALLED.findall(line):
                for called in re.findall(r"[\w.-]+", callee or branches):
                    visit(called, times * repeats)

    visit(entry, 1)
    return found


def _read(match: re.Match[str], line: str, sizes: Sizes) -> Collective:
    kind = match[2]
    arrays = _ARRAY.findall(match[1])
    if match[3] and kind != "all-reduce":  # These also return their operands first, and scalars last.
        arrays = [array for array in arrays if array[2]]
        arrays = arrays[len(arrays) // 2 :]
    size = 0
    for _, bits, shape in arrays:
        size += math.prod(_integers(shape)) * int(bits or 8) // 8
    groups = list(_groups(line, math.prod(sizes.values())))
    if kind == "reduce-scatter":
        size *= len(groups[0])
    coordinates = [np.unravel_index(group, tuple(sizes.values())) for group in groups]
    varies = np.any([np.ptp(each, axis=1) for each in coordinates], axis=0)
    axes = tuple(axis for axis, differs in zip(sizes, varies, strict=True) if differs)
    counts = Counter(f"{dtype}[{shape}]" for dtype, _, shape in arrays)
    shapes = " ".join(f"{count}x{shape}" if count > 1 else shape for shape, count in counts.items())
    return Collective(kind, axes, shapes, size)


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _groups(line: str, devices: int) -> Iterator[list[int]]:
    """The replica groups, as indices into the mesh's devices. XLA has three ways to write them."""

    def iota_grid(text: str) -> np.ndarray:
        """As in [4,2]T(1,0): all the devices in that shape, transposed."""
        shape, _, order = text.partition("T")
        if not order:
            return np.arange(devices)
        return np.arange(devices).reshape(_integers(shape)).transpose(_integers(order) or None)

    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        yield from map(_integers, listed[1].split("},"))
    elif iota := re.search(r"replica_groups=\[(\d+),\d+\]<=(\S+)", line):
        yield from iota_grid(iota[2]).reshape(int(iota[1]), -1).tolist()
    elif named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line):
        axes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        ids = named[2] or "[]"
        grid = iota_grid(ids) if ids.startswith("[") else np.array(_integers(ids))
        along = [list(axes).index(name) for name in dict.fromkeys(re.findall(r"'(\w+)'", named[3]))]
        grid = np.moveaxis(grid.reshape(tuple(axes.values())), along, range(-len(along), 0))
        yield from grid.reshape(-1, math.prod(grid.shape[-len(along) :])).tolist()
    else:
        yield list(range(devices))
