"""Promises 1 and 15 on the devices that are present: a tiny language model, in two layouts."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshloom.config.run_config import RunConfig, blank_config
from meshloom.errors import InputError
from meshloom.jobs.samples import records
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.exact.replicas import Replicas, count_replicas
from meshloom.mesh.layout import ATTENTION_HEADS, Layout
from meshloom.mesh.param import LAYER
from meshloom.mesh.topology import count_slices
from meshloom.notices import only_warnings
from meshloom.planning.doctor.finding import Finding
from meshloom.planning.verify import verify

_STEPS = 3
_HEAD = 16


def check_same_run(layout: Layout, settings: Mapping[str, Any]) -> Finding:
    """Against data parallelism in one pass. With no mesh chosen, `layout` gets several axes."""
    if layout.mesh in (None, "auto"):
        layout = Layout(mixed_mesh(layout.size, slices=count_slices(layout.open())))
    with _tiny_job(layout) as config:
        config = config.override(settings)
        # Even one device then has two ways to compute a step.
        config = config.override({"execution.microbatches": max(config.execution.microbatches, 2)})
        report = verify(config, [layout], steps=_STEPS)

    (compared,) = report["layouts"]
    figures = {key: compared[key] for key in ("max_gradient_difference", "max_loss_difference")}
    both = f"{compared['mesh']} and {report['reference']}"
    if report["same"]:
        detail = f"{both} agree, with gradients within {figures['max_gradient_difference']:.1e}."
        return Finding("ok", detail, figures=figures)
    fix = (
        "Unset XLA_FLAGS and NVIDIA_TF32_OVERRIDE, and try another release of JAX. "
        "`meshloom verify` shows whether your own job is affected."
    )
    return Finding("failed", f"{both} differ in {report['first_difference']}.", fix, figures)


def check_same_bits(layout: Layout, settings: Mapping[str, Any]) -> Finding:
    """Each replica computes groups, which one then computes again alone. So a device that errs is found."""
    try:
        groups = Replicas(layout).count + 1
    except InputError as error:
        return Finding("skipped", str(error))
    with _tiny_job(layout) as config:
        exact = {"train.exact": True, "train.exact_groups": groups, "train.batch": 8 * groups}
        report = verify(config.override(settings).override(exact), [layout], steps=_STEPS)

    (compared,) = report["layouts"]
    both = f"{compared['mesh']} and {report['reference']}" if count_replicas(layout) > 1 else "Two runs"
    if report["same"]:
        return Finding("ok", f"{both} have the same bits with --exact.")
    fix = (
        "Unset XLA_FLAGS. If that does not help, try the devices in pairs, to find one that computes wrongly."
    )
    return Finding("failed", f"With --exact, {both} differ in {report['first_difference']}.", fix)


def mixed_mesh(devices: int, *, slices: int = 1) -> str:
    """Each axis brings collectives of another kind."""
    in_slice = devices // slices
    fsdp = math.gcd(in_slice, 2)
    tensor = math.gcd(in_slice // fsdp, 2)
    return format_mesh({"data": devices // (fsdp * tensor), "fsdp": fsdp, "tensor": tensor})


@contextlib.contextmanager
def _tiny_job(layout: Layout) -> Iterator[RunConfig]:
    """The smallest that the layout divides. It has dropout, and packed rows of unequal examples."""
    heads = math.lcm(2, layout.ways(ATTENTION_HEADS))
    embed = math.lcm(heads * _HEAD, layout.ways("embed", stored=True))
    settings = {
        "model.layers": math.lcm(2, layout.ways(LAYER)),
        "model.heads": heads,
        "model.embed": embed,
        "model.mlp": math.lcm(2 * embed, layout.ways("mlp", stored=True)),
        "model.dropout": 0.1,
        "data.length": 32,
        "data.vocab_size": 270,  # With few merges, the words differ in length.
        "data.verbatim": True,
        "train.batch": 8 * layout.batch_shards + 5,
        "train.steps": _STEPS,
    }
    with tempfile.TemporaryDirectory() as folder, only_warnings():
        data = Path(folder, "spellings.jsonl")
        data.write_text(records.json_lines(records.spellings()))
        yield blank_config("lm").override(settings | {"data.paths": [str(data)]})
