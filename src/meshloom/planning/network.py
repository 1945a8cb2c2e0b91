"""How long a collective takes on the links of some hardware."""

import math
from typing import NamedTuple

from meshloom.mesh.axes import Sizes
from meshloom.planning.hardware import Hardware

_LATENCY = 5e-6  # Of each round of a collective.


class Transfer(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    bytes: float
    times: float


def transfer_seconds(transfer: Transfer, sizes: Sizes, hardware: Hardware) -> float:
    chip = hardware.chip
    devices = math.prod(sizes[axis] for axis in transfer.axes)
    if "data" in transfer.axes and hardware.slices > 1:
        # A slice's chips work among themselves first, and each then takes only its share across.
        in_slice = devices // hardware.slices
        share = transfer._replace(bytes=transfer.bytes / in_slice)
        across = _ring_seconds(share, hardware.slices, chip.network)
        return _ring_seconds(transfer, in_slice, chip.link) + across
    axes = list(sizes)
    outermost = min(axes.index(axis) for axis in transfer.axes if sizes[axis] > 1)
    spanned = math.prod(sizes[axis] for axis in axes[outermost:])
    link = chip.link if spanned <= chip.group else chip.network
    if transfer.kind == "collective-permute":
        return transfer.times * (transfer.bytes / link + _LATENCY)
    return _ring_seconds(transfer, devices, link)


def _ring_seconds(transfer: Transfer, devices: int, link: float) -> float:
    """Rings of n devices pass on (n - 1) / n of the whole, and an all-reduce does that twice."""
    rounds = 2 if transfer.kind == "all-reduce" else 1
    each_round = transfer.bytes * (1 - 1 / devices) / link + _LATENCY * math.log2(devices)
    return transfer.times * rounds * each_round
