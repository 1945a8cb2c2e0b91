"""How a contestant takes turns: it idles until the referee says go, does its steps, and reports the time."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The referee reads standard output, so whatever a library prints goes to standard error instead.
_REPLIES = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

FOLDER = Path(sys.argv[1])
OPTIONS = sys.argv[2:]
PLAN: dict[str, Any] = json.loads((FOLDER / "plan.json").read_text())


def reply(**message: Any) -> None:
    print(json.dumps(message), file=_REPLIES)


def prove(work: Callable[[], Any], *, on_gpu: bool) -> None:
    """Show what this contestant computes. The time that takes is not part of its start."""
    start = time.perf_counter()
    reply(proof=work(), on_gpu=on_gpu, seconds=time.perf_counter() - start)


def turns() -> Iterator[range]:
    """The steps of each turn. The time until the next is asked for is that turn's time."""
    while steps := json.loads(sys.stdin.readline()):
        start = time.perf_counter()
        yield range(*steps)
        reply(seconds=time.perf_counter() - start)


def process_memory() -> int:
    """The most so far. `getrusage` would start from that of the referee."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
