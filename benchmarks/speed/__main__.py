"""meshloom against its peers, which take turns on the same weights and examples.

make benchmark
"""

import json
import logging
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax
import table
import tyro
from jobs import DENSE, HAS_GPU, JOBS, Training
from referee import PEERS_PYTHON, WARM_UP, race

from meshloom.mesh.tuning import cpu_has_bfloat16

Dtype = Literal["float32", "bfloat16"]
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
PROFILED_STEPS = 2


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    """A job of each family, at half the batch, for three rounds, and without torch.compile."""
    jobs: tuple[Literal[tuple(JOBS)], ...] = tuple(JOBS)
    peers: tuple[Literal[tuple({peer: None for job in JOBS.values() for peer in job.peers})], ...] = ()
    """Only these, of those that a job has."""
    dtypes: tuple[Dtype, ...] = ()
    """By default float32, and also bfloat16 with a GPU or a processor that has it."""
    rounds: int = 7
    scale: float = 8 if HAS_GPU else 1
    """Multiplies every batch."""
    steps_per_turn: int = 10 if HAS_GPU else 1
    profile: bool = False
    """Also show where meshloom's time goes, on a CPU."""
    json: Path | None = None
    """Write every figure here too, after each job."""
    data: Path = Path("../shared/data")
    peers_python: Path = PEERS_PYTHON


def main(settings: Settings) -> None:
    logging.getLogger("meshloom").setLevel(logging.ERROR)
    if settings.quick:
        settings = replace(
            settings,
            jobs=("pretrain", "gpt2", "t5", "generate"),
            peers=("Trainer", "tuned", "generate"),
            rounds=3,
            scale=settings.scale / 2,
        )
    has_bfloat16 = HAS_GPU or cpu_has_bfloat16()
    default_dtypes = ("float32", "bfloat16") if has_bfloat16 else ("float32",)
    os.environ |= {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # As the meshloom command sets it, for everyone.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The contestants share a GPU.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }
    jax.config.update("jax_platforms", "cpu")  # An accelerator is for the contestants.
    rows = []
    for dtype in settings.dtypes or default_dtypes:
        for name in settings.jobs:
            # In bfloat16, two ways of rounding generate different texts, so the work could not be compared.
            if dtype == "float32" or isinstance(JOBS[name], Training):
                rows += measure(name, dtype, settings)
            if settings.json:
                settings.json.write_text(json.dumps(rows, indent=1))
    print(table.speeds(rows))
    if references := table.references(rows):
        print(f"\n{references}")
    print(f"\n{table.means(rows)}")
    peak = statistics.median(
        x for row in rows if row["dtype"] == rows[0]["dtype"] for x in row["flops_per_second"]
    )
    print(f"\nOn {rows[0]['device']}, whose median peak in {rows[0]['dtype']} was {peak / 1e9:,.0f} GFLOP/s.")
    if settings.profile:
        print(f"\n{table.profiles(rows)}")


def measure(name: str, dtype: Dtype, settings: Settings) -> list[table.Row]:
    print(f"{name}, in {dtype}", file=sys.stderr)
    job = JOBS[name]
    steps = settings.steps_per_turn
    plan = {
        "steps": WARM_UP + settings.rounds * steps,
        "batch": max(round(job.batch * settings.scale), 1),
        "dtype": dtype,
    }
    commands = {table.OURS: [sys.executable, job.script]}
    for peer in settings.peers or job.peers:
        if peer in job.peers:
            python = sys.executable if peer == DENSE else settings.peers_python
            commands[peer] = [python, *job.peers[peer]]
    with tempfile.TemporaryDirectory() as folder:
        plan |= job.write(settings.data, Path(folder), **plan)
        plan["profiled"] = PROFILED_STEPS if settings.profile else 0
        Path(folder, "plan.json").write_text(json.dumps(plan))
        figures, machine = race(
            commands, Path(folder), rounds=settings.rounds, steps=steps, tolerance=TOLERANCES[dtype]
        )
    return table.rows_of(name, plan, figures, machine)


main(tyro.cli(Settings, description=__doc__))
