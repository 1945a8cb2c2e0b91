"""`meshloom launch`."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from meshloom.cli.restarts import same_run
from meshloom.errors import require
from meshloom.mesh.cluster import COORDINATOR, COUNT, LOCAL_DEVICES, RANK

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10
_BAD_INPUT = 2
_STOPPED = 75
_INTERRUPTED = 130
_STOPS = (_STOPPED, _INTERRUPTED, -signal.SIGTERM, -signal.SIGINT)


@dataclass(frozen=True)
class Launch:
    """Run a command as several processes on this machine: launch -n 2 -- train bert-pretrain"""

    command: Annotated[Positional[tuple[str, ...]], arg(metavar="-- COMMAND...")]
    """What would follow `meshloom`."""
    processes: Annotated[int, arg(aliases=["-n"], metavar="N")]
    """How many. With GPUs, each takes one."""
    restarts: Annotated[int, arg(metavar="N")] = 0
    """After a failure, start them all again, up to this many times. A run goes on from its checkpoint."""

    def __call__(self) -> int:
        require(1 <= self.processes <= 256, f"-n is {self.processes}. It must be from 1 to 256.")
        require(self.restarts >= 0, f"--restarts is {self.restarts}. It must be 0 or more.")
        command = self.command[1:] if self.command[:1] == ("meshloom",) else self.command
        require(command, "Give a command after --, as in: meshloom launch -n 2 -- train bert-pretrain ...")
        group = _Group(self.processes)
        if not self.restarts:
            return group.run(command)
        with same_run(command) as next_command:
            status = group.run(next_command())
            for restart in range(1, self.restarts + 1):
                if group.is_stopped or status in (0, _BAD_INPUT):
                    break
                log.warning("Starting the processes again: restart %s of %s.", restart, self.restarts)
                status = group.run(next_command())
        return status


class _Group:
    """The processes. They are sent the signals that this one gets."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._children: list[subprocess.Popen[bytes]] = []
        self._signal: int | None = None

    def run(self, command: Sequence[str]) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._forward)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {COORDINATOR: f"127.0.0.1:{probe.getsockname()[1]}", COUNT: str(self._count)}
        self._children = [
            subprocess.Popen(
                [sys.executable, "-m", "meshloom", *command],
                env=os.environ | job | {RANK: str(rank), LOCAL_DEVICES: str(rank)},
                stdout=sys.stdout,
                start_new_session=True,  # Or Ctrl-C would reach each twice: from the terminal, and from here.
                preexec_fn=_die_with_parent,
            )
            for rank in range(self._count)
        ]
        if self._signal:  # It came while they were being started.
            self._forward(self._signal, None)
        return _wait(self._children)

    @property
    def is_stopped(self) -> bool:
        """Whether someone asked this process, or one of the others, to stop."""
        return bool(self._signal) or any(child.returncode in _STOPS for child in self._children)

    def _forward(self, number: int, _: object) -> None:
        self._signal = number
        for child in self._children:
            child.send_signal(number)


def _wait(children: list["subprocess.Popen[bytes]"]) -> int:
    """The status of the first to fail. The others get a moment to say what they saw, and are then killed."""
    while True:
        statuses = [child.poll() for child in children]
        if failed := [rank for rank, status in enumerate(statuses) if status not in (None, 0, _STOPPED)]:
            break
        if None not in statuses:
            return max(child.returncode for child in children)
        time.sleep(0.05)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(child.poll() is None for child in children):
        time.sleep(0.05)
    for child in children:
        child.kill()
        child.wait()
    status = children[failed[0]].returncode
    if status < 0:
        print(f"error: Process {failed[0]} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    return max(status, 1)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
