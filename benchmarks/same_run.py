"""The README's picture: one job on several meshes, and once more with a change of mesh on the way.

python benchmarks/same_run.py docs/same-run.svg
"""

import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import meshloom as ml
from meshloom.rundir.logs import read_log

STEPS = 60
MESHES = ("data=1", "data=8", "fsdp=4,tensor=2", "stage=2,sequence=2")


def losses(first: str, then: str | None = None) -> np.ndarray:
    with tempfile.TemporaryDirectory() as out:
        settings = {"model.dropout": 0.1, "model.attention_dropout": 0.1, "data.vocab_size": 1000}
        config = ml.recipes.lm(
            size="tiny", steps=STEPS, batch=16, length=64, mesh=first, out=out, set=settings
        )
        ml.run(config, stop_after=STEPS // 2 if then else None)
        if then:
            ml.resume(out, set={"execution.mesh": then})
        return np.array([row["loss"] for row in read_log(Path(out), "metrics")])


def main(out: str) -> None:
    ml.Layout(devices=8).open()
    curves = {mesh: losses(mesh) for mesh in MESHES}
    curves[f"{MESHES[1]}, resumed on {MESHES[2]}"] = losses(MESHES[1], MESHES[2])
    (name, reference), *others = curves.items()
    difference = max(np.abs(curve / reference - 1).max() for _, curve in others)

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    steps = np.arange(1, STEPS + 1)
    axes = figure.subplots()
    axes.plot(steps, reference, color="#999999", label=name)
    for number, ((name, curve), marker) in enumerate(zip(others, "os^x", strict=True)):
        axes.plot(steps, curve, marker, markevery=(number, len(others)), markersize=5, label=name)
    axes.set(
        xlabel="step",
        ylabel="loss",
        title=f"Five runs of a tiny GPT-2 with dropout. Losses differ by {difference:.0e} at most.",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})
    print(f"The largest relative difference is {difference:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
