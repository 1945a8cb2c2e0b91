"""Contestants take turns at the same steps, each in a process of its own."""

import contextlib
import json
import math
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

WARM_UP = 3


class Contestant:
    def __init__(self, name: str, command: list[Any], folder: Path) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, bufsize=1
            )

    def hear(self, key: str) -> Any:
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text()[-4000:]}")
        return json.loads(line)[key]

    def time(self, start: int, stop: int) -> float:
        print(json.dumps([start, stop]), file=self.process.stdin)
        return self.hear("seconds")


def race(
    commands: Mapping[str, list[Any]], folder: Path, *, rounds: int, steps_per_turn: int
) -> dict[str, list[float]]:
    """Each contestant's seconds in each round. First, all must agree on a loss, or on the tokens written."""
    with contextlib.ExitStack() as stack:
        contestants, proofs = [], []
        for name, (python, script, *options) in commands.items():
            command = [python, Path(__file__).with_name(script), folder, *options]
            contestants.append(contestant := Contestant(name, command, folder))
            stack.callback(contestant.process.kill)
            proofs.append(proof := contestant.hear("proof"))
            print(f"{name}: ready, with {str(proof)[:40]}", file=sys.stderr)
            if not (
                math.isclose(proof, proofs[0], rel_tol=1e-4) if type(proof) is float else proof == proofs[0]
            ):
                raise SystemExit(f"{name} is not doing the same work as meshloom.")
            contestant.time(0, WARM_UP)
        seconds = {name: [] for name in commands}
        for number in range(rounds):
            start = WARM_UP + number * steps_per_turn
            # Each round starts with the next contestant, so that none always follows the same one.
            first = number % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                seconds[contestant.name].append(contestant.time(start, start + steps_per_turn))
        return seconds
