"""`meshloom doctor`."""

from collections.abc import Iterable
from dataclasses import dataclass

from meshloom.cli.commands.planning import Report, print_report, table
from meshloom.cli.job_flags import given_settings
from meshloom.cli.terminal import ExecutionFlags

_DEADLINE = "5m"
_ADVICE = (
    "Most often the devices cannot reach each other. On GPUs, NCCL_DEBUG=INFO shows the route, and "
    "NCCL_SOCKET_IFNAME chooses it. If the check is only slow, raise execution.deadline."
)


@dataclass(frozen=True, kw_only=True)
class Doctor(ExecutionFlags):
    """Check that training works on this machine or cluster. It needs no data and no network."""

    def __call__(self) -> int:
        from meshloom.config.run_config import blank_config
        from meshloom.mesh import processes
        from meshloom.planning.doctor.report import doctor
        from meshloom.runs.watch import Watchdog

        settings = {"execution.deadline": _DEADLINE} | given_settings(self)
        deadline = blank_config("lm").override(settings).execution.deadline_seconds
        processes.join(deadline=deadline)
        with Watchdog(deadline, on_timeout=lambda _: None, advice=_ADVICE) as watchdog:
            report = doctor(settings, heartbeat=watchdog.heartbeat)
        print_report(report, _lines, as_json=self.json)
        processes.gather(None)  # A process that left first with status 1 would end the one that prints.
        return 0 if report["ok"] else 1


def _lines(report: Report) -> Iterable[str]:
    from meshloom.planning.doctor.machine import summary_of_devices

    machines = report["processes"]
    yield ", ".join(f"{name} {version}" for name, version in machines[0]["versions"].items())
    rows = [(str(rank), x["host"], summary_of_devices(x["devices"])) for rank, x in enumerate(machines)]
    yield from ("", *table(("process", "host", "devices"), rows), "")

    rows = []
    for check in report["checks"]:
        rows.append((check["name"], check["status"], check["detail"]))
        if check["fix"]:
            rows.append(("", "", check["fix"]))
    yield from (*table(("check", "result", ""), rows), "")
    failed = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    yield f"Failed: {'; '.join(failed)}." if failed else "Nothing is wrong."
