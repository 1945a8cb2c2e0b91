"""An estimate in words."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from estimate import KINDS, PEAK, Span, Timeline

from meshloom.mesh.collectives import collectives
from meshloom.planning.sketch import Sketch

_WORKSPACES = ("s8", "u8")


class Estimate(NamedTuple):
    timeline: Timeline
    flops: float
    """The model's, on one device, as a run counts them for `mfu`."""
    tokens: int
    """On one device."""
    memory: int

    @property
    def mfu(self) -> float:
        return self.flops / PEAK / self.timeline.seconds


def table(estimates: Mapping[tuple[str, str], Estimate]) -> str:
    """A row for each model and mesh."""
    heading = ["model", "mesh", "estimated MFU", "tokens/s", "ms", *KINDS, "GB sent", "GiB held"]
    rows = [heading, ["---"] * len(heading)]
    for names, estimate in estimates.items():
        timeline = estimate.timeline
        by_kind = [sum(span.seconds for span in timeline.spans if span.kind == kind) for kind in KINDS]
        row = [*names, f"{estimate.mfu:.1%}", f"{round(estimate.tokens / timeline.seconds, -3):,.0f}"]
        row += [f"{1e3 * seconds:.1f}" for seconds in (timeline.seconds, *by_kind)]
        row += [f"{timeline.communication_bytes / 1e9:.1f}", f"{estimate.memory / 2**30:.0f}"]
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def footprint(step: Sketch, program: Any) -> str:
    """What one device holds, and the arrays in its collectives, by kind and axis."""
    runs = Counter[tuple[str, str]]()
    sent = Counter[tuple[str, str]]()
    for each, times in collectives(program.as_text(), step.layout.sizes).items():
        key = (each.kind, "+".join(each.axes))
        runs[key] += times
        sent[key] += times * each.bytes
    rows = [
        f"| {kind} | {axes} | {runs[kind, axes]:,} | {size / 1e9:.1f} |"
        for (kind, axes), size in sent.most_common()
    ]
    memory = program.memory_analysis()
    state = memory.argument_size_in_bytes / 1e9
    temporary = memory.temp_size_in_bytes / 1e9
    held = f"{state + temporary:.1f} GB held ({state:.1f} of state)"
    totals = f"{held}, and {sent.total() / 1e9:.1f} GB in collectives."
    return "\n".join(["| collective | axis | times | GB |", "| --- | --- | --- | --- |", *rows, totals])


def largest_operations(timeline: Timeline, count: int) -> str:
    """Those that differ only in their layer count as one."""
    seconds: dict[str, float] = Counter()
    runs = Counter[str]()
    for span in timeline.spans:
        description = _describe(span)
        seconds[description] += span.seconds
        runs[description] += 1
    largest = sorted(seconds, key=lambda each: -seconds[each])[:count]
    return "\n".join(f"{1e3 * seconds[each]:7.2f} ms {runs[each]:4} x {each}" for each in largest)


def _describe(span: Span) -> str:
    instruction = span.instruction
    name = re.sub(r"_?\d*(\..*)?$", "", instruction.name)
    results = " ".join(str(array) for array in instruction.results[:3] if array.dtype not in _WORKSPACES)
    source = "/".join(instruction.source.split("/")[-2:])
    return f"{span.kind:10} {name} {results} {source}"
