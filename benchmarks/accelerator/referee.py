"""Each side is a process of its own, which idles until it is given a turn. side.py is the other end."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

OURS = "meshloom"
PEER = "pytorch"
_HERE = Path(__file__).resolve().parent
_SCRIPTS = {OURS: _HERE / "ours.py", PEER: _HERE / "peer.py"}
_SOURCE = _HERE.parents[1] / "src"


class Failure(Exception):
    pass


class Side:
    def __init__(self, name: str, python: str, folder: Path, *, on_cpu: bool, shares_card: bool) -> None:
        self.name = name
        self._log = folder / f"{name}.log"
        self._began = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, _SCRIPTS[name], folder],
                env=_environment(on_cpu=on_cpu, shares_card=shares_card),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def start(self) -> dict[str, Any]:
        """Waits until the side has compiled and warmed up."""
        return self._receive() | {"start_seconds": time.perf_counter() - self._began}

    def turn(self, steps: int) -> float:
        return self._ask(steps)["seconds"]

    def finish(self) -> dict[str, Any]:
        return self._ask(0)

    def close(self) -> None:
        """Its memory is free when this returns."""
        self._process.kill()
        self._process.communicate()

    def _ask(self, steps: int) -> dict[str, Any]:
        try:
            self._process.stdin.write(b"%d\n" % steps)
        except BrokenPipeError:
            raise self._failure() from None
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise self._failure()

    def _failure(self) -> Failure:
        status = self._process.wait()
        return Failure(f"{self.name} ended with status {status}:\n{self._log.read_text()[-3000:]}")


def _environment(*, on_cpu: bool, shares_card: bool) -> dict[str, str]:
    defaults = {
        # Neither allocator gives memory back, so each side keeps to its half.
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5" if shares_card else "0.9",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    fixed = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SOURCE), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "HF_HUB_OFFLINE": "1",
    }
    if on_cpu:
        fixed |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return defaults | dict(os.environ) | fixed
