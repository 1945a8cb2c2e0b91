"""Curves as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from meshloom.reporting.history import Curve, History

# Okabe and Ito's, which stay apart with colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a7a7a")
_MOST_POINTS = 600
_GREY = "#777777"  # It reads on a light page and on a dark one.
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def chart(title: str, runs: Sequence[History]) -> str:
    """One curve of each run that has it. Dotted lines are resumes, and dashed ones those on a new mesh."""
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": title}):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.6, 2.7), layout="constrained")
        axes = figure.subplots()
        for number, run in enumerate(runs):
            if title not in run.curves:
                continue
            steps, values = thinned(run.curves[title])
            # Runs that are the same lie on each other, so the later ones are thinner.
            width = 1.2 + 1.3 * (len(runs) - 1 - number) / max(len(runs) - 1, 1)
            axes.plot(
                steps,
                values,
                color=colour(number),
                linewidth=width,
                marker="o" * (len(steps) <= 25),
                ms=2 + width,
            )
            for step, mesh in run.resumes.items():
                axes.axvline(step, color=colour(number), linewidth=0.8, linestyle="--" if mesh else ":")
                if mesh and title == "Loss":
                    place: dict[str, Any] = {
                        "xycoords": ("data", "axes fraction"),
                        "textcoords": "offset points",
                        "xytext": (3, 0),
                    }
                    axes.annotate(
                        mesh, (step, 1), color=colour(number), rotation=90, va="top", fontsize=8, **place
                    )
        axes.set(xlabel="step", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", color=_GREY, alpha=0.2)
        text = io.StringIO()
        figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def thinned(curve: Curve) -> Curve:
    """Means of neighbouring steps, where there are more than a chart can show."""
    starts = np.arange(0, len(curve.steps), -(-len(curve.steps) // _MOST_POINTS))
    known = np.isfinite(curve.values)
    counts = np.add.reduceat(known.astype(int), starts)
    steps, values = (
        np.add.reduceat(np.where(known, x, 0), starts) / np.where(counts, counts, np.nan) for x in curve
    )
    return Curve(steps, values)
