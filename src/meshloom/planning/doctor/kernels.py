"""The accelerator's kernels against the plain way: attention on each kind of spec, and the experts'."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

import jax

from meshloom.jobs.kernels.choice import PLATFORM_KERNELS
from meshloom.jobs.kernels.trials import grouped_trial, trial
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.spec import Feature
from meshloom.nn.context import Kernel
from meshloom.planning.doctor.finding import Finding

_FIX = (
    "Models that need this fall back to plain attention, which is right but slower. Upgrade JAX and its "
    "plugin, and see docs/accelerators.md for the devices that the kernel needs."
)


@dataclass(frozen=True, kw_only=True)
class Case:
    """The arguments of a trial."""

    causal: bool = False
    cross: bool = False
    head: int = 64
    group_size: int = 1
    features: frozenset[Feature] = frozenset()


CASES: Mapping[str, Case] = {
    "bidirectional": Case(),
    "causal": Case(causal=True),
    "cross": Case(cross=True),
    "grouped heads": Case(causal=True, head=128, group_size=4, features=frozenset({"grouped_query"})),
    "causal window": Case(causal=True, features=frozenset({"window"})),
    "two-sided window": Case(features=frozenset({"window"})),
    "bias": Case(features=frozenset({"bias"})),
    "soft cap": Case(causal=True, features=frozenset({"soft_cap"})),
    "dropout": Case(features=frozenset({"dropout"})),
}


def kernel_checks() -> dict[str, Callable[[], Finding]]:
    kernel = PLATFORM_KERNELS.get(jax.default_backend())
    if kernel is None:
        return {"attention": lambda: Finding("skipped", "There is no kernel for this kind of device.")}
    checks = {f"attention, {name}": functools.partial(_check, kernel, case) for name, case in CASES.items()}
    return {**checks, "experts": _check_experts}


def _check_experts() -> Finding:
    """Only a note, as most devices have no such kernel, and most models no experts."""
    if problem := grouped_trial("bfloat16"):
        return Finding("note", f"Experts would run in slow loops, because {problem}.")
    return Finding("ok", "The kernel for grouped products agrees with the loops, forward and back.")


def _check(kernel: Kernel, case: Case) -> Finding:
    if kernel == "cudnn" and "dropout" in case.features:
        kernel = "cudnn-dropout"
    if not case.features <= KERNELS[kernel].features:
        return Finding("skipped", f"The {kernel} kernel does not have this.")
    if problem := trial(kernel, dtype="bfloat16", **asdict(case)):
        return Finding("failed", f"{problem[0].upper()}{problem[1:]}.", _FIX)
    return Finding("ok", f"The {kernel} kernel agrees with plain attention, forward and back.")
