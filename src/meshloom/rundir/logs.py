"""A run's logs: metrics, scores and events as JSON Lines, and the first two for TensorBoard."""

import contextlib
import io
import itertools
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from meshloom.rundir.log_files import Entries, Log, cut_back, log_files, open_log
from meshloom.rundir.tensorboard import TensorBoard, scalars_of
from meshloom.storage.json_files import strict_json
from meshloom.storage.paths import is_remote

Row = dict[str, Any]

_SECONDS_BETWEEN_UPLOADS = 60
_SEGMENTS_AT_ONCE = 16
_GAPS_NAMED = 5


class Logs:
    """Opening them drops what was logged after `step`, since the run is about to do those steps again."""

    def __init__(self, folder: Path, *, step: int) -> None:
        keep = step or -1
        self._metrics = _reopen(folder / "metrics.jsonl", _jsonl_steps, keep=keep)
        self._scores = _reopen(folder / "eval.jsonl", _jsonl_steps, keep=keep)
        self._mistakes = _reopen(folder / "mistakes.jsonl", _jsonl_steps, keep=keep)
        self._fingerprints: Log | None = None
        for file in log_files(folder / "fingerprints.jsonl"):
            cut_back(file, _jsonl_steps, keep=keep)
        self._events = _reopen(folder / "events.jsonl", _jsonl_steps, keep=math.inf)
        self._tensorboard = TensorBoard(folder, keep=keep)
        self._folder = folder
        self._mlperf: Log | None = None
        self._remote = is_remote(folder)
        self._flushed = time.monotonic()

    def step(self, row: Row) -> None:
        # Before the row and not after, so that no step is split between two segments.
        if self._remote and time.monotonic() - self._flushed > _SECONDS_BETWEEN_UPLOADS:
            self.flush()
        self._metrics.append(row["step"], _line(row))
        self._tensorboard.scalars(row["step"], scalars_of(row))

    def fingerprints(self, step: int, tensors: Mapping[str, str]) -> None:
        self._fingerprints = self._fingerprints or open_log(self._folder / "fingerprints.jsonl")
        self._fingerprints.append(step, _line({"step": step, "tensors": tensors}))

    def evaluation(
        self, row: Row, samples: Sequence[Mapping[str, str]] = (), mistakes: Sequence[Row] = ()
    ) -> None:
        if mistakes:
            self._mistakes.append(
                row["step"], _line({"step": row["step"], "dataset": row["dataset"], "mistakes": mistakes})
            )
        self._scores.append(row["step"], _line(row))
        self._tensorboard.scalars(row["step"], scalars_of(row))
        if samples:
            self._tensorboard.samples(row["step"], row["dataset"], samples)

    def event(self, kind: str, step: int, **details: Any) -> None:
        line = _line({"event": kind, "step": step, "time": time.time(), **details})
        self._events.append(time.time_ns(), line)  # Steps can repeat here, so segments go by the time.
        self._events.flush()

    def mlperf(self, line: str) -> None:
        self._mlperf = self._mlperf or _reopen(self._folder / "mlperf.log", _text_steps, keep=math.inf)
        self._mlperf.append(time.time_ns(), f"{line}\n".encode())
        self._mlperf.flush()

    def flush(self) -> None:
        for log in filter(
            None, (self._metrics, self._scores, self._mistakes, self._fingerprints, self._tensorboard)
        ):
            log.flush()
        self._flushed = time.monotonic()


def read_log(folder: Path, name: str) -> Iterator[Row]:
    """The lines of metrics, eval, mistakes, fingerprints or events, also while the run is writing them."""
    paths = log_files(folder / f"{name}.jsonl")
    if is_remote(folder):
        for segment in _download(paths):
            yield from _rows(io.BytesIO(segment))
        return
    for path in paths:
        with path.open("rb") as file:
            yield from _rows(file)


def read_tail(folder: Path, name: str, *, size: int) -> list[Row]:
    """The lines in a log's last `size` bytes, and in no more than its last few segments."""
    tail = b""
    for path in reversed(log_files(folder / f"{name}.jsonl")[-_SEGMENTS_AT_ONCE:]):
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(max(0, end + len(tail) - size))
            tail = file.read() + tail
        if len(tail) >= size:
            break
    return list(_rows(io.BytesIO(tail)))  # The first line may be cut, and is then no JSON.


def describe_gaps(steps: Iterable[int], *, until: int) -> str | None:
    """Says which steps from 1 to `until` are not among the `steps` of metrics.jsonl, if any."""
    gaps = []
    expected = 1
    for step in sorted({step for step in steps if 0 < step <= until} | {until + 1}):
        if step > expected:
            gaps.append(f"{expected:,}" if step == expected + 1 else f"{expected:,} to {step - 1:,}")
        expected = step + 1
    if not gaps:
        return None
    more = f", and has {len(gaps) - _GAPS_NAMED:,} more gaps" if len(gaps) > _GAPS_NAMED else ""
    return f"metrics.jsonl lacks step {'; '.join(gaps[:_GAPS_NAMED])}{more}."


def _reopen(path: Path, entries: Entries, *, keep: float) -> Log:
    for file in log_files(path):
        cut_back(file, entries, keep=keep)
    return open_log(path)


def _download(segments: Sequence[Path]) -> Iterator[bytes]:
    """Several at once, as a long run has one for each minute."""
    with ThreadPoolExecutor(_SEGMENTS_AT_ONCE) as pool:
        for start in range(0, len(segments), _SEGMENTS_AT_ONCE):
            yield from pool.map(lambda path: path.read_bytes(), segments[start : start + _SEGMENTS_AT_ONCE])


def _line(row: Row) -> bytes:
    return f"{strict_json(row)}\n".encode()


def _rows(file: BinaryIO) -> Iterator[Row]:
    for line in _complete_lines(file):
        # A line that someone edited is skipped.
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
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
