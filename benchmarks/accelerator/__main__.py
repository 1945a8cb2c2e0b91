"""meshloom against compiled PyTorch on one GPU, with random weights and synthetic tokens.

It needs no network, and meshloom need not be installed: python benchmarks/accelerator
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from referee import OURS, PEER, Failure, Side
from results import Row, disagreement, summarise, table
from workloads import TINY, WORKLOADS

WARM_UP = 3
PROFILED_STEPS = 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/accelerator", description=__doc__)
    add = parser.add_argument
    with_peer = [name for name, workload in WORKLOADS.items() if workload.has_peer]
    add("--models", nargs="+", choices=WORKLOADS, default=with_peer)
    add("--json", type=Path, metavar="FILE", help="write every figure here too, as it comes")
    add("--rounds", type=positive, default=5)
    add("--steps", type=positive, default=15, help="in each turn")
    add("--batch", type=positive, help="in place of each model's own")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an `execution.` setting of meshloom")
    add("--profile", action="store_true", help="put each kernel's time in a step into the JSON")
    add("--apart", action="store_true", help="run one side after the other, each with the whole card")
    add("--tiny", action="store_true", help="check the benchmark itself, with tiny models on the CPU")
    add("--peer-attention", choices=("cudnn", "flash"), default="cudnn", help="PyTorch's kernel")
    add("--peer-compile", choices=("blocks", "model"), default="blocks", help="the model takes minutes")
    add("--peer-python", default=sys.executable, metavar="PATH", help="one that has PyTorch")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main(options: argparse.Namespace) -> int:
    rows: list[Row] = []

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps([summarise(row) for row in rows], indent=1))

    save()  # A path that cannot be written is found at once.
    for name in options.models:
        rows.append(row := make_plan(name, options))
        # Time on a GPU is scarce, so one model's failure does not cost the others' figures.
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "plan.json").write_text(json.dumps(row))
                sides = [OURS, PEER] if row["has_peer"] else [OURS]
                for names in [[side] for side in sides] if options.apart else [sides]:
                    race(names, row, Path(folder), options)
                    save()
            row["error"] = disagreement(row)
        except Failure as failure:
            row["error"] = str(failure)
        save()
        print(f"{name}: {row['error'] or 'done'}", file=sys.stderr)
    print(table([summarise(row) for row in rows]))
    return int(any(row["error"] for row in rows))


def make_plan(name: str, options: argparse.Namespace) -> Row:
    plan: dict[str, Any] = {"model": name, **asdict(WORKLOADS[name])}
    if options.tiny:
        plan |= TINY | {"settings": plan["settings"] | TINY["settings"]}
    if options.batch:
        plan |= {"batch": options.batch, "mark": None}
    profiled_steps = PROFILED_STEPS if options.profile else 0
    return plan | {
        "dtype": options.dtype,
        "tiny": options.tiny,
        "warm_up": WARM_UP,
        "steps_per_turn": options.steps,
        "profiled_steps": profiled_steps,
        "steps": WARM_UP + options.rounds * options.steps + profiled_steps,
        "set": options.set,
        "peer_attention": "flash" if options.tiny else options.peer_attention,  # The CPU has only that.
        "peer_compile": options.peer_compile,
    }


def race(names: list[str], row: Row, folder: Path, options: argparse.Namespace) -> None:
    """The sides start one after the other, since each tunes its kernels by timing them."""
    sides = []
    try:
        for name in names:
            python = options.peer_python if name == PEER else sys.executable
            side = Side(name, python, folder, on_cpu=options.tiny, shares_card=len(names) > 1)
            sides.append(side)
            row[name] = side.start() | {"seconds": []}
            print(f"{row['model']}: {name} is ready, in {row[name]['start_seconds']:.0f} s", file=sys.stderr)
        for number in range(options.rounds):
            # They lead in turn, so that neither always gets the cooler card.
            for side in sides[::-1] if number % 2 else sides:
                row[side.name]["seconds"].append(side.turn(options.steps))
        for side in sides:
            row[side.name] |= side.finish()
    finally:
        for side in sides:
            side.close()


raise SystemExit(main(parse()))
