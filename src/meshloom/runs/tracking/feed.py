"""The run's side: it starts a tracker's process and feeds it, and waits for it only at the end.

A library that hangs, crashes or changes global state then costs the run nothing.
"""

import collections
import contextlib
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.rundir.logs import Row
from meshloom.runs.tracking.request import Request

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_BATCHES = 2
_MAX_ROWS_BEHIND = 200_000
_LAST_WAIT_SECONDS = 60


def require_trackers(config: RunConfig) -> None:
    for tracker in config.track.to:
        spec = importlib.util.find_spec(tracker)
        require(
            spec and spec.origin,  # The folder wandb/ of an earlier run passes for a package with no origin.
            f"track.to={tracker} needs an extra. Run pip install 'meshloom[{tracker}]'.",
        )


class Trackers:
    def __init__(self, config: RunConfig, folder: Path, *, step: int) -> None:
        # Well within the deadline, which would take a longer wait for a stall.
        self._last_wait = min(_LAST_WAIT_SECONDS, config.execution.deadline_seconds / 4)
        self._feeds: list[_Feed] = []
        for tracker in dict.fromkeys(config.track.to):
            try:
                self._feeds.append(_Feed(_request(tracker, config, folder, step=step)))
            except OSError as error:
                _warn(tracker, f"could not be started ({error})")

    def row(self, row: Row) -> None:
        for feed in self._feeds:
            feed.add(row)

    def end(self, state: str, details: dict[str, Any]) -> None:
        feeds = self._feeds
        self._feeds = []
        for feed in feeds:
            feed.end(state, details)
        give_up = time.monotonic() + self._last_wait
        for feed in feeds:
            feed.wait(until=give_up)


class _Feed:
    """Lines of JSON go to the process: the request, batches of rows, and the end. Notices come back."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rows = collections.deque[Row]()
        self._ending: dict[str, Any] = {}
        self._has_ended = threading.Event()
        self._is_stopped = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshloom.runs.tracking.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the run, which then says how it ended.
        )
        threading.Thread(target=self._send, args=(self._process.stdin,), daemon=True).start()
        self._listener = threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True)
        self._listener.start()

    def add(self, row: Row) -> None:
        if len(self._rows) >= _MAX_ROWS_BEHIND:
            self._stop("has fallen too far behind")
        if not self._is_stopped:
            scalars = {key: value for key, value in row.items() if not isinstance(value, list)}
            self._rows.append({"time": time.time(), **scalars})

    def end(self, state: str, details: dict[str, Any]) -> None:
        self._ending = {"state": state, "details": details}
        self._has_ended.set()

    def wait(self, *, until: float) -> None:
        self._listener.join(max(0, until - time.monotonic()))
        if self._listener.is_alive():
            self._stop("did not finish in time")

    def _send(self, pipe: IO[bytes]) -> None:
        def write(message: Any) -> None:
            pipe.write(f"{json.dumps(message, default=str)}\n".encode())
            pipe.flush()

        with contextlib.suppress(OSError), pipe:  # The listener says why the process has gone.
            write(asdict(self._request))
            is_last = False
            while not is_last:
                is_last = self._has_ended.wait(_SECONDS_BETWEEN_BATCHES)
                write({"rows": [self._rows.popleft() for _ in range(len(self._rows))]})
            write(self._ending)

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError, TypeError):  # A start-up hook may have printed.
                    level, message = json.loads(line)
                    if level == logging.ERROR:
                        self._stop(message)
                    else:
                        log.log(level, "%s", message)
        if status := self._process.wait():
            self._stop(f"ended with status {status}")
        self._is_stopped = True

    def _stop(self, cause: str) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        _warn(self._request.tracker, cause)
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _request(tracker: str, config: RunConfig, folder: Path, *, step: int) -> Request:
    values = settings.keys(config)
    return Request(
        tracker=tracker,
        folder=str(folder),
        step=step,
        project=config.track.project,
        name=config.track.name,
        settings={key: value for key, value in values.items() if key != "out"},
        free=[key for key in values if settings.FREE in settings.traits(config, key)],
    )


def _warn(tracker: str, cause: str) -> None:
    log.warning("The tracker %s %s. The run is unharmed, and a resume sends what is missing.", tracker, cause)
