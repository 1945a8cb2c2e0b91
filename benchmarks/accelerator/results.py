"""From the sides' timings to speeds, and whether the two did the same work."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from referee import OURS, PEER

Row = dict[str, Any]
"""One model's plan, and under each side's name what that side reported."""

RATIO_MARK = 1.1
_TOLERANCES = {"float32": {"loss": 1e-4, "grad_norm": 1e-3}, "bfloat16": {"loss": 0.02, "grad_norm": 0.1}}


def disagreement(row: Row) -> str | None:
    """The sides start from the same weights, and get the same batches."""
    for name in (OURS, PEER):
        if name in row and not all(map(math.isfinite, row[name]["last_step"].values())):
            return f"The last step of {name} was not finite."
    if not row["has_peer"]:
        return None
    tolerances = dict(_TOLERANCES[row["dtype"]])
    if row[OURS]["dropout"]:  # Each side draws its own masks.
        del tolerances["grad_norm"]
    steps = zip(row[OURS]["first_steps"], row[PEER]["first_steps"], strict=True)
    for number, (ours, theirs) in enumerate(steps, 1):
        for key, tolerance in tolerances.items():
            if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
                return f"The sides differ in the {key} of step {number}: {ours[key]} against {theirs[key]}."
    return None


def summarise(row: Row) -> Row:
    """With the speeds of the sides that have been timed."""
    speeds = {name: _speed(row, name) for name in (OURS, PEER) if row.get(name, {}).get("seconds")}
    summary = row | {name: row[name] | speed for name, speed in speeds.items()}
    if len(speeds) == 2:
        rounds = zip(row[OURS]["seconds"], row[PEER]["seconds"], strict=False)
        ratios = [theirs / ours for ours, theirs in rounds]
        summary |= {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}
    return summary


def _speed(row: Row, name: str) -> dict[str, float | None]:
    """Both sides are credited with the same operations: meshloom's count."""
    seconds = statistics.median(row[name]["seconds"]) / row["steps_per_turn"]
    peak = row[OURS]["peak_flops"]
    return {
        "tokens_per_second": row["batch"] * row["length"] / seconds,
        "mfu": peak and row[OURS]["flops_per_step"] / seconds / peak,
    }


def table(rows: Sequence[Row]) -> str:
    header = ("model", "batch", f"{OURS}, tokens/s", "MFU", "PyTorch, tokens/s", "MFU", "ratio", "marks")
    lines = [header, ["---"] * len(header), *map(_cells, rows)]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if started := next((row for row in rows if OURS in row), None):
        text += f"\n\nOn {started[OURS]['device']}, in {started['dtype']}."
        if started["tiny"]:
            text += " These tiny models check the benchmark, and their speeds mean nothing."
    if masked := [row["model"] for row in rows if row.get(OURS, {}).get("dense_mask")]:
        text += f" In at least one layer, meshloom gave cuDNN a dense mask for {', '.join(masked)}."
    return text


def _cells(row: Row) -> list[str]:
    cells = [row["model"], f"{row['batch']} x {row['length']:,}"]
    for name in (OURS, PEER):
        side = row.get(name, {})
        cells.append(f"{side['tokens_per_second']:,.0f}" if "tokens_per_second" in side else "")
        cells.append(f"{side['mfu']:.1%}" if side.get("mfu") else "")
    ratio = "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["ratio_range"]) if "ratio" in row else ""
    return [*cells, ratio, "failed" if row["error"] else _marks(row)]


def _marks(row: Row) -> str:
    def verdict(value: float, mark: float) -> str:
        return "met" if value >= mark else "missed"

    if row["tiny"] or not row["has_peer"]:
        return ""
    marks = [f"ratio {RATIO_MARK}: {verdict(row['ratio'], RATIO_MARK)}"]
    if row["mark"]:
        marks.append(f"{row['mark']:,} on an H100: {verdict(row[OURS]['tokens_per_second'], row['mark'])}")
    return "; ".join(marks)
