"""BERT pretraining against its peers, which take turns on the same weights, examples and masks.

make benchmark
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from meshloom.data.packing import one_per_row
from meshloom.pretrained import bert
from meshloom.recipes import bert_pretrain
from meshloom.runs.job import Job

HERE = Path(__file__).parent
WARM_UP = 3
PEERS = {
    "Trainer": ["stock_trainer.py"],
    "tuned": ["tuned_torch.py"],
    "tuned, packed": ["tuned_torch.py", "packed"],
    "tuned, compiled": ["tuned_torch.py", "compiled"],
    "tuned, packed, compiled": ["tuned_torch.py", "packed", "compiled"],
}


@dataclass(frozen=True)
class Settings:
    peers_python: Path = HERE.parent / ".peers/bin/python"
    data: str = "../shared/data/wikitext-2/wiki.valid.raw.gz"
    tokenizer: str = "google-bert/bert-base-uncased"
    size: str = "small"
    length: int = 128
    batch: int = 32
    dropout: float = 0.1
    attention_dropout: float = 0.1
    rounds: int = 8
    steps_per_turn: int = 3
    peers: tuple[str, ...] = field(default=tuple(PEERS))


class Contestant:
    def __init__(self, name: str, command: list[Any], folder: Path) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, bufsize=1
            )

    def hear(self, key: str) -> float:
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text()[-4000:]}")
        return json.loads(line)[key]

    def time(self, start: int, stop: int) -> float:
        print(json.dumps([start, stop]), file=self.process.stdin)
        return self.hear("seconds")


def lay_out_work(settings: Settings, folder: Path) -> None:
    """Write the first weights and every step's examples, for the peers to read."""
    jax.config.update("jax_platforms", "cpu")  # An accelerator is for the contestants.
    steps = WARM_UP + settings.rounds * settings.steps_per_turn
    config = bert_pretrain(
        size=settings.size,
        data=settings.data,
        tokenizer=settings.tokenizer,
        length=settings.length,
        batch=settings.batch,
        dtype="float32",
        devices=1,
        set={
            "model.dropout": settings.dropout,
            "model.attention_dropout": settings.attention_dropout,
            "optimizer.schedule": "constant",
            "optimizer.warmup": 0,
        },
    )
    job = Job(config)
    plan = {"steps": steps, "batch": settings.batch, "optimizer": asdict(job.config.optimizer)}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "config.json").write_text(json.dumps(job.description()))
    tensors = bert.to_tensors(job.initial_state().model, job.layout.fetch)
    bert.export(tensors, job.config.model, job.tokenizer, folder / "model")
    examples = job.batches.examples
    for step in range(steps):
        picks, packed = job.batches.plan(step)
        np.savez(folder / f"examples-{step}.npz", **asdict(examples.read(picks)))
        for name, packing in {"packed": packed, "padded": one_per_row(examples.sizes(picks.index))}.items():
            np.savez(folder / f"{name}-{step}.npz", **examples.lay_out(picks, packing, packing.rows))


def race(settings: Settings, folder: Path) -> dict[str, list[float]]:
    """Each contestant's seconds in each round."""
    commands = {"meshloom": [sys.executable, "ours.py"]}
    commands |= {name: [settings.peers_python, *PEERS[name]] for name in settings.peers}
    with contextlib.ExitStack() as stack:
        contestants, losses = [], {}
        for name, (python, script, *options) in commands.items():
            contestants.append(
                contestant := Contestant(name, [python, HERE / script, folder, *options], folder)
            )
            stack.callback(contestant.process.kill)
            losses[name] = contestant.hear("loss")
            print(f"{name}: first loss {losses[name]:.6f}, with dropout off", file=sys.stderr)
            if not math.isclose(losses[name], losses["meshloom"], rel_tol=1e-4):
                raise SystemExit(f"{name} is not doing the same work as meshloom.")
            contestant.time(0, WARM_UP)
        seconds = {name: [] for name in commands}
        for number in range(settings.rounds):
            start = WARM_UP + number * settings.steps_per_turn
            # Each round starts with the next contestant, so that none always follows the same one.
            first = number % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                seconds[contestant.name].append(contestant.time(start, start + settings.steps_per_turn))
        return seconds


def main(settings: Settings) -> None:
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # As the meshloom command sets it, for everyone.
    with tempfile.TemporaryDirectory() as folder:
        lay_out_work(settings, Path(folder))
        seconds = race(settings, Path(folder))
    print("| trainer | examples/s | meshloom's speed over it: median (range) |\n| --- | --- | --- |")
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds["meshloom"], strict=True)]
        speed = settings.batch * settings.steps_per_turn / statistics.median(times)
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {speed:.1f} | {'' if name == 'meshloom' else ratio} |")


main(tyro.cli(Settings, description=__doc__))
