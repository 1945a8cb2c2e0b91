"""A run's event files for TensorBoard.

A live TensorBoard keeps its place in a file, and goes on to the next by name. So each start of a run writes
a new file, which begins by telling it to forget the steps that are done again.
"""

import html
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from meshloom.readers.formats.protobuf import DT_STRING, SESSION_START, event_class
from meshloom.readers.formats.tfrecord import frame, starts_with_record
from meshloom.rundir.log_files import cut_back, open_log
from meshloom.storage.files import write_atomically
from meshloom.storage.paths import children

# The files of earlier releases have no start's number, and sort first.
_EVENT_FILE = re.compile(r"events\.out\.tfevents(\.start(?P<start>\d+))?(-\d+)?\.meshloom")


class TensorBoard:
    """Opening it drops what was logged after step `keep`."""

    def __init__(self, folder: Path, *, keep: int) -> None:
        header = _record(file_version="brain.Event:2")
        earlier = _event_files(folder)
        for path in earlier:
            # Emptied and not deleted, as a live TensorBoard never gets past a file that has gone.
            cut_back(path, _steps, keep=keep, drop=lambda segment: write_atomically(segment, header))
        start = 1 + max(earlier.values(), default=0)
        name = f"events.out.tfevents.start{start:06}.meshloom"
        self._log = open_log(folder / "tensorboard" / name, header=header)
        if earlier:
            restart = _record(step=keep + 1, session_log={"status": SESSION_START})
            self._log.append(keep + 1, 2 * restart)  # It takes the first that it sees for the run's start.

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._log.append(step, _record(step=step, summary={"value": entries}))

    def samples(self, step: int, dataset: str, samples: Sequence[Mapping[str, str]]) -> None:
        blocks = ["\n".join(f"{name + ':':<12}{text}" for name, text in each.items()) for each in samples]
        shown = "\n\n".join(blocks)
        markup = f"<pre>{html.escape(shown)}</pre>"  # TensorBoard renders Markdown.
        entry = {
            "tag": f"{dataset}/samples",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": DT_STRING, "string_val": [markup.encode(errors="backslashreplace")]},
        }
        self._log.append(step, _record(step=step, summary={"value": [entry]}))

    def flush(self) -> None:
        self._log.flush()


def scalars_of(row: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers in a line of metrics.jsonl or eval.jsonl, as train/loss or DATASET/loss."""
    group = row.get("dataset", "train")
    return {
        f"{group}/{key}": float(value)
        for key, value in row.items()
        if key not in ("step", "time") and isinstance(value, int | float) and math.isfinite(value)
    }


def read_samples(folder: Path) -> dict[str, tuple[int, str]]:
    """For each dataset, the last step that has samples, and their text."""
    samples = {}
    for path in _event_files(folder):
        with path.open("rb") as file:
            for record in _payloads(file):
                if b"/samples" not in record:  # Far cheaper than parsing every step's scalars.
                    continue
                event = event_class().FromString(record)
                for value in event.summary.value:
                    for markup in value.tensor.string_val:
                        text = markup.decode(errors="replace").removeprefix("<pre>").removesuffix("</pre>")
                        samples[value.tag.removesuffix("/samples")] = (event.step, html.unescape(text))
    return samples


def _event_files(folder: Path) -> dict[Path, int]:
    """In order, each with the number of the start that wrote it."""
    matches = {path: _EVENT_FILE.fullmatch(path.name) for path in children(folder / "tensorboard")}
    return {path: int(match["start"] or 0) for path, match in matches.items() if match}


def _record(**fields: Any) -> bytes:
    return frame(event_class()(wall_time=time.time(), **fields).SerializeToString())


def _payloads(file: BinaryIO) -> Iterator[bytes]:
    while True:
        header = file.read(12)
        if not starts_with_record(header):
            return
        rest = file.read(int.from_bytes(header[:8], "little") + 4)
        if frame(rest[:-4]) != header + rest:
            return
        yield rest[:-4]


def _steps(file: BinaryIO) -> Iterator[int]:
    return (event_class().FromString(payload).step for payload in _payloads(file))
