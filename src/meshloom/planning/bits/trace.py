"""What an exact run leaves of each step, and where two runs first differ in that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT
from meshloom.storage.json_files import strict_json
from meshloom.training.exact.fingerprint import Fingerprints

_FIGURES = {"loss": "the loss", "grad_norm": "the gradient's norm"}


@dataclass(frozen=True)
class Trace:
    """Of one step. What was not logged is missing."""

    step: int
    metrics: Mapping[str, Any]
    fingerprints: Fingerprints


def compare_traces(pairs: Iterable[tuple[Trace, Trace]]) -> dict[str, Any]:
    """It reads on only until tensors differ, which without each step's fingerprints is at the last."""
    found: dict[str, Any] = {
        "first_difference": None,
        "first_step": None,
        "tensors": [],
        "tensors_step": None,
    }
    for expected, actual in pairs:
        figures = [
            name
            for key, name in _FIGURES.items()
            if key in expected.metrics
            and strict_json(expected.metrics[key]) != strict_json(actual.metrics[key])
        ]
        tensors = [
            path for path, each in expected.fingerprints.items() if actual.fingerprints.get(path) != each
        ]
        if (figures or tensors) and not found["first_difference"]:
            found["first_difference"] = f"{[*tensors, *figures][0]} at step {actual.step:,}"
            found["first_step"] = actual.step
        if tensors:
            return found | {"tensors": tensors, "tensors_step": actual.step}
    return found


def with_replicas(layout: Layout, count: int) -> dict[str, Any]:
    """The settings of a mesh like this one, but with so many replicas, along one axis."""
    axes = [axis for axis in layout.storage_rules["batch"] if axis not in layout.storage_rules[EXPERT]]
    sizes = dict(layout.sizes) | dict.fromkeys(axes, 1) | dict.fromkeys(axes[:1], count)
    mesh = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    return {"execution.mesh": mesh, "execution.rules": layout.rules}
