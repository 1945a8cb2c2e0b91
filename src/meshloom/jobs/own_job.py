"""A user's own model, in a run like any other: with a directory, checkpoints and logs."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import safetensors.numpy

from meshloom import settings
from meshloom.config.run_config import RunConfig, own_config
from meshloom.errors import require
from meshloom.jobs import setup as fitting
from meshloom.jobs.job import Work
from meshloom.mesh import processes
from meshloom.mesh.param import cast, named_params
from meshloom.mesh.placement import as_params, to_host
from meshloom.nn.context import Context
from meshloom.storage.files import write_atomically
from meshloom.training.metrics import Loss, Metrics
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import Blueprint, State, layout_for

_UNUSED = (
    "data.",
    "eval.",
    "decode.",
    "init",
    "train.epochs",
    "train.batch_tokens",
    "train.freeze",
    "execution.mlperf",
    "execution.remat",
    "execution.attention",
)


class Problem(Protocol):
    """A frozen dataclass, whose fields are the run's `model.` settings.

    It may also have `paths`, as `init` takes them, and a method `optimizer()` that gives one of optax's.
    """

    def init(self, key: jax.Array) -> Any:
        """Any pytree of weights."""

    def loss(self, model: Any, batch: Any, ctx: Context) -> Loss | Metrics: ...

    def batch(self, step: int, *, size: int, seed: int) -> Any:
        """A pytree of host arrays with `size` rows, which must depend on nothing else."""


class OwnJob(Work):
    def __init__(self, config: RunConfig) -> None:
        problem: Any = config.model
        has_optimizer = hasattr(problem, "optimizer")
        steps = config.train.steps or 1
        _refuse_unused(config, has_optimizer=has_optimizer)
        config.execution.layout.open()
        optimizer = replace(config.optimizer.with_defaults(), warmup=config.optimizer.warmup_steps(steps))
        resolved = config if has_optimizer else replace(config, optimizer=optimizer)
        self.config = config = fitting.with_dtype(resolved)

        def make_model(key: jax.Array) -> Any:
            return cast(problem.init(key), config.train.weight_dtype)

        self.layout = layout_for(problem.init, config.execution.layout, getattr(problem, "paths", {}))
        self.loss = problem.loss
        self.ctx = fitting.make_context(config, self.layout)
        chosen = problem.optimizer() if has_optimizer else make_optimizer(optimizer, steps=steps)
        model = jax.eval_shape(lambda: make_model(jax.random.key(0)))
        named = [param for param in named_params(model).values() if len(set(param.dims)) == len(param.dims)]
        require(
            has_optimizer or len(named) == len(jax.tree.leaves(model)),
            "The optimizer settings are for ml.Params whose dimensions have distinct names. For others, give "
            f"{type(problem).__name__} a method optimizer() that returns one of optax's.",
        )
        self.blueprint = Blueprint(make_model, chosen, self.layout)
        self.steps = steps
        self.batches = self
        self.held_out = {}
        self.tokenizer = None
        self.trainer().feed(self.usual_batches())  # Refuses rows that the mesh does not divide.
        first = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(self[0]))
        self.fingerprints = {"data": hashlib.sha256(first).hexdigest()[:24]}

    def __getitem__(self, step: int) -> Any:
        problem: Any = self.config.model
        return problem.batch(step, size=self.config.train.batch, seed=self.config.train.seed)

    def usual_batches(self) -> list[Any]:
        return [self[0]]

    def initial_state(self) -> State:
        return self.blueprint.create(seed=self.config.train.seed, given={})

    def export(self, model: Any, out: Path) -> None:
        """The weights under their dotted paths."""
        params = as_params(self.layout, model)
        tensors = {path: np.array(to_host(self.layout, param), np.float32) for path, param in params.items()}
        processes.on_leader(
            lambda: write_atomically(out / "model.safetensors", safetensors.numpy.save(tensors))
        )


def _refuse_unused(config: RunConfig, *, has_optimizer: bool) -> None:
    usual = settings.keys(own_config(config.model))
    unused = (*_UNUSED, *["optimizer.", "checkpoint.dtype"] * has_optimizer)
    for key, value in settings.keys(config).items():
        require(
            value == usual[key] or key == "optimizer.clip" or not key.startswith(unused),
            f"{key} would do nothing for {type(config.model).__name__}, which brings its own. Leave it out.",
        )
