"""What meshloom costs besides the arithmetic, on the jobs of the race.

python benchmarks/speed/overheads.py meshes    `pretrain` on four virtual devices against one
python benchmarks/speed/overheads.py input     the input pipeline alone, and how long the step waits for it
python benchmarks/speed/overheads.py start     from the command to its first step, beside the Trainer
"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from breakdown import breakdown
from jobs import JOBS, Training, count_tokens
from referee import PEERS_PYTHON, Contestant, wake_memory

from meshloom import Layout
from meshloom.jobs.task_job import TaskJob

DATA = Path("../shared/data")
TRAINING = {name: job for name, job in JOBS.items() if isinstance(job, Training)}


def meshes(batch: str = "32", rounds: int = 4) -> None:
    Layout(devices=4).open()
    jobs = {}
    trainers = {}
    runs = {}
    states = {}
    seconds = {}
    for mesh in ("data=1", "data=4", "fsdp=4", "tensor=4"):
        job = TRAINING["pretrain"].job(DATA, batch=int(batch), dtype="float32", mesh=mesh)
        state = job.initial_state()
        trainer = job.trainer()
        for step in range(rounds + 1):
            trainer.compile(state, trainer.feed([job.batches[step]]))
        jobs[mesh] = job
        trainers[mesh] = trainer
        runs[mesh] = trainer.steps(state, job.batches, until=rounds + 1)
    for _ in range(rounds + 1):
        for mesh, steps in runs.items():
            wake_memory()
            start = time.perf_counter()
            states[mesh] = jax.block_until_ready(next(steps).state)
            seconds.setdefault(mesh, []).append(time.perf_counter() - start)
    for mesh in list(runs)[1:]:
        kept = np.divide(seconds["data=1"], seconds[mesh])[1:]
        shares = breakdown(trainers[mesh], states[mesh], [trainers[mesh].feed([jobs[mesh].batches[0]])])
        print(f"{mesh}: {np.median(kept):.0%} of one device's speed ({kept.min():.0%} to {kept.max():.0%})")
        print("    " + ", ".join(f"{kind} {share:.0%}" for kind, share in shares.items()))


def input_pipeline(batch: int = 1024, steps: int = 12) -> None:
    for name, training in TRAINING.items():
        job = training.job(DATA, batch=batch, dtype="float32")
        trainer = job.trainer()
        numbers = range(min(steps, job.steps))
        start = time.perf_counter()
        jax.block_until_ready([trainer.feed([job.batches[step]]) for step in numbers])
        seconds = time.perf_counter() - start
        tokens = sum(count_tokens(job, step) for step in numbers)
        print(f"{name}: {tokens / seconds / 1e6:.1f} million tokens/s, in batches of {batch}", flush=True)
    job = TRAINING["sst2"].job(DATA, batch=32, dtype="float32")  # It has the shortest steps.
    print(f"sst2: the device waits for {waiting(job, steps):.2%} of the time")


def waiting(job: TaskJob, steps: int) -> float:
    """The share of a run in which the step before was done, and the next batch was not."""
    state = job.initial_state()
    trainer = job.trainer()
    ready = []
    done = []
    for step in range(steps):
        trainer.compile(state, trainer.feed([job.batches[step]]))
    on_devices = trainer._on_devices

    def timed(arrays: Any) -> Any:
        placed = on_devices(arrays)
        ready.append(time.perf_counter())
        return placed

    trainer._on_devices = timed
    start = time.perf_counter()
    for step in trainer.steps(state, job.batches, until=steps):
        jax.block_until_ready(step.state)
        done.append(time.perf_counter())
    return np.maximum(np.subtract(ready, [start, *done[:-1]]), 0).sum() / (done[-1] - start)


def start(*names: str) -> None:
    command = Path(sys.executable).with_name("meshloom")

    def seconds(*arguments: Any) -> float:
        began = time.perf_counter()
        subprocess.run([command, *arguments], check=True, capture_output=True)
        return time.perf_counter() - began

    print(f"--help: {np.median([seconds('--help') for _ in range(5)]):.2f} s")
    for name in names or ("pretrain", "sst2", "cola", "gpt2", "t5"):
        job = TRAINING[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            plan = {"steps": 1, "batch": job.batch, "dtype": "float32"}
            plan |= job.write(DATA, folder, **plan)
            (folder / "plan.json").write_text(json.dumps(plan))
            train = [command, "train", plan["recipe"], "--config", folder / "config.json"]
            first_step(train, folder / "warm-up")
            rounds = [(first_step(train, folder / str(n)), trainers_first_step(folder)) for n in range(2)]
        ours, theirs = np.mean(rounds, axis=0)
        print(
            f"{name}: the first step ends after {ours:.1f} s, and the Trainer's after {theirs:.1f}",
            flush=True,
        )


def trainers_first_step(folder: Path) -> float:
    """Its examples are tokenised already, as with a warm cache of `datasets`, which it need not import."""
    began = time.perf_counter()
    trainer = Contestant("Trainer", [PEERS_PYTHON, "stock_trainer.py"], folder)
    with trainer.process:
        proving = trainer.receive()["seconds"]
        trainer.ask(0, 1)
        seconds = time.perf_counter() - began - proving
        trainer.process.kill()
    return seconds


def first_step(command: list[Any], out: Path) -> float:
    began = time.time()
    log = out / "metrics.jsonl"
    with subprocess.Popen(
        [*command, "--out", out, "--stop-after", "1"], stderr=subprocess.DEVNULL
    ) as process:
        while not (log.exists() and log.read_text().endswith("\n")):
            if process.poll() is not None:
                raise SystemExit(f"{command} failed.")
            time.sleep(0.1)
        process.kill()
    return json.loads(log.read_text())["time"] - began


if __name__ == "__main__":
    logging.getLogger("meshloom").setLevel(logging.ERROR)
    {"meshes": meshes, "input": input_pipeline, "start": start}[sys.argv[1]](*sys.argv[2:])
