"""Setting up an exact run: its groups, and what must stay as it is for its bits to."""

import logging
import math
import os
import platform
import re
from dataclasses import replace
from pathlib import Path

import jax

from meshloom.config.run_config import RunConfig
from meshloom.jobs.versions import accelerator_libraries, library_versions
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.exact.replicas import Replicas, count_replicas, processes_of
from meshloom.mesh.layout import Layout
from meshloom.mesh.tuning import tuning
from meshloom.nn.context import Context
from meshloom.rundir.directory import Exactness

log = logging.getLogger(__name__)

Conditions = dict[str, str]

_USUAL_GROUPS = 8
_MIN_GROUP_TOKENS = 1024  # With fewer, reading the weights and adding the gradient count.
_VECTOR_FLAGS = r"avx\w*|amx\w*|fma|f16c|asimd\w*|sve\w*|bf16|i8mm"


def computing_layout(config: RunConfig, layout: Layout) -> Layout:
    """What a model's programs see of the mesh: all of it, or in an exact run one replica."""
    return Replicas(layout).first if config.train.exact else layout


def with_exact_execution(config: RunConfig) -> RunConfig:
    """Groups take the place of microbatches, and the host directs each step."""
    if not config.train.exact:
        return config
    if config.execution.microbatches > 1:
        log.info("An exact run takes a step in groups, and not microbatches. See train.exact_groups.")
    return replace(config, execution=replace(config.execution, microbatches=1, steps_per_dispatch=1))


def with_groups(config: RunConfig, layout: Layout, *, rows: int, tokens: float | None = None) -> RunConfig:
    """For steps of about so many rows and tokens. The mesh must have no say in this."""
    if not config.train.exact or config.train.exact_groups != "auto":
        return config
    groups = _USUAL_GROUPS
    if tokens is not None:
        fewest = math.ceil(tokens / tuning(layout).max_group_tokens)
        groups = max(min(groups, int(tokens // _MIN_GROUP_TOKENS)), fewest)
        groups = 1 << (groups - 1).bit_length()  # Which most meshes divide.
    return config.override({"train.exact_groups": min(groups, rows)})


def warn_of_idle_replicas(config: RunConfig, layout: Layout) -> None:
    groups = config.train.groups
    replicas = count_replicas(layout)
    if groups and groups < replicas:
        log.warning(
            "train.exact_groups is %s, so %s of the mesh's %s replicas will idle. A new run can have more, "
            "with --set train.exact_groups=%s and as large a --batch.",
            groups,
            replicas - groups,
            replicas,
            replicas,
        )


def exactness_of(ctx: Context) -> Exactness:
    """Of a replica. On one device, rules do nothing."""
    replica = ctx.layout
    kernels = {"the experts' kernel": "Hopper's"} if ctx.grouped_kernel else {}
    return Exactness(str(replica) if replica.size > 1 else "one device", _conditions(replica) | kernels)


def _conditions(layout: Layout) -> Conditions:
    flags = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if "device_count" not in flag]
    versions = library_versions() | (accelerator_libraries() if on_accelerator() else {})
    del versions["orbax-checkpoint"]
    found = {
        "processor": layout.open()[0].device_kind if on_accelerator() else _cpu_kind(),
        **versions,
        "XLA_FLAGS": " ".join(sorted(flags)),
        "jax_default_prng_impl": jax.config.values["jax_default_prng_impl"],
    }
    if layout.size > 2:  # Between processes, the terms of a sum come in another order.
        found["processes in a replica"] = str(len(processes_of(layout)))
    return found


def differences(recorded: Conditions, present: Conditions) -> list[str]:
    return [
        f"{name} is {present.get(name) or 'none'} here, and was {recorded.get(name) or 'none'}"
        for name in recorded | present
        if recorded.get(name) != present.get(name)
    ]


def _cpu_kind() -> str:
    """Cloud machines give several generations one name, so the model's number and its vector units count."""
    description = Path("/proc/cpuinfo")
    text = description.read_text().partition("\n\n")[0] if description.exists() else platform.processor()
    facts = re.findall(
        r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*: (.*)", text, re.MULTILINE
    )
    flags = sorted(word for word in text.split() if re.fullmatch(_VECTOR_FLAGS, word))
    return " ".join([platform.system(), platform.machine(), *facts, *flags])
