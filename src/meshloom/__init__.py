"""Train Transformers on any mesh of devices, with the same run on each."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom import recipes
    from meshloom.errors import InputError, RunError, Stopped
    from meshloom.inference.api import evaluate, generate, load, predict
    from meshloom.inference.export import export
    from meshloom.jobs.indexing import index
    from meshloom.mesh.layout import Layout
    from meshloom.mesh.param import Param
    from meshloom.mesh.partition import partition
    from meshloom.planning.bits.replay import replay
    from meshloom.planning.explain import explain
    from meshloom.planning.plan import plan
    from meshloom.planning.verify import verify
    from meshloom.recipes.own import recipe
    from meshloom.reporting.page import report
    from meshloom.runs.api import resume, run
    from meshloom.runs.user_loop import Loop
    from meshloom.training.loop import train
    from meshloom.training.metrics import Loss, Mean
    from meshloom.training.muon import muon
    from meshloom.training.state import init

__all__ = [
    "InputError",
    "Layout",
    "Loop",
    "Loss",
    "Mean",
    "Param",
    "RunError",
    "Stopped",
    "evaluate",
    "explain",
    "export",
    "generate",
    "index",
    "init",
    "load",
    "muon",
    "partition",
    "plan",
    "predict",
    "recipe",
    "recipes",
    "replay",
    "report",
    "resume",
    "run",
    "train",
    "verify",
]

# Imported on first use, so that `meshloom --help` and `meshloom data` do not wait for JAX.
_HOMES = {
    "InputError": "errors",
    "RunError": "errors",
    "Stopped": "errors",
    "Layout": "mesh.layout",
    "Param": "mesh.param",
    "report": "reporting.page",
    "run": "runs.api",
    "resume": "runs.api",
    "export": "inference.export",
    "evaluate": "inference.api",
    "load": "inference.api",
    "predict": "inference.api",
    "generate": "inference.api",
    "index": "jobs.indexing",
    "partition": "mesh.partition",
    "recipe": "recipes.own",
    "verify": "planning.verify",
    "replay": "planning.bits.replay",
    "explain": "planning.explain",
    "plan": "planning.plan",
    "Loop": "runs.user_loop",
    "train": "training.loop",
    "Loss": "training.metrics",
    "Mean": "training.metrics",
    "init": "training.state",
    "muon": "training.muon",
}


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return importlib.import_module("meshloom.recipes")
    if name not in _HOMES:
        raise AttributeError(f"module 'meshloom' has no attribute {name!r}")
    return getattr(importlib.import_module(f"meshloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
