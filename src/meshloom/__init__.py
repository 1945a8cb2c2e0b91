"""Train Transformers on any mesh of devices, with the same run on each."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom import recipes
    from meshloom.errors import InputError, RunError, Stopped
    from meshloom.mesh.layout import Layout
    from meshloom.mesh.param import Param
    from meshloom.mesh.partition import partition
    from meshloom.recipes.own import recipe
    from meshloom.runs.export import export
    from meshloom.runs.indexing import index
    from meshloom.runs.open_loop import Loop
    from meshloom.runs.planning.explain import explain
    from meshloom.runs.planning.plan import plan
    from meshloom.runs.reporting.page import report
    from meshloom.runs.run import resume, run
    from meshloom.runs.use import evaluate, generate, predict
    from meshloom.runs.verify import verify
    from meshloom.training.loop import train
    from meshloom.training.metrics import Loss, Mean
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
    "partition",
    "plan",
    "predict",
    "recipe",
    "recipes",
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
    "report": "runs.reporting.page",
    "run": "runs.run",
    "resume": "runs.run",
    "export": "runs.export",
    "evaluate": "runs.use",
    "predict": "runs.use",
    "generate": "runs.use",
    "index": "runs.indexing",
    "partition": "mesh.partition",
    "recipe": "recipes.own",
    "verify": "runs.verify",
    "explain": "runs.planning.explain",
    "plan": "runs.planning.plan",
    "Loop": "runs.open_loop",
    "train": "training.loop",
    "Loss": "training.metrics",
    "Mean": "training.metrics",
    "init": "training.state",
}


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return importlib.import_module("meshloom.recipes")
    if name not in _HOMES:
        raise AttributeError(f"module 'meshloom' has no attribute {name!r}")
    return getattr(importlib.import_module(f"meshloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
