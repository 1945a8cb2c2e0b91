"""A run's logs: metrics, scores and events as JSON Lines, and the first two for TensorBoard."""

import contextlib
import html
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from meshloom.readers.protobuf import DT_STRING, event_class
from meshloom.readers.tfrecord import frame, starts_with_record
from meshloom.storage.files import write_atomically
from meshloom.storage.json_files import strict_json
from meshloom.storage.paths import children, is_remote, remove

Row = dict[str, Any]
Entries = Callable[[BinaryIO], Iterator[int]]
"""Reads a log's entries one at a time, and yields the step of each whole one."""

_SECONDS_BETWEEN_UPLOADS = 60
_TENSORBOARD = "tensorboard/events.out.tfevents.meshloom"


class _File:
    """A log on a disk, cut back to step `keep` and appended to."""

    def __init__(self, path: Path, entries: Entries, *, keep: float, header: bytes = b"") -> None:
        path.parent.mkdir(exist_ok=True)
        self.path = path
        end = 0
        with path.open("a+b") as file:
            file.seek(0)
            for step in entries(file):
                if step > keep:
                    break
                end = file.tell()
            file.truncate(end)
            if end == 0:
                file.write(header)

    def append(self, step: int, entry: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(entry)

    def flush(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


class _Segments:
    """A log on an object store, which cannot append: metrics-0000000101.jsonl starts with step 101.

    Each checkpoint ends a segment, so cutting back to one only ever deletes whole segments.
    """

    def __init__(self, path: Path, entries: Entries, *, keep: float, header: bytes = b"") -> None:
        self.path = path
        self.header = header
        self.first = 0
        self.pending = bytearray()
        for file in children(path.parent):
            stem, _, number = file.stem.rpartition("-")
            if stem == path.stem and number.isdecimal() and int(number) > keep:
                remove(file)

    def append(self, step: int, entry: bytes) -> None:
        if not self.pending:
            self.first = step
        self.pending += entry

    def flush(self) -> None:
        if self.pending:
            name = f"{self.path.stem}-{self.first:010}{self.path.suffix}"
            write_atomically(self.path.with_name(name), self.header + self.pending)
            self.pending.clear()


class Logs:
    """Opening them drops what was logged after `step`, since the run is about to do those steps again."""

    def __init__(self, folder: Path, *, step: int) -> None:
        log = _Segments if is_remote(folder) else _File
        keep = step or -1
        self._metrics = log(folder / "metrics.jsonl", _jsonl_steps, keep=keep)
        self._scores = log(folder / "eval.jsonl", _jsonl_steps, keep=keep)
        self._mistakes = log(folder / "mistakes.jsonl", _jsonl_steps, keep=keep)
        self._events = log(folder / "events.jsonl", _jsonl_steps, keep=math.inf)
        header = frame(event_class()(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._tensorboard = log(folder / _TENSORBOARD, _tensorboard_steps, keep=keep, header=header)
        self._folder = folder
        self._log_class = log
        self._mlperf: _File | _Segments | None = None
        self._remote = is_remote(folder)
        self._flushed = time.monotonic()

    def step(self, row: Row) -> None:
        # Before the row and not after, so that no step is split between two segments.
        if self._remote and time.monotonic() - self._flushed > _SECONDS_BETWEEN_UPLOADS:
            self.flush()
        self._metrics.append(row["step"], _line(row))
        self._tensorboard.append(row["step"], _scalar_event(row, group="train"))

    def evaluation(
        self, row: Row, samples: Sequence[Mapping[str, str]] = (), mistakes: Sequence[Row] = ()
    ) -> None:
        if mistakes:
            self._mistakes.append(
                row["step"], _line({"step": row["step"], "dataset": row["dataset"], "mistakes": mistakes})
            )
        self._scores.append(row["step"], _line(row))
        self._tensorboard.append(row["step"], _scalar_event(row, group=row["dataset"]))
        if samples:
            texts = _text_event(samples, tag=f"{row['dataset']}/samples", step=row["step"])
            self._tensorboard.append(row["step"], texts)

    def event(self, kind: str, step: int, **details: Any) -> None:
        line = _line({"event": kind, "step": step, "time": time.time(), **details})
        self._events.append(time.time_ns(), line)  # Steps can repeat here, so segments go by the time.
        self._events.flush()

    def mlperf(self, line: str) -> None:
        self._mlperf = self._mlperf or self._log_class(
            self._folder / "mlperf.log", _text_steps, keep=math.inf
        )
        self._mlperf.append(time.time_ns(), f"{line}\n".encode())
        self._mlperf.flush()

    def flush(self) -> None:
        for log in (self._metrics, self._scores, self._mistakes, self._tensorboard):
            log.flush()
        self._flushed = time.monotonic()


def read_log(folder: Path, name: str) -> Iterator[Row]:
    """The lines of metrics, eval, mistakes or events, also while the run is writing them."""
    for path in _log_files(folder / f"{name}.jsonl"):
        with path.open("rb") as file:
            yield from _rows(file)


def read_samples(folder: Path) -> dict[str, tuple[int, str]]:
    """For each dataset, the last step that has samples, and their text."""
    samples = {}
    for path in _log_files(folder / _TENSORBOARD):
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


def _log_files(log: Path) -> list[Path]:
    """A log's file, or its segments in order."""
    named = re.compile(rf"{re.escape(log.stem)}(-\d+)?{re.escape(log.suffix)}")
    return [path for path in children(log.parent) if named.fullmatch(path.name)]


def _line(row: Row) -> bytes:
    return f"{strict_json(row)}\n".encode()


def _scalar_event(row: Row, *, group: str) -> bytes:
    event = event_class()(wall_time=time.time(), step=row["step"])
    for key, value in row.items():
        if key not in ("step", "time") and isinstance(value, int | float) and math.isfinite(value):
            event.summary.value.add(tag=f"{group}/{key}", simple_value=value)
    return frame(event.SerializeToString())


def _text_event(samples: Sequence[Mapping[str, str]], *, tag: str, step: int) -> bytes:
    event = event_class()(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    blocks = ["\n".join(f"{name + ':':<12}{text}" for name, text in each.items()) for each in samples]
    shown = "\n\n".join(blocks)
    # TensorBoard renders Markdown.
    value.tensor.string_val.append(f"<pre>{html.escape(shown)}</pre>".encode(errors="backslashreplace"))
    return frame(event.SerializeToString())


def _rows(file: BinaryIO) -> Iterator[Row]:
    for line in _complete_lines(file):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A line that someone edited is skipped.
            row = json.loads(line)
            if isinstance(row["step"], int):
                yield row


def _complete_lines(file: BinaryIO) -> Iterator[bytes]:
    """The last line may be half written."""
    return itertools.takewhile(lambda line: line.endswith(b"\n"), iter(file.readline, b""))


def _jsonl_steps(file: BinaryIO) -> Iterator[int]:
    return (row["step"] for row in _rows(file))


def _text_steps(file: BinaryIO) -> Iterator[int]:
    """For a log whose lines have no step."""
    return (0 for _ in _complete_lines(file))


def _payloads(file: BinaryIO) -> Iterator[bytes]:
    while True:
        header = file.read(12)
        if not starts_with_record(header):
            return
        rest = file.read(int.from_bytes(header[:8], "little") + 4)
        if frame(rest[:-4]) != header + rest:
            return
        yield rest[:-4]


def _tensorboard_steps(file: BinaryIO) -> Iterator[int]:
    return (event_class().FromString(payload).step for payload in _payloads(file))
