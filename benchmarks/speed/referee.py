"""Contestants take turns at the same steps, each in a process of its own."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

WARM_UP = 2
PEERS_PYTHON = Path(__file__).parents[1] / ".peers/bin/python"
_CACHES = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")  # Empty, so that every start is cold.


class Contestant:
    def __init__(self, name: str, command: Sequence[Any], folder: Path) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        python, script, *options = command
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, Path(__file__).with_name(script), folder, *options],
                env=os.environ | {cache: str(folder / cache) for cache in _CACHES},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )

    def receive(self) -> dict[str, Any]:
        line = self.process.stdout.readline()
        if not line and self.process.wait() == -signal.SIGKILL:
            raise SystemExit(f"{self.name} was killed, as when memory runs out. Race fewer --peers at once.")
        if not line:
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text()[-4000:]}")
        return json.loads(line)

    def ask(self, *steps: int) -> dict[str, Any]:
        """To do the steps from one number to another, or without any, to finish."""
        with contextlib.suppress(BrokenPipeError):  # `receive` says why.
            print(json.dumps(steps), file=self.process.stdin)
        return self.receive()


def race(
    commands: Mapping[str, Sequence[Any]], folder: Path, *, rounds: int, steps: int, tolerance: float
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Each contestant's figures, and the machine's. First, all must agree on a loss, or on the texts."""
    with contextlib.ExitStack() as stack:

        def start(name: str, command: Sequence[Any]) -> Contestant:
            contestant = Contestant(name, command, folder)
            stack.callback(contestant.process.kill)
            return contestant

        peak = start("peak", [sys.executable, "peak.py"])
        machine = peak.receive() | {"flops_per_second": []}
        contestants = []
        figures = {}
        for name, command in commands.items():
            began = time.perf_counter()
            contestant = start(name, command)
            contestants.append(contestant)
            proof = contestant.receive()
            if proof["on_gpu"] != machine["on_gpu"]:
                raise SystemExit(f"Only one of JAX and {name} finds the GPU. Install both with CUDA.")
            contestant.ask(0, 1)
            first_step = time.perf_counter() - began - proof["seconds"]
            figures[name] = {"proof": proof["proof"], "first_step_seconds": first_step, "seconds": []}
            print(f"{name}: ready, with {str(proof['proof'])[:40]}", file=sys.stderr)
            expected = figures[contestants[0].name]["proof"]
            if proof["proof"] is not None and not agree(proof["proof"], expected, tolerance):
                raise SystemExit(f"{name} is not doing the same work as {contestants[0].name}.")
            contestant.ask(1, WARM_UP)
        for number in range(rounds):
            machine["flops_per_second"].append(peak.ask(0, 1)["flops_per_second"])
            # Each round starts with the next contestant, so that none always follows the same one.
            first = number % len(contestants)
            step = WARM_UP + number * steps
            for contestant in contestants[first:] + contestants[:first]:
                wake_memory()
                figures[contestant.name]["seconds"].append(contestant.ask(step, step + steps)["seconds"])
        return {each.name: figures[each.name] | each.ask() for each in contestants}, machine


def wake_memory(size: int = 3 << 29) -> None:
    """A virtual machine may give idle memory back to its host within seconds, and take a second to get each
    gigabyte again. An unbroken run never pays that, so a contestant that has waited for its turn should not.
    """
    np.empty(size, np.uint8)[::4096] = 1


def agree(found: Any, expected: Any, tolerance: float) -> bool:
    return math.isclose(found, expected, rel_tol=tolerance) if type(found) is float else found == expected
