"""A user's own model, in a run like any other: with a directory, checkpoints and logs."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import safetensors.numpy

from meshloom import settings
from meshloom.config.run_config import RunConfig, own_config
from meshloom.errors import require
from meshloom.jobs.job import Job
from meshloom.jobs.setup import make_context, with_dtype
from meshloom.mesh import processes
from meshloom.mesh.param import cast, named_params
from meshloom.mesh.placement import as_params, to_host
from meshloom.nn.context import Context
from meshloom.storage.files import write_atomically
from meshloom.training.loop import with_remat_check
from meshloom.training.metrics import Loss, Metrics
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import Blueprint, layout_for


class Problem(Protocol):
    """A frozen dataclass, whose fields are the run's `model.` settings.

    It may also have `paths`, as `init` takes them, and a method `optimizer()` that gives one of optax's.
    """

    def init(self, key: jax.Array) -> Any:
        """Any pytree of weights."""

    def loss(self, model: Any, batch: Any, ctx: Context) -> Loss | Metrics: ...

    def batch(self, step: int, *, size: int, seed: int) -> Any:
        """A pytree of host arrays with `size` rows, which must depend on nothing else."""


@dataclass(frozen=True)
class _Batches:
    problem: Problem
    size: int
    seed: int

    def __getitem__(self, step: int) -> Any:
        return self.problem.batch(step, size=self.size, seed=self.seed)


class OwnJob(Job):
    def export(self, model: Any, out: Path) -> None:
        """The weights under their dotted paths."""
        params = as_params(self.layout, model)
        tensors = {path: np.array(to_host(self.layout, param), np.float32) for path, param in params.items()}
        processes.on_leader(
            lambda: write_atomically(out / "model.safetensors", safetensors.numpy.save(tensors))
        )


def own_job(config: RunConfig) -> OwnJob:
    problem: Any = config.model
    has_optimizer = hasattr(problem, "optimizer")
    _refuse_unused(config, has_optimizer=has_optimizer)
    layout = layout_for(problem.init, config.execution.layout, getattr(problem, "paths", {}))
    steps = config.train.steps or 1
    config = with_dtype(config)

    def make_model(key: jax.Array) -> Any:
        return cast(problem.init(key), config.train.weight_dtype)

    if has_optimizer:
        optimizer = problem.optimizer()
    else:
        _require_named_dimensions(problem)
        config = replace(config, optimizer=config.optimizer.resolved(steps))
        optimizer = make_optimizer(config.optimizer, steps=steps)
    batches = _Batches(problem, config.train.batch, config.train.seed)
    first_batch = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(batches[0]))
    job = OwnJob(
        config=config,
        ctx=make_context(config, layout),
        loss=with_remat_check(problem.loss),
        blueprint=Blueprint(make_model, optimizer, layout),
        batches=batches,
        steps=steps,
        fingerprints={"data": hashlib.sha256(first_batch).hexdigest()[:24]},
    )
    job.trainer().feed(job.usual_batches())  # Refuses rows that the mesh does not divide.
    return job


def _require_named_dimensions(problem: Problem) -> None:
    model = jax.eval_shape(lambda: problem.init(jax.random.key(0)))
    named = [param for param in named_params(model).values() if len(set(param.dims)) == len(param.dims)]
    require(
        len(named) == len(jax.tree.leaves(model)),
        "The optimizer settings are for ml.Params whose dimensions have distinct names. For others, give "
        f"{type(problem).__name__} a method optimizer() that returns one of optax's.",
    )


def _refuse_unused(config: RunConfig, *, has_optimizer: bool) -> None:
    defaults = settings.keys(own_config(config.model))
    for key, value in settings.keys(config).items():
        is_unused = settings.BUILT_IN_ONLY in settings.traits(config, key)
        if has_optimizer and key != "optimizer.clip":
            is_unused |= key.startswith("optimizer.") or key == "checkpoint.dtype"
        require(
            value == defaults[key] or not is_unused,
            f"{key} would do nothing for {type(config.model).__name__}, which brings its own. Leave it out.",
        )
