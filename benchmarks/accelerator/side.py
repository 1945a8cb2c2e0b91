"""What both sides do: warm up, and then take the turns that the referee gives."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

# The referee reads standard output, so whatever a library prints goes to standard error instead.
_REPLIES = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

FOLDER = Path(sys.argv[1])
PLAN: dict[str, Any] = json.loads((FOLDER / "plan.json").read_text())


class Outcome(NamedTuple):
    loss: float
    grad_norm: float


def take_turns(
    train: Callable[[int], Outcome],
    *,
    describe: Callable[[], dict[str, Any]],
    profile: Callable[[Callable[[], Outcome]], Iterable[tuple[str, float]]],
) -> None:
    """`train` takes that many steps, waits for them, and gives the outcome of the last.

    `profile` calls a function, and gives the name and the seconds of each kernel that it launched.
    """
    first_steps = [train(1)._asdict() for _ in range(PLAN["warm_up"])]
    _reply(first_steps=first_steps, **describe())
    while steps := int(sys.stdin.readline() or 0):
        start = time.perf_counter()
        outcome = train(steps)
        _reply(seconds=time.perf_counter() - start)
    kernels: Counter[str] = Counter()
    if steps := PLAN["profiled_steps"]:
        for name, seconds in profile(lambda: train(steps)):
            kernels[name] += 1000 * seconds / steps
    _reply(last_step=outcome._asdict(), kernel_milliseconds=dict(kernels.most_common()), **describe())


def _reply(**message: Any) -> None:
    print(json.dumps(message), file=_REPLIES)
