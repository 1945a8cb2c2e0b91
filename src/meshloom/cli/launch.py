"""`meshloom launch`."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from meshloom.errors import require
from meshloom.mesh.cluster import COORDINATOR, COUNT, RANK

_GRACE_SECONDS = 10
_STOPPED = 75


@dataclass(frozen=True)
class Launch:
    """Run a command as several processes on this machine: launch -n 2 -- train bert-pretrain"""

    command: Annotated[Positional[tuple[str, ...]], arg(metavar="-- COMMAND...")]
    """What would follow `meshloom`."""
    processes: Annotated[int, arg(aliases=["-n"], metavar="N")]
    """How many. With GPUs, each takes one."""

    def __call__(self) -> int:
        require(1 <= self.processes <= 256, f"-n is {self.processes}. It must be from 1 to 256.")
        command = self.command[1:] if self.command[:1] == ("meshloom",) else self.command
        require(command, "Give a command after --, as in: meshloom launch -n 2 -- train bert-pretrain ...")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {COORDINATOR: f"127.0.0.1:{probe.getsockname()[1]}", COUNT: str(self.processes)}
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "meshloom", *command],
                env=os.environ | job | {RANK: str(rank), "JAX_LOCAL_DEVICE_IDS": str(rank)},
                stdout=sys.stdout,
                start_new_session=True,  # Or Ctrl-C would reach each twice: from the terminal, and from here.
                preexec_fn=_die_with_parent,
            )
            for rank in range(self.processes)
        ]

        def forward(number: int, _: object) -> None:
            for child in children:
                child.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, forward)
        return _wait(children)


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
