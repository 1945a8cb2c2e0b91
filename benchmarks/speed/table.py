"""From a race's times to its figures, and those as Markdown."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from referee import WARM_UP

OURS = "meshloom"
_RIVALS = (("Trainer",), ("tuned", "compiled"))
Row = dict[str, Any]


def rows_of(
    job: str, plan: Mapping[str, Any], figures: Mapping[str, Row], machine: Mapping[str, Any]
) -> list[Row]:
    ours = figures[OURS]

    def by_round(by_step: Sequence[float]) -> np.ndarray:
        return np.reshape(by_step[WARM_UP:], (len(ours["seconds"]), -1)).sum(axis=1)

    rows = []
    for name, own in figures.items():
        seconds = np.array(own["seconds"])
        ratios = seconds / ours["seconds"]
        examples = by_round([plan["batch"]] * plan["steps"])
        row = {"job": job, "dtype": plan["dtype"], "batch": plan["batch"], "contestant": name}
        row |= {key: own[key] for key in ("proof", "seconds", "peak_bytes", "first_step_seconds")}
        row["examples_per_second"] = np.median(examples / seconds)
        if own.get("reference_seconds"):
            row["reference_seconds"] = own["reference_seconds"]
        if name != OURS:
            row["ratio"] = {"median": np.median(ratios), "least": ratios.min(), "most": ratios.max()}
        if "flops" in ours:
            row["tokens_per_second"] = np.median(by_round(plan["tokens"]) / seconds)
            row["share_of_peak"] = np.median(by_round(ours["flops"]) / seconds / machine["flops_per_second"])
        rows.append(row | machine)
    rows[0]["profile"] = ours["profile"]
    if "flops" in ours:
        building = by_round(ours["building"]).sum() / sum(ours["seconds"])
        rows[0] |= {"kernel": ours["kernel"], "fill": np.mean(ours["fill"]), "building": building}
    return rows


def speeds(rows: Iterable[Row]) -> str:
    head = ["job", "contestant", "examples/s", "tokens/s", "of peak", "memory, MB", "first step, s"]
    return _markdown([*head, "meshloom's speed over it (range)"], [_speed_cells(row) for row in rows])


def means(rows: Sequence[Row]) -> str:
    """Of the training jobs, against the Trainer and against whichever of our two loops is faster."""
    lines = []
    for dtype, peers in itertools.product(dict.fromkeys(row["dtype"] for row in rows), _RIVALS):
        by_job = defaultdict(list)
        for row in rows:
            if row["dtype"] == dtype and row["contestant"] in peers:
                by_job[row["job"]].append(row["ratio"]["median"])
        if by_job:
            mean = statistics.geometric_mean(map(min, by_job.values()))
            lines.append(f"Geometric mean of {len(by_job)} in {dtype}, over {' or '.join(peers)}: {mean:.2f}")
    return "\n".join(lines)


def references(rows: Iterable[Row]) -> str:
    """DPO's reference is computed before the turns, so its time is part of the first step's."""
    cells = [
        [_job(row), row["contestant"], f"{row['reference_seconds']:.0f}"]
        for row in rows
        if "reference_seconds" in row
    ]
    return _markdown(["job", "contestant", "reference for all steps, s"], cells) if cells else ""


def profiles(rows: Iterable[Row]) -> str:
    rows = [row for row in rows if row.get("profile")]
    if not rows:
        return ""
    kinds = list(dict.fromkeys(kind for row in rows for kind in row["profile"]))
    head = ["job", *kinds, "real tokens", "building batches"]
    return _markdown(head, [_profile_cells(row, kinds) for row in rows])


def _profile_cells(row: Row, kinds: Sequence[str]) -> list[str]:
    return [
        _job(row),
        *(f"{row['profile'][kind]:.0%}" if kind in row["profile"] else "" for kind in kinds),
        f"{row['fill']:.0%}" if "fill" in row else "",
        f"{row['building']:.2%}" if "building" in row else "",
    ]


def _speed_cells(row: Row) -> list[str]:
    return [
        _job(row) if row["contestant"] == OURS else "",
        row["contestant"],
        f"{row['examples_per_second']:.2f}",
        f"{row['tokens_per_second']:,.0f}" if "tokens_per_second" in row else "",
        f"{row['share_of_peak']:.0%}" if "share_of_peak" in row else "",
        f"{row['peak_bytes'] / 1e6:,.0f}",
        f"{row['first_step_seconds']:.0f}",
        "**{median:.2f}** ({least:.2f} to {most:.2f})".format(**row["ratio"]) if "ratio" in row else "",
    ]


def _job(row: Row) -> str:
    name = f"`{row['job']}`"
    return f"{name}, bfloat16" if row["dtype"] == "bfloat16" else name


def _markdown(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])
