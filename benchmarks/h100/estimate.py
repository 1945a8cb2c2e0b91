"""How long an H100 might take over a compiled program. The rates are assumed, and none has been measured.

Kernels run one after another. Each takes the longer of its arithmetic and its traffic with memory, and then a
launch. Collectives run one after another beside them, from where the compiler starts each to where it waits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo import Computation, Instruction, everything_in

# Fixed, so that estimates of different commits can be compared. Change them only for measured figures.
PEAK = 989e12
PRODUCT_RATE = 750e12
TF32_PRODUCT_RATE = PRODUCT_RATE / 2
FLOAT32_PRODUCT_RATE = 50e12
ATTENTION_RATE = 400e12  # Of the scores that a causal mask or a window leaves.
BANDWIDTH = 3e12
LAUNCH = 1e-6
LINK_RATE = 360e9
COLLECTIVE_LATENCY = 20e-6

KINDS = ("products", "attention", "loss", "update", "other", "waiting")
"""The third to the fifth are kernels with no product in them. The last is for collectives."""

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "after-all"}
_READS_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_PART = {"dynamic-update-slice": 1, "scatter": 2}  # With the number of the operand that is written.


class Span(NamedTuple):
    kind: str
    instruction: Instruction
    seconds: float


@dataclass
class Timeline:
    devices: int
    spans: list[Span] = field(default_factory=list)
    seconds: float = 0.0
    communication_bytes: int = 0
    _link_free: float = 0.0
    _arrivals: dict[Instruction, float] = field(default_factory=dict)

    def run(self, computation: Computation) -> None:
        for instruction in computation:
            if instruction.opcode == "while":
                (trips,) = instruction.integers("known_trip_count")
                for _ in range(trips):
                    self.run(instruction.called[0])
            elif instruction.opcode in ("call", "conditional"):
                self.run(max(instruction.called, key=len))
            elif instruction.opcode.endswith("-done"):
                self._wait(instruction.operands[0])
            elif collectives := _collectives_in(instruction):
                self._send(instruction, collectives)
            elif instruction.opcode not in _FREE:
                self._add(_kernel(instruction))

    def _send(self, start: Instruction, collectives: list[Instruction]) -> None:
        seconds = COLLECTIVE_LATENCY
        for collective in collectives:
            size = _whole_bytes(collective, self.devices)
            rounds = 2 if collective.opcode.startswith("all-reduce") else 1
            seconds += rounds * size * (1 - 1 / self.devices) / LINK_RATE
            self.communication_bytes += size
        self._link_free = max(self._link_free, self.seconds) + seconds
        self._arrivals[start] = self._link_free
        if not start.opcode.endswith("-start") or start.attribute("is_sync") == "true":
            self._wait(start)

    def _wait(self, start: Instruction) -> None:
        self._add(Span("waiting", start, max(self._arrivals.get(start, 0) - self.seconds, 0)))

    def _add(self, span: Span) -> None:
        self.spans.append(span)
        self.seconds += span.seconds


def _collectives_in(instruction: Instruction) -> list[Instruction]:
    return [each for each in everything_in((instruction,)) if each.opcode.startswith(_COLLECTIVES)]


def _whole_bytes(collective: Instruction, devices: int) -> int:
    """After it is gathered, or before it is scattered. All the devices are taken to have a part in it."""
    given = sum(operand.bytes for operand in collective.operands)
    return given * devices if collective.opcode.startswith("all-gather") else given


def _kernel(instruction: Instruction) -> Span:
    if "fmha" in (instruction.attribute("custom_call_target") or ""):
        kind = "attention"
        arithmetic = _attention_flops(instruction) / ATTENTION_RATE
    elif arithmetic := product_seconds(instruction):
        kind = "products"
    elif "vocabulary" in instruction.source or "loss" in instruction.source:
        kind = "loss"
    else:
        kind = "update" if "/update" in instruction.source else "other"
    return Span(kind, instruction, max(arithmetic, _traffic(instruction) / BANDWIDTH) + LAUNCH)


def _attention_flops(call: Instruction) -> float:
    """As if each row were one example. The backward pass has five products, where the forward has two."""
    rows, queries, heads, head = call.operands[0].shape
    keys = call.operands[1].shape[1]
    (window,) = call.integers("sliding_window_length")
    if "CAUSAL" in (call.attribute("mask_type") or ""):
        keys = min(keys / 2, window or math.inf)
    products = 5 if "Backward" in (call.attribute("custom_call_target") or "") else 2
    return 2 * products * rows * heads * queries * keys * head


def product_seconds(kernel: Instruction) -> float:
    return sum(map(_own_product_seconds, everything_in((kernel,))))


def _own_product_seconds(instruction: Instruction) -> float:
    if instruction.opcode == "dot":
        contracted = instruction.integers("lhs_contracting_dims")
    elif "cublas" in (instruction.attribute("custom_call_target") or ""):
        contracted = instruction.integers("lhs_contracting_dimensions")
    else:
        return 0
    left = instruction.operands[0].results[0]
    flops = 2 * math.prod(instruction.shape) * math.prod(left.shape[axis] for axis in contracted)
    if left.dtype != "f32":
        return flops / PRODUCT_RATE
    is_exact = "highest" in (instruction.attribute("operand_precision") or "").lower()
    return flops / (FLOAT32_PRODUCT_RATE if is_exact else TF32_PRODUCT_RATE)


def _traffic(instruction: Instruction) -> int:
    """Each operand is read once and each result written once, but for the parts that slices leave alone."""
    if instruction.opcode != "fusion":
        return instruction.bytes + sum(operand.bytes for operand in instruction.operands)
    (body,) = instruction.called
    parameters = [each for each in body if each.opcode == "parameter"]
    read = sum(min(each.bytes, sum(_bytes_read(each, body))) for each in parameters)
    updates = [each for each in body if each.opcode in _WRITES_PART and _is_in_place(each)]
    untouched = sum(max(each.bytes - each.operands[_WRITES_PART[each.opcode]].bytes, 0) for each in updates)
    return read + max(instruction.bytes - untouched, 0)


def _bytes_read(array: Instruction, body: Computation) -> Iterator[int]:
    """By each of its users."""
    for user in (each for each in body if array in each.operands):
        is_first = user.operands[0] is array
        if user.opcode == "bitcast" and user is not body[-1]:
            yield from _bytes_read(user, body)
        elif is_first and user.opcode in _READS_PART:
            yield user.bytes
        elif is_first and user.opcode == "scatter":
            yield user.operands[2].bytes
        elif not (is_first and user.opcode == "dynamic-update-slice"):
            yield array.bytes


def _is_in_place(update: Instruction) -> bool:
    target = update.operands[0]
    while target.opcode == "bitcast":
        target = target.operands[0]
    return target.opcode == "parameter"
