"""How a contestant takes turns: it idles until the referee says go, does its steps, and reports the time."""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The referee reads standard output, so whatever a library prints goes to standard error instead.
_REPLIES = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

FOLDER = Path(sys.argv[1])
PLAN: dict[str, Any] = json.loads((FOLDER / "plan.json").read_text())


def reply(**message: Any) -> None:
    print(json.dumps(message), file=_REPLIES)


def turns() -> Iterator[range]:
    """The steps of each turn. The time until the next is asked for is that turn's time."""
    for line in sys.stdin:
        start = time.perf_counter()
        yield range(*json.loads(line))
        reply(seconds=time.perf_counter() - start)
