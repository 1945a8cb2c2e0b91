"""A compiled program's instructions, read from its text. They stand in the order in which they run."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{.*?\})")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple["Instruction", ...]
    called: tuple[tuple["Instruction", ...], ...]
    """A fusion's computation, a loop's body, or a conditional's branches. The last of each is its result."""
    text: str
    """From the operands on."""

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @functools.cached_property
    def source(self) -> str:
        """The scopes and the primitive in JAX that it came from."""
        return self.attribute("op_name") or ""

    def attribute(self, name: str) -> str | None:
        """Of the instruction, of its metadata, or of its back end's JSON. A list comes without brackets."""
        found = re.search(rf'\b{name}"?[=:] ?(?:"([^"]*)"|[{{\[]([^}}\]]*)|([\w.-]+))', self.text)
        return found and next(group for group in found.groups() if group is not None)

    def integers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.attribute(name) or "")]


Computation = tuple[Instruction, ...]


def parse(text: str) -> Computation:
    """The entry computation. The text has each computation before those that call it."""
    computations: dict[str, Computation] = {}
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = _parse_computation(body, computations)
        if is_entry:
            entry = computations[name]
    return entry


def everything_in(computation: Computation) -> Iterator[Instruction]:
    for instruction in computation:
        yield instruction
        for called in instruction.called:
            yield from everything_in(called)


def in_memory(computation: Computation) -> Iterator[Instruction]:
    """The instructions whose results are stored. Those inside a fusion are not."""
    for instruction in computation:
        yield instruction
        if instruction.opcode != "fusion":
            for called in instruction.called:
                yield from in_memory(called)


def _parse_computation(body: str, earlier: dict[str, Computation]) -> Computation:
    instructions: dict[str, Instruction] = {}
    for match in filter(None, map(_INSTRUCTION.match, body.splitlines())):
        name, results, opcode, operands, attributes = match.groups()
        arrays = [Array(dtype, _integers(shape)) for dtype, shape in _ARRAY.findall(results)]
        called = _NAME.findall(" ".join(_CALLED.findall(attributes)))
        instructions[name] = Instruction(
            name=name,
            opcode=opcode,
            results=tuple(arrays),
            operands=tuple(instructions[each] for each in _NAME.findall(operands)),
            called=tuple(earlier[each] for each in called),
            text=f"({operands}){attributes}",
        )
    return tuple(instructions.values())


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(",") if number)
