"""Time to a held-out loss on WikiText-2 from scratch: Qwen3's shape with Muon, against GPT-2's with AdamW.

python benchmarks/time_to_loss.py sweep baseline     the final held-out loss at each rate; likewise ours
python benchmarks/time_to_loss.py race               both at their best rates, timed in turns

The two have the same size, tokenizer, batches and form of schedule. Each schedule is complete, so ours, which
is to arrive sooner, is shorter. The race has another seed than the sweeps, so a lucky rate gains nothing.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

from meshloom import recipes
from meshloom.jobs.task_job import task_job
from meshloom.runs.evaluations import Evaluations

DATA = Path(__file__).parents[2] / "shared/data/wikitext-2"
TURNS = 10
COMMON = {
    "model.layers": 4,
    "model.heads": 2,
    "model.positions": 128,
    "model.dropout": 0.0,  # In a single epoch it would only slow the baseline.
    "data.vocab_size": 2048,
    "optimizer.warmup": 0.1,
    "eval.max_examples": 256,
}


class Recipe(NamedTuple):
    size: str
    optimizer: str
    settings: dict[str, Any]
    steps: int
    rates: tuple[float, float, float]
    """Of the sweep, with the best in the middle."""


RECIPES = {
    "baseline": Recipe("tiny", "adamw", {}, steps=200, rates=(7.5e-4, 1.5e-3, 3e-3)),
    "ours": Recipe(
        "qwen3-tiny", "muon", {"model.kv_heads": 1, "model.mlp": 400}, steps=100, rates=(8e-3, 16e-3, 32e-3)
    ),
}


class Run:
    """A compiled run, with a clock that counts only its steps and the making of their batches."""

    def __init__(self, recipe: Recipe, *, rate: float, data: Path, seed: int) -> None:
        config = recipes.lm(
            size=recipe.size,
            optimizer=recipe.optimizer,
            lr=rate,
            steps=recipe.steps,
            data=data / "wiki.test.raw.gz",  # The larger of the two splits at hand.
            eval_data=data / "wiki.valid.raw.gz",
            length=128,
            batch=16,
            seed=seed,
            set=COMMON | recipe.settings,
        )
        job = task_job(config)
        self.state = job.initial_state()
        self.weights = sum(x.size for x in jax.tree.leaves(self.state.model))
        self.steps = job.steps
        self.done = 0
        self.seconds = 0.0
        trainer = job.trainer()
        for batch in job.usual_batches():
            trainer.compile(self.state, trainer.feed([batch]))
        self._steps = trainer.steps(self.state, job.batches, until=job.steps)
        self._evaluations = Evaluations(job, None)

    def train(self, *, until: int) -> None:
        start = time.perf_counter()
        for _ in range(self.done, until):
            self.state = next(self._steps).state
        jax.block_until_ready(self.state)
        self.seconds += time.perf_counter() - start
        self.done = until

    def held_out_loss(self) -> float:
        (scores,) = self._evaluations.scores(self.state.model).values()
        return float(scores["loss"])


def sweep(recipe: Recipe, rates: list[float], *, data: Path) -> None:
    losses = {}
    for rate in rates:
        run = Run(recipe, rate=rate, data=data, seed=0)
        run.train(until=run.steps)
        losses[rate] = run.held_out_loss()
        print(f"{run.weights:,} weights, {run.steps} steps, rate {rate:g}: {losses[rate]:.4f}", flush=True)
    if len(rates) > 1 and min(rates, key=losses.__getitem__) in (min(rates), max(rates)):
        print("The best rate lies at the sweep's edge. Widen it.")


def race(baseline: Run, ours: Run) -> None:
    curve = []
    for turn in range(1, TURNS + 1):
        for run in (baseline, ours) if turn % 2 else (ours, baseline):
            run.train(until=run.steps * turn // TURNS)
        curve.append((ours.done, ours.seconds, ours.held_out_loss()))
    target = baseline.held_out_loss()
    print(f"baseline, {baseline.weights:,} weights")
    print(f"  step {baseline.done}: {target:.4f} after {baseline.seconds:.1f} s")
    print(f"ours, {ours.weights:,} weights")
    for step, seconds, loss in curve:
        print(f"  step {step}: {loss:.4f} after {seconds:.1f} s")
    arrivals = [seconds for _, seconds, loss in curve if loss <= target]
    if arrivals:
        print(f"Ours reaches the baseline's loss in {arrivals[0] / baseline.seconds:.2f} of its time.")
    else:
        print("Ours does not reach the baseline's loss. Give it more steps.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA)
    commands = parser.add_subparsers(dest="command", required=True)
    sweeping = commands.add_parser("sweep")
    sweeping.add_argument("recipe", choices=RECIPES)
    sweeping.add_argument("--rates", type=float, nargs="+")
    sweeping.add_argument("--steps", type=int)
    racing = commands.add_parser("race")
    racing.add_argument("--seed", type=int, default=1)
    for name, recipe in RECIPES.items():
        racing.add_argument(f"--{name}-rate", type=float, default=recipe.rates[1])
        racing.add_argument(f"--{name}-steps", type=int, default=recipe.steps)
    flags = parser.parse_args()

    def racer(name: str) -> Run:
        recipe = RECIPES[name]._replace(steps=getattr(flags, f"{name}_steps"))
        return Run(recipe, rate=getattr(flags, f"{name}_rate"), data=flags.data, seed=flags.seed)

    if flags.command == "race":
        race(racer("baseline"), racer("ours"))
    else:
        recipe = RECIPES[flags.recipe]
        recipe = recipe._replace(steps=flags.steps or recipe.steps)
        sweep(recipe, flags.rates or list(recipe.rates), data=flags.data)


if __name__ == "__main__":
    main()
