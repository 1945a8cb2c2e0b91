"""Running every check in every process, and putting together what they find."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, get_args

from meshloom.config.run_config import blank_config
from meshloom.errors import InputError, RunError
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_devices
from meshloom.mesh.placement import check_mesh
from meshloom.planning.doctor import machine, speed
from meshloom.planning.doctor.finding import Finding, Status
from meshloom.planning.doctor.kernels import kernel_checks
from meshloom.planning.doctor.same_run import check_same_bits, check_same_run

log = logging.getLogger(__name__)

_FIX_FOR_START = "Check JAX_PLATFORMS, nvidia-smi, and that JAX's plugin has the release of jaxlib."
_FIX_FOR_CRASH = "Check that no other job holds the devices. On several GPUs, NCCL_DEBUG=INFO says more."


def doctor(settings: Mapping[str, Any], *, heartbeat: Callable[[str], None]) -> dict[str, Any]:
    """What `doctor --json` prints. The processes must have joined. `heartbeat` is told what comes next."""
    layout = blank_config("lm").override(settings).execution.layout
    try:
        layout.open()
    except InputError:
        raise
    except Exception as error:  # JAX has no one type for a back end that does not start.
        return _report([machine.describe([])], {"accelerator": _crash(error, fix=_FIX_FOR_START)})
    check_mesh(layout)

    machines = processes.gather(machine.describe(local_devices(layout)))
    findings = {
        "accelerator": _run(machine.check_accelerator),
        "processes": machine.check_alike(machines),
    }
    if findings["processes"].status == "failed":  # Any collective might hang.
        return _report(machines, findings)

    every_device = Layout(devices=layout.size)
    checks: dict[str, Callable[[], Finding]] = {
        "bfloat16": machine.check_bfloat16,
        "product": functools.partial(speed.check_product, every_device),
        "all-reduce": functools.partial(speed.check_all_reduce, every_device),
        **kernel_checks(),
        "same run": functools.partial(check_same_run, layout, settings),
        "same bits": functools.partial(check_same_bits, layout, settings),
    }
    for name, check in checks.items():
        log.info("Checking: %s.", name)
        heartbeat(f"checking {name}")
        findings[name] = _run(check)
    return _report(machines, findings)


def _run(check: Callable[[], Finding]) -> Finding:
    """The most serious of all processes' findings."""
    try:
        own = check()
    except (InputError, OSError):
        raise
    except Exception as error:
        own = _crash(error, fix=_FIX_FOR_CRASH)
    return most_serious([Finding(**each) for each in processes.gather(asdict(own))])


def most_serious(by_process: list[Finding]) -> Finding:
    worst = max(by_process, key=lambda finding: get_args(Status).index(finding.status))
    ranks = [rank for rank, finding in enumerate(by_process) if finding.status == worst.status]
    if len(ranks) == len(by_process):
        return worst
    where = (
        f"In process {ranks[0]}" if len(ranks) == 1 else f"In process {ranks[0]} and {len(ranks) - 1} more"
    )
    return replace(worst, detail=f"{where}: {worst.detail}")


def _crash(error: Exception, *, fix: str) -> Finding:
    first_line = str(error).strip().partition("\n")[0]
    detail = f"It did not run ({type(error).__name__}: {first_line})."
    if processes.count() > 1:  # The others may be in a collective, where no report can reach them.
        raise RunError(f"A check failed in process {processes.rank()}. {detail} {fix}") from error
    return Finding("failed", detail, fix)


def _report(machines: list[machine.Machine], findings: Mapping[str, Finding]) -> dict[str, Any]:
    return {
        "ok": all(finding.status != "failed" for finding in findings.values()),
        "processes": machines,
        "checks": [{"name": name, **asdict(finding)} for name, finding in findings.items()],
    }
