"""A run's metrics and scores, as JSON Lines and for TensorBoard."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from meshloom.data.jsonio import strict_json
from meshloom.data.tfrecord import frame

Row = dict[str, Any]


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events = folder / "tensorboard" / f"events.out.tfevents.{int(time.time())}.meshloom"
        self.events.parent.mkdir(exist_ok=True)
        _append(
            self.events, frame(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        )
        for name in ("metrics.jsonl", "eval.jsonl"):
            (folder / name).touch()

    def step(self, row: Row) -> None:
        self._write("metrics.jsonl", row, group="train")

    def evaluation(self, row: Row) -> None:
        self._write("eval.jsonl", row, group=row["dataset"])

    def _write(self, name: str, row: Mapping[str, Any], *, group: str) -> None:
        _append(self.folder / name, f"{strict_json(row)}\n".encode())
        event = Event(wall_time=time.time(), step=row["step"])
        for key, value in row.items():
            if key not in ("step", "time") and isinstance(value, int | float) and math.isfinite(value):
                event.summary.value.add(tag=f"{group}/{key}", simple_value=value)
        _append(self.events, frame(event.SerializeToString()))


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
