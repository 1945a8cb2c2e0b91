"""Curves as SVG."""

import io
import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from meshloom.reporting.history import Curve, History

# Okabe and Ito's, which stay apart with colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a7a7a")
_MAX_POINTS = 600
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
            steps, values = downsample(run.curves[title])
            # Runs that are the same lie on each other, so the later ones are thinner.
            width = 1.2 + 1.3 * (len(runs) - 1 - number) / max(len(runs) - 1, 1)
            marker = "o" if len(steps) <= 25 else ""
            axes.plot(steps, values, color=colour(number), linewidth=width, marker=marker, ms=2 + width)
            for step, mesh in run.resumes.items():
                axes.axvline(step, color=colour(number), linewidth=0.8, linestyle="--" if mesh else ":")
                if mesh and title == "Loss":
                    _label_step(axes, step, mesh, color=colour(number))
        axes.set(xlabel="step", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", color=_GREY, alpha=0.2)
        file = io.StringIO()
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
    svg = file.getvalue()
    return svg[svg.index("<svg") :]


def _label_step(axes: Axes, step: int, text: str, *, color: str) -> None:
    axes.annotate(
        text,
        (step, 1),
        xycoords=("data", "axes fraction"),
        xytext=(3, 0),
        textcoords="offset points",
        color=color,
        rotation=90,
        va="top",
        fontsize=8,
    )


def downsample(curve: Curve) -> Curve:
    """Means of neighbouring steps, where there are more than a chart can show."""
    stride = math.ceil(len(curve.steps) / _MAX_POINTS)
    starts = np.arange(0, len(curve.steps), stride)
    is_finite = np.isfinite(curve.values)
    counts = np.add.reduceat(is_finite.astype(int), starts)

    def means(x: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.where(is_finite, x, 0), starts) / np.where(counts, counts, np.nan)

    return Curve(means(curve.steps), means(curve.values))
