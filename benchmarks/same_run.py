"""The README's picture: how far long runs part on other meshes, with other seeds, and with --exact.

python benchmarks/same_run.py docs/same-run.svg

It also prints each run's held-out loss.
"""

import functools
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import meshloom as ml
from meshloom.rundir.logs import read_log

TEXT = "../shared/data/text/tiny-shakespeare.txt.gz"
STEPS = 2000
WINDOW = 20  # Steps. The picture shows the largest difference in each.
SEEDS = (0, 1, 2)
USUAL_RATE = 2e-3
HIGH_RATE = 1e-2
SETTINGS = {
    "model.embed": 96,
    "model.mlp": 256,
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "data.vocab_size": 500,
    "eval.seed": 0,
    "eval.every": None,
    "train.exact_groups": 4,
}
ZERO = 1e-9  # Where the logarithmic axis shows no difference at all.


def losses(
    mesh: str, *, lr: float, exact: bool = False, seed: int = 0, then: str | None = None
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as out:
        options = {"steps": STEPS, "batch": 12, "length": 48, "lr": lr, "eval_fraction": 0.05, "seed": seed}
        config = ml.recipes.lm(
            size="tiny", data=TEXT, mesh=mesh, exact=exact, out=out, set=SETTINGS, **options
        )
        result = ml.run(config, stop_after=STEPS // 2 if then else None)
        if then:
            result = ml.resume(out, set={"execution.mesh": then})
        kind = "exact" if exact else "ordinary"
        print(
            f"{kind}, {mesh}, rate {lr}, seed {seed}: held-out loss {result.scores['eval']['loss']:.6f}",
            flush=True,
        )
        return np.array([row["loss"] for row in read_log(Path(out), "metrics")])


def main(out: str) -> None:
    ml.Layout(devices=4).open()
    usual = functools.partial(losses, lr=USUAL_RATE)
    high = functools.partial(losses, lr=HIGH_RATE)
    ordinary = [usual("data=1", seed=seed) for seed in SEEDS]
    exact = [usual("data=1", exact=True, seed=seed) for seed in SEEDS]
    curves = [
        ("another seed", ordinary[1], ordinary[0], {"color": "#999999"}),
        (
            "fsdp=2,tensor=2,\nat 5 times the rate",
            high("fsdp=2,tensor=2"),
            high("data=1"),
            {"color": "#d95f02"},
        ),
        ("data=4", usual("data=4"), ordinary[0], {"color": "#7570b3"}),
        ("--exact, data=3", usual("data=3", exact=True), exact[0], {"color": "#66c2a5", "linewidth": 5}),
        (
            "--exact, fsdp=4 then data=2,\nat 5 times the rate",
            high("fsdp=4", exact=True, then="data=2"),
            high("data=1", exact=True),
            {"color": "black", "linestyle": ":"},
        ),
    ]

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve, reference, style in curves:
        differences = np.abs(curve / reference - 1).reshape(-1, WINDOW).max(axis=1)
        axes.plot(np.arange(WINDOW, STEPS + 1, WINDOW), np.maximum(differences, ZERO), label=name, **style)
        shown = ", ".join(
            f"{differences[: step // WINDOW].max():.1e} by {step}" for step in (20, 100, 300, STEPS)
        )
        print(f"{name!r}: {shown}")
    axes.set(xlabel="step", ylabel="relative difference in loss", yscale="log")
    axes.set_title("A tiny GPT-2 with dropout, against the same job on one device")
    axes.set_yticks([ZERO, 1e-7, 1e-5, 1e-3, 1e-1], ["0", "1e-7", "1e-5", "0.1%", "10%"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
