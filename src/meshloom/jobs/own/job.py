"""A user's own model, in a run like any other: with a directory, checkpoints and logs."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from meshloom import settings
from meshloom.config.run_config import RunConfig, own_config
from meshloom.data.batches import Microbatches
from meshloom.data.groups import Grouped
from meshloom.errors import NotFiniteError, require
from meshloom.jobs.best_score import MAX_EVALUATIONS, with_best_score
from meshloom.jobs.exact import computing_layout, with_exact_execution, with_groups
from meshloom.jobs.job import Job
from meshloom.jobs.own.held_out import HeldOut, has_eval_data, held_out_of
from meshloom.jobs.setup import make_context, with_dtype
from meshloom.jobs.weights import blueprint_for, optimizer_for
from meshloom.mesh.param import cast, named_params
from meshloom.mesh.placement import as_params, for_loss, to_host
from meshloom.nn.context import Context
from meshloom.pretrained.shards import write_shards
from meshloom.rundir.scores import lower_is_better
from meshloom.training.evaluation import Evaluator
from meshloom.training.feed import stack_steps
from meshloom.training.loop import with_remat_check
from meshloom.training.metrics import Loss, Metric, Metrics, compute_metrics, loss_terms
from meshloom.training.state import layout_for

log = logging.getLogger(__name__)


class Problem(Protocol):
    """A frozen dataclass, whose fields are the run's `model.` settings.

    It may also have `paths`, as `init` takes them, a method `optimizer()` that gives one of optax's, and a
    method `eval_data()` that gives held-out arrays like a batch's, or a dict of such datasets.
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


@dataclass(frozen=True)
class _Groups:
    """For an exact run."""

    batches: _Batches
    count: int

    def __getitem__(self, step: int) -> Grouped:
        batch = stack_steps([self.batches[step]], microbatches=1, shards=1, local_shards=[0])
        _, _, rows, *_ = jax.tree.leaves(batch)[0].shape
        groups = np.array_split(np.arange(rows), min(self.count, rows))
        return Grouped(len(groups), lambda n: Microbatches(jax.tree.map(lambda x: x[0][:, groups[n]], batch)))


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnJob(Job):
    held_out: Mapping[str, HeldOut]

    def introduce(self) -> None:
        batch = self.batches[0]
        if isinstance(batch, Grouped) and batch.count > 1:
            self._warn_if_rows_are_coupled([batch.read(0), batch.read(1)])

    def _warn_if_rows_are_coupled(self, groups: list[Microbatches]) -> None:
        """Unlike microbatches, groups come unasked, so they must not change the loss unseen."""
        joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *(each.arrays for each in groups))
        model = self.for_evaluation(self.initial_state().model)
        evaluate = Evaluator(lambda model, batch, _: (self.eval_metrics(model, batch), None), self.ctx)
        with contextlib.suppress(NotFiniteError):  # The run will say so.
            apart, together = (
                evaluate(model, each).figures["loss"] for each in (groups, [Microbatches(joined)])
            )
            if not math.isclose(apart, together, rel_tol=1e-3 if self.ctx.dtype == jnp.float32 else 3e-2):
                log.warning(
                    "THE LOSS COUPLES ROWS: two groups give %.4g apart, and %.4g together. An exact run "
                    "shows it one group at a time. For the whole batch, set train.exact_groups=1.",
                    apart,
                    together,
                )

    def eval_metrics(self, model: Any, batch: Any) -> Metrics:
        """The loss sees the weights as it does in training."""
        problem: Any = self.config.model
        return compute_metrics(
            problem.loss, for_loss(self.ctx.layout, cast(model, jnp.float32)), batch, self.ctx
        )

    def export(self, model: Any, out: Path) -> None:
        """The weights under their dotted paths."""
        params = as_params(self.layout, model)
        dtype = np.dtype(np.float32)
        shapes = {path: param.shape for path, param in params.items()}
        tensors = ((path, np.array(to_host(self.layout, param), dtype)) for path, param in params.items())
        write_shards(out, tensors, shapes=shapes, dtype=dtype, shard_mb=math.inf, cache=self.config.cache)


