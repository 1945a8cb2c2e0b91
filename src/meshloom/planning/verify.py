"""`meshloom verify`: a few steps of one job on several layouts, and where they first part."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import optax

from meshloom.arguments import checked
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.compiled_programs import keep_compiled_programs
from meshloom.jobs.job import Job
from meshloom.jobs.task_job import open_job
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh, parse_rules, rules_suit
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.placement import as_params, to_host
from meshloom.planning.bits.layouts import verify_bits
from meshloom.planning.search import with_planned_mesh
from meshloom.planning.verdict import relative_differences, verdict

log = logging.getLogger(__name__)

# Promise 1's.
FIRST_LOSS = 1e-5
LOSSES = 1e-4
GRADIENT = 1e-4
_NOISE = 1e-6  # Of the whole gradient. Some tensors, such as the keys' bias, have only rounding for one.
_COMPARABLE = {"train.dtype": "float32", "execution.steps_per_dispatch": 1}


class _Trial(NamedTuple):
    gradients: dict[str, np.ndarray]
    losses: np.ndarray


@checked
def verify(
    config: RunConfig, layouts: Sequence[str | Layout], *, steps: int = 5, rules: str | None = None
) -> dict[str, Any]:
    """What `verify --json` prints. Each layout is compared with the first, and a lone one with the plainest.

    A mesh takes those `rules`, or else those of the config, whose axes it has.
    With `exact`, it compares bits.
    """
    require(layouts, "Name the layouts to compare, as in --mesh data=4 --mesh tensor=2.")
    require(steps > 0, f"--steps is {steps}. It must be 1 or more.")
    require(
        config.train.exact or config.train.dtype in ("auto", "float32"),
        "Only float32 is precise enough to verify. Leave out --dtype, or add --exact.",
    )
    processes.join()
    keep_compiled_programs(config.cache)
    rules = rules or config.execution.rules
    devices = config.execution.devices
    chosen = [each if isinstance(each, Layout) else _with_rules(each, rules) for each in layouts]
    used = {dim for layout in chosen for dim in parse_rules(layout.rules)}
    for dim in parse_rules(rules):
        require(dim in used, f"The rule for {dim} names an axis that none of the meshes has. Add it to one.")
    counts = [each.devices or math.prod(each.sizes.values()) for each in chosen if _is_sized(each)]
    most = max([*counts, devices or 0]) or None
    Layout(devices=most).open()  # Virtual devices are made only once.
    configs = [_on(config, each if _is_sized(each) else replace(each, devices=most)) for each in chosen]
    if config.train.exact:
        return verify_bits(configs, steps=steps)
    configs = [each.override(_COMPARABLE) for each in configs]
    # A fault that comes with microbatches would be in every run alike, so the reference has none.
    plain = Layout(devices=None if on_accelerator() else processes.count())
    reference = _on(configs[0], plain) if len(chosen) == 1 else configs[0]
    reference = reference.override({"execution.microbatches": 1, "execution.remat": "none"})

    if reference != configs[0]:
        configs.insert(0, reference)

    jobs = [open_job(with_planned_mesh(each)) for each in configs]  # Any misfit is found before compiling.
    require(len(set(map(_name, jobs))) > 1, "That is only one layout. Add another --mesh, or --devices.")
    trials = (_run_trial(job, steps) for job in jobs)
    first = next(trials)
    names = list(map(_name, jobs))
    compared = [{"mesh": name} | _compare(first, each) for name, each in zip(names[1:], trials, strict=True)]
    return verdict(compared, reference=names[0], steps=len(first.losses))


def _is_sized(layout: Layout) -> bool:
    return layout.devices is not None or layout.mesh not in (None, "auto")


def _name(job: Job) -> str:
    execution = job.config.execution
    details = []
    if execution.rules:
        details.append(f"rules {execution.rules}")
    if execution.remat != "none":
        details.append(f"remat={execution.remat}")
    if execution.microbatches > 1:
        details.append(f"{execution.microbatches} microbatches")
    mesh = format_mesh(job.layout.sizes)
    return f"{mesh} ({', '.join(details)})" if details else mesh


def _with_rules(mesh: str, rules: str | None) -> Layout:
    kept = [rule for rule in (rules or "").split(",") if rules_suit(rule, mesh)]
    return Layout(mesh, rules=",".join(kept) or None)


def _on(config: RunConfig, layout: Layout) -> RunConfig:
    where = {f"execution.{name}": getattr(layout, name) for name in ("mesh", "devices", "rules")}
    return config.override(where)


def _run_trial(job: Job, steps: int) -> _Trial:
    """The gradient is caught on its way into the optimizer, so it is that of a real step."""
    log.info("Running on %s.", _name(job))
    catch = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
    optimizer = optax.chain(catch, job.blueprint.optimizer)
    job = replace(job, blueprint=replace(job.blueprint, optimizer=optimizer))
    job.prepare(steps=steps)
    gradients = {}
    losses = []
    clip = job.config.optimizer.clip
    for step in job.trainer().steps(job.initial_state(), job.batches, until=min(steps, job.steps)):
        losses.append(step.metrics["loss"])
        if step.number == 1:
            # Clipping would hide a gradient that is scaled wrongly. One that was not finite was not kept.
            norm = step.metrics["grad_norm"]
            scale = max(norm / (clip or math.inf), 1) if math.isfinite(norm) else math.nan
            caught = as_params(job.layout, step.state.optimizer_state[0])
            gradients = {path: to_host(job.layout, param) * scale for path, param in caught.items()}
    return _Trial(gradients, np.array(losses))


def _compare(expected: _Trial, actual: _Trial) -> dict[str, Any]:
    def norm(x: np.ndarray) -> float:
        return float(np.linalg.norm(x.astype(np.float64)))

    floor = max(_NOISE / GRADIENT * math.hypot(*map(norm, expected.gradients.values())), 1e-30)
    errors = {p: norm(actual.gradients[p] - x) / max(norm(x), floor) for p, x in expected.gradients.items()}
    tensors = {path: error for path, error in errors.items() if not error <= GRADIENT}
    losses = relative_differences(expected.losses, actual.losses)
    steps = [n for n, error in enumerate(losses, 1) if not error <= (FIRST_LOSS if n == 1 else LOSSES)]
    names = [path or "the model" for path in tensors]  # One that is a lone array has no path.
    return {
        "first_difference": next(iter([*names, *(f"the loss of step {n}" for n in steps)]), None),
        "max_gradient_difference": float(np.max(list(errors.values()))),
        "max_loss_difference": float(losses.max()),
        "tensors": tensors,
    }
