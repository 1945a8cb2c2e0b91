"""meshloom against its peers, which take turns on the same weights and examples.

make benchmark
"""

import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import tyro
from jobs import JOBS
from referee import WARM_UP, race

Name = Literal["pretrain", "sst2", "gpt2", "t5", "generate", "beams"]


@dataclass(frozen=True)
class Settings:
    jobs: tuple[Name, ...] = tuple(JOBS)
    peers: tuple[str, ...] = ()
    """Only these, of those that a job has."""
    rounds: int = 8
    steps_per_turn: int = 2
    data: Path = Path("../shared/data")
    peers_python: Path = Path(__file__).parents[1] / ".peers/bin/python"


def main(settings: Settings) -> None:
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # As the meshloom command sets it, for everyone.
    jax.config.update("jax_platforms", "cpu")  # An accelerator is for the contestants.
    rounds, steps = settings.rounds, settings.steps_per_turn
    print("| job | contestant | examples/s | meshloom's speed over it: median (range) |")
    print("| --- | --- | --- | --- |")
    for name in settings.jobs:
        with tempfile.TemporaryDirectory() as folder:
            work = JOBS[name](settings.data, Path(folder), WARM_UP + rounds * steps)
            commands = {"meshloom": [sys.executable, work.ours]}
            for peer in filter(work.peers.__contains__, settings.peers or work.peers):
                commands[peer] = [settings.peers_python, *work.peers[peer]]
            seconds = race(commands, Path(folder), rounds=rounds, steps_per_turn=steps)
        for contestant, times in seconds.items():
            ratios = [theirs / ours for theirs, ours in zip(times, seconds["meshloom"], strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            speed = work.batch * steps / statistics.median(times)
            print(
                f"| {name} | {contestant} | {speed:.2f} | {ratio * (contestant != 'meshloom')} |", flush=True
            )


main(tyro.cli(Settings, description=__doc__))
