"""What a run watches for while it works: signals, and its own deadline."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

log = logging.getLogger(__name__)

_ADVICE = (
    "Another process or the storage has probably died or stalled. Resume the run; if it is only slow, raise "
    "execution.deadline."
)


class Signals:
    """Turns SIGTERM and Ctrl-C into a flag. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self.received = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {n: signal.signal(n, self._handle) for n in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)


class Watchdog:
    """Ends the process when it has made no progress for `deadline` seconds.

    A thread that is stuck in a collective cannot be interrupted, so there is no exception to raise.
    """

    def __init__(self, deadline: float, *, on_timeout: Callable[[str], None], advice: str = _ADVICE) -> None:
        self.deadline = deadline
        self._on_timeout = on_timeout
        self._advice = advice
        self._done = threading.Event()
        self.heartbeat("starting")

    def __enter__(self) -> Self:
        self.heartbeat("starting")
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def heartbeat(self, activity: str) -> None:
        """Progress was made, and `activity` comes next."""
        self._activity = activity
        self._idle = 0.0

    def _watch(self) -> None:
        # Ticks are counted, and not the clock, so that a laptop's sleep or Ctrl-Z is no stall.
        tick = min(self.deadline / 20, 1)
        while not self._done.wait(tick):
            self._idle += tick
            if self._idle > self.deadline:
                message = f"No progress for {self.deadline:g} s while {self._activity}. {self._advice}"
                log.error("%s", message)
                self._on_timeout(message)
                os._exit(1)
