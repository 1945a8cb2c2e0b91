"""How long a save holds up training, against a synchronous save of the same state.

.venv/bin/python benchmarks/saving.py
"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import tyro

import meshloom as ml
from meshloom.config.sections import CheckpointConfig
from meshloom.mesh.param import named_arrays
from meshloom.models.config import Head
from meshloom.models.families.bert import SIZES
from meshloom.rundir.checkpoints import Checkpoints, Record
from meshloom.runs.saver import Saver
from meshloom.training.optimizers import OptimizerConfig, make_optimizer


def main(size: str = "base", rounds: int = 5, folder: Path | None = None) -> None:
    """`folder` picks the disk."""
    config = replace(SIZES[size], vocab=30_522)
    make_model = functools.partial(config.build, head=Head("pretraining"))
    state = ml.init(make_model, make_optimizer(OptimizerConfig(), steps=1))
    # Stands in for the next step. It takes over the state's memory, so any copy that forces is timed.
    touch = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)

    def until_next_step_ends(save: Callable[[], None]) -> float:
        nonlocal state
        start = time.perf_counter()
        save()
        state = jax.block_until_ready(touch(state))
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir=folder) as name:
        saver = Saver(
            Checkpoints(Path(name, "ours")), CheckpointConfig(keep=1), scratch=Path(name), deadline=600
        )

        def in_background() -> None:
            saver.save(
                state, Record(step=int(state.step), time=time.time(), processes=1, metrics={}, scores={})
            )

        def synchronous() -> None:
            in_background()
            saver.wait()

        def stock_orbax() -> None:
            ocp.PyTreeCheckpointer().save(Path(name, "orbax").absolute(), named_arrays(state), force=True)

        until_next_step_ends(saver.wait)
        print(f"the first save, which compiles and finds memory: {until_next_step_ends(in_background):.2f} s")
        saver.wait()
        until_next_step_ends(synchronous)
        seconds = {save: [] for save in (in_background, synchronous, stock_orbax)}
        for _ in range(rounds):
            for save, times in seconds.items():
                no_save = until_next_step_ends(saver.wait)
                times.append(until_next_step_ends(save) - no_save)
                saver.wait()

    print(f"{sum(x.nbytes for x in jax.tree.leaves(state)) / 1e9:.2f} GB of weights and optimizer state")
    for save, times in seconds.items():
        shares = [ours / theirs for ours, theirs in zip(seconds[in_background], times, strict=True)]
        share = f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        print(f"{save.__name__}: {statistics.median(times):.2f} s; background over this: {share}")


tyro.cli(main)
