"""`meshloom explain` and `plan`."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from meshloom.cli.job_flags import JobFlags
from meshloom.errors import printable

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Explain(JobFlags):
    """Show where each tensor lives, the memory of a device, and what devices send. It needs no data."""

    def __call__(self) -> None:
        from meshloom.planning.explain import explain

        print_report(explain(self.resolved()), _explain_lines, as_json=self.json)


@dataclass(frozen=True, kw_only=True)
class Plan(JobFlags):
    """List the layouts in which a job fits, fastest first. It needs no data."""

    hardware: Annotated[str | None, arg(metavar="CHIP:N")] = None
    """a100, h100, h200, tpu-v4, tpu-v5e, tpu-v5p or tpu-v6e, and how many. The default is this machine."""
    slices: Annotated[int | None, arg(metavar="N")] = None
    """How many slices those TPUs are in. The default is as few as their pods allow."""
    top: int = 10
    """How many to list."""

    def __call__(self) -> None:
        from meshloom.planning.plan import plan

        report = plan(self.resolved(), self.hardware, top=self.top, slices=self.slices)
        print_report(report, _plan_lines, as_json=self.json)


def print_report(report: Report, format_lines: Callable[[Report], Iterable[str]], *, as_json: bool) -> None:
    from meshloom.mesh import processes
    from meshloom.storage.json_files import strict_json

    if processes.rank() == 0:
        print(strict_json(report) if as_json else "\n".join(map(printable, format_lines(report))), flush=True)


def _explain_lines(report: Report) -> Iterable[str]:
    tensors = [
        (
            x["name"],
            " ".join(map(str, x["shape"])),
            " ".join(x["dims"]),
            " ".join(a or "_" for a in x["axes"]),
            _format_bytes(x["bytes_per_device"]),
        )
        for x in report["tensors"]
    ]
    yield from table(("tensor", "shape", "dimensions", "axes", "per device"), tensors)
    yield ""
    collectives = [
        (
            x["kind"],
            x["axis"],
            f"{x['count']:,}",
            _format_bytes(x["bytes"]),
            _shortened(x["shapes"], 60),
        )
        for x in _with_small_ones_merged(report["collectives"], report["communication_bytes"] / 1000)
    ]
    if collectives:
        yield from table(("collective", "axis", "times", "per step", "arrays"), collectives)
    else:
        yield "No collectives."
    yield ""
    yield f"{report['parameters']:,} weights on the mesh {report['mesh']}, in {report['dtype']}."
    parts = {"weights": "parameter", "optimizer": "optimizer", "temporary": "temporary"}
    sizes = {name: report[f"{key}_bytes_per_device"] for name, key in parts.items()}
    breakdown = ", ".join(f"{name} {_format_bytes(size)}" for name, size in sizes.items())
    yield f"Peak memory per device: {_format_bytes(report['peak_bytes_per_device'])} ({breakdown})."
    yield f"Communication per device and step: {_format_bytes(report['communication_bytes'])}."
    caveat = " An accelerator's compiler will give other figures." if report["backend"] == "cpu" else ""
    yield f"Compiled by the {report['backend']} back end.{caveat}"


def _with_small_ones_merged(collectives: Sequence[Report], small: float) -> list[Report]:
    merged: dict[object, Report] = {}
    for number, each in enumerate(collectives):
        key = number if each["bytes"] >= small else (each["kind"], each["axis"])
        if earlier := merged.get(key):
            totals = {name: earlier[name] + each[name] for name in ("count", "bytes")}
            each = {**each, **totals, "shapes": "various"}
        merged[key] = each
    return list(merged.values())


def _plan_lines(report: Report) -> Iterable[str]:
    capacity = _format_bytes(report["usable_bytes_per_device"])
    needed = report["devices_needed"]
    devices = report["devices"]
    slices = f" in {report['slices']:,} slices" if report["slices"] > 1 else ""
    yield f"{report['hardware']}: {devices:,} devices{slices}, {capacity} usable on each, {report['dtype']}."
    step = f"{report['batch_tokens']:,} tokens" if report["batch_tokens"] else f"{report['batch']:,} examples"
    yield f"A step has {step}, at a length of {report['length']:,}."
    yield f"One copy of the weights and the optimizer's state takes {_format_bytes(report['state_bytes'])}."
    if not report["layouts"] and needed == devices:
        yield "That mesh does not fit, as it stands. Others do: leave out --mesh to see them."
        return
    if not report["layouts"]:
        advice = f"{needed:,} such devices would do." if needed else "Shorten --length, or the model."
        yield f"Nothing fits. {advice}"
        return
    parts = ("step", "compute", "communication", "idle")
    rows = [
        (
            x["mesh"],
            str(x["microbatches"]),
            x["remat"],
            _format_bytes(x["peak_bytes_per_device"]),
            *(f"{x[f'{p}_seconds']:.3g} s" for p in parts),
        )
        for x in report["layouts"]
    ]
    yield from ("", *table(("mesh", "microbatches", "remat", "memory", *parts), rows), "")
    yield f"Times are {report['times']}. For the first, use: {shlex.join(report['layouts'][0]['flags'])}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]


def _shortened(text: str, limit: int) -> str:
    return f"{text[:limit]}..." if len(text) > limit else text


def _format_bytes(count: float) -> str:
    power = min((len(str(round(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count:.0f} B"
