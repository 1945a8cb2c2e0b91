"""Where a training step's time goes on the CPU, from JAX's profiler and the compiled program's names."""

import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from meshloom.training.loop import Trainer
from meshloom.training.state import State

KINDS = ("products with weights", "attention", "update", "collectives", "copies", "the rest")


def breakdown(trainer: Trainer, state: State, feeds: Sequence[Any]) -> dict[str, float]:
    """Each kind's share of these steps."""
    if jax.default_backend() != "cpu":
        return {}
    times = Counter[str]()
    for feed in feeds:
        program = trainer.compile(state, feed)
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                state, _ = jax.block_until_ready(program(state, feed))
            trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        kinds = dict(_kinds(program.as_text()))
        for name, time in _running(trace):
            times[kinds.get(name, "the rest")] += time
    return {kind: times[kind] / times.total() for kind in KINDS if times[kind]}


@dataclass
class _Span:
    start: float
    end: float
    name: str


def _kinds(program: str) -> Iterator[tuple[str, str]]:
    bodies = dict(re.findall(r"^(%[\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    for name, line in re.findall(r"^\s+(?:ROOT )?%([\w.-]+) = (.*)", program, re.MULTILINE):
        called = re.search(r"calls=(%[\w.-]+)", line)
        text = line + (bodies[called[1]] if called else "")
        scope = "".join(re.findall(r'op_name="(.*?)"', line) or re.findall(r'op_name="(.*?)"', text)[-1:])
        if re.search(r" (all-\w+|all-to-all|reduce-scatter|collective-permute)\(", line):
            yield name, "collectives"
        elif "attention" in scope:
            yield name, "attention"
        elif " dot(" in text:
            yield name, "products with weights"
        elif "/update/" in scope:
            yield name, "update"
        elif re.search("copy|slice|concatenate|transpose", name):
            yield name, "copies"


def _running(trace: jax.profiler.ProfileData) -> Iterator[tuple[str, float]]:
    """Stretches of time, each given to the operation that started last.

    One that is spread over threads is marked at its end, which may be only after the next has run.
    """
    events = sorted(
        (event.start_ns, event.end_ns, event.name)
        for plane in trace.planes
        for line in plane.lines
        for event in line.events
        if event.name.startswith("end: ") or "hlo_op" in dict(event.stats)
    )
    spans: list[_Span] = []
    latest: dict[str, _Span] = {}
    for start, end, name in events:
        if name.startswith("end: "):
            if ended := latest.get(name.removeprefix("end: ")):
                ended.end = max(ended.end, end)
        elif not name.startswith(("while", "call", "cond")):
            latest[name] = _Span(start, end, name)
            spans.append(latest[name])
    waiting = spans[::-1]
    active: list[_Span] = []
    for now, then in itertools.pairwise(sorted({time for span in spans for time in (span.start, span.end)})):
        while waiting and waiting[-1].start <= now:
            active.append(waiting.pop())
        active = [span for span in active if span.end > now]
        if active:
            yield active[-1].name, then - now
