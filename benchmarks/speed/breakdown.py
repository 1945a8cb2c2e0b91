"""Where the time of a step or a call goes on the CPU, from JAX's profiler and the programs' names."""

import itertools
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
        (state, _), trace = _traced(program, state, feed)
        kinds = dict(_kinds(program.as_text()))
        for name, nanoseconds in _running(trace):
            times[kinds.get(name, "the rest")] += nanoseconds
    return _shares(times)


def breakdown_of_call(call: Callable[..., Any], *arguments: Any) -> dict[str, float]:
    """The same for a call that runs any programs, with the host's work in "the rest".

    Two programs may give one name to operations of different kinds, so this is rougher.
    """
    if jax.default_backend() != "cpu":
        return {}

    def timed() -> int:
        start = time.perf_counter_ns()
        call(*arguments)
        return time.perf_counter_ns() - start

    total, trace = _traced(timed)
    kinds: dict[str, str] = {}
    for program in jax.devices()[0].client.live_executables():
        kinds.update(_kinds(program.get_hlo_text()))
    times = Counter[str]()
    for name, nanoseconds in _running(trace):
        times[kinds.get(name, "the rest")] += nanoseconds
    times["the rest"] += total - times.total()
    return _shares(times)


def _traced(call: Callable[..., Any], *arguments: Any) -> tuple[Any, jax.profiler.ProfileData]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            result = jax.block_until_ready(call(*arguments))
        return result, jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))


def _shares(times: Counter[str]) -> dict[str, float]:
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
    for now, then in itertools.pairwise(sorted({edge for span in spans for edge in (span.start, span.end)})):
        while waiting and waiting[-1].start <= now:
            active.append(waiting.pop())
        active = [span for span in active if span.end > now]
        if active:
            yield active[-1].name, then - now