def own_job(config: RunConfig) -> OwnJob:
    problem: Any = config.model
    has_optimizer = hasattr(problem, "optimizer")
    _refuse_unused(config, has_optimizer=has_optimizer)
    layout = layout_for(problem.init, config.execution.layout, getattr(problem, "paths", {}))
    require(
        not config.train.exact or computing_layout(config, layout).batch_shards == 1,
        "In an exact run of your own model, the axis `expert` cannot split the batch too. "
        "Add --rules expert=expert, with which it splits only the weights.",
    )
    steps = config.train.steps or 1
    config = with_groups(with_exact_execution(with_dtype(config)), layout, rows=config.train.batch)

    def make_model(key: jax.Array) -> Any:
        return cast(problem.init(key), config.train.weight_dtype)

    if has_optimizer:
        optimizer = problem.optimizer()
    else:
        _require_named_dimensions(problem)
        config = replace(config, optimizer=config.optimizer.resolved(steps))
        optimizer = optimizer_for(config, layout, steps=steps)
    batches = _Batches(problem, config.train.batch, config.train.seed)
    first_batch = batches[0]
    first_bytes = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(first_batch))
    job = OwnJob(
        config=config,
        ctx=make_context(config, computing_layout(config, layout)),
        loss=with_remat_check(problem.loss),
        blueprint=blueprint_for(config, make_model, optimizer=optimizer, layout=layout),
        batches=_Groups(batches, config.train.groups) if config.train.groups else batches,
        steps=steps,
        fingerprints={"data": hashlib.sha256(first_bytes).hexdigest()[:24]},
        held_out={},
    )
    job.trainer().feed(job.usual_batches())  # Refuses rows that the mesh does not divide.
    return _with_evaluation(job, like=first_batch) if has_eval_data(problem) else job


def _with_evaluation(job: OwnJob, *, like: Any) -> OwnJob:
    config = job.config
    batch = config.eval.batch or max(
        config.train.batch // (config.train.groups or config.execution.microbatches), 1
    )
    held_out = held_out_of(config.model, like=like, batch=batch, max_examples=config.eval.max_examples)
    if config.eval.every == "auto":
        config = config.override({"eval.every": math.ceil(job.steps / MAX_EVALUATIONS)})
    metrics: dict[str, Metric] = {}
    for name, dataset in held_out.items():
        for rows in dataset.batch_of_each_size():
            metrics |= _abstract_metrics(job, dataset, rows, name=name)
    for name in metrics:
        require(
            name not in ("step", "dataset"),
            f"The loss returns a metric called {name!r}, which eval.jsonl needs for itself. Rename it.",
        )
    scores = [name for name in {"loss": None, **metrics} if "/" not in name]  # That means DATASET/SCORE.
    config = with_best_score(config, scores, list(held_out))
    return replace(job, config=_with_terms_best_low(config, loss_terms(metrics)), held_out=held_out)


def _abstract_metrics(job: OwnJob, dataset: HeldOut, rows: np.ndarray, *, name: str) -> Metrics:
    """Tracing the loss also finds rows that it cannot take, before any step is spent."""
    try:
        metrics: Metrics = jax.eval_shape(job.eval_metrics, job.abstract_state().model, dataset.take(rows))
    except Exception as error:
        shards = job.ctx.layout.batch_shards
        note = f"This is from the loss on {len(rows)} rows of the held-out dataset {name}."
        if len(rows) % shards:
            note += (
                f" If it needs a multiple of {shards}, as shard_map does, make eval.batch one, and pad "
                "the dataset to one with rows of weight 0."
            )
        error.add_note(note)
        raise
    return metrics


def _with_terms_best_low(config: RunConfig, terms: Collection[str]) -> RunConfig:
    """Training minimises a term of the loss, so that is best low, whatever the user calls it."""

    def is_unsigned_term(score: str) -> bool:
        _, _, name = score.rpartition("/")
        return name in terms and not lower_is_better(score)

    best = config.checkpoint.best
    target = config.eval.target
    if best and is_unsigned_term(best):
        config = config.override({"checkpoint.best": f"-{best}"})
    if target and is_unsigned_term(target[0]):
        config = config.override({"eval.stop_at": f"-{target[0]}={target[1]}"})
    return config


def _require_named_dimensions(problem: Problem) -> None:
    model = jax.eval_shape(lambda: problem.init(jax.random.key(0)))
    named = [param for param in named_params(model).values() if len(set(param.dims)) == len(param.dims)]
    require(
        len(named) == len(jax.tree.leaves(model)),
        "The optimizer settings are for ml.Params whose dimensions have distinct names. For others, give "
        f"{type(problem).__name__} a method optimizer() that returns one of optax's, or ml.muon.",
    )


def _refuse_unused(config: RunConfig, *, has_optimizer: bool) -> None:
    name = type(config.model).__name__
    if config.checkpoint.export == "best" and not has_eval_data(config.model):
        log.warning("The last step is exported, and not the best, as %s has no method eval_data().", name)
    defaults = settings.keys(own_config(config.model))
    for key, value in settings.keys(config).items():
        is_unused = settings.BUILT_IN_ONLY in settings.traits(config, key)
        if has_optimizer and key != "optimizer.clip":
            is_unused |= key.startswith("optimizer.") or key == "checkpoint.dtype"
        require(
            value == defaults[key] or not is_unused,
            f"{key} would do nothing for {name}, which brings its own. Leave it out.",
        )
        require(
            value == defaults[key] or not key.startswith("eval.") or has_eval_data(config.model),
            f"{key} needs held-out data. Give {name} a method eval_data(), or leave the setting out.",
        )
