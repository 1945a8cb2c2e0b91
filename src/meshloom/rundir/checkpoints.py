"""A run's checkpoints as folders: which are complete, which are intact, and which to keep.

Each process adds its files to checkpoints/STEP, and then a list of them with their checksums. When all the
lists are there and name every chunk of every array, process 0 writes the record. A folder without a record
does not count.
"""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import google_crc32c

from meshloom.errors import InputError, require
from meshloom.rundir.chunks import DESCRIPTION, ChunkedArray
from meshloom.rundir.formats import FORMAT
from meshloom.rundir.logs import Row
from meshloom.rundir.scores import signed_score
from meshloom.storage.files import sync, write_atomically
from meshloom.storage.json_files import strict_json
from meshloom.storage.paths import children, is_remote, remove, upload

RECORD = "checkpoint.json"


class DamagedError(InputError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Record:
    step: int
    time: float
    processes: int
    metrics: Row
    """Its step's line of the log, and in an exact run the state's `fingerprint`."""
    scores: dict[str, Row]
    """Each dataset's latest evaluation, which may be of an earlier step."""
    stale: int = 0
    """How many evaluations there have been since the best."""
    format: int = FORMAT


def best(records: Sequence[Record], metric: str | None) -> Record | None:
    """Of equal scores, the earliest."""
    scored = []
    for record in records:
        value = signed_score(record.scores, metric, step=record.step)
        if value is not None:
            scored.append((value, -record.step, record))
    return max(scored)[-1] if scored else None


def to_keep(records: Sequence[Record], *, last: int, every: float | None, metric: str | None) -> set[int]:
    """The steps of the `last` few, of the best, and of one in `every` so many seconds."""
    kept = {record.step for record in (*records[-last:], best(records, metric)) if record}
    if not every:
        return kept
    since = -float("inf")
    for record in records:
        if record.time - since >= every:
            kept.add(record.step)
            since = record.time
    return kept


class CheckedFiles:
    """A checkpoint's files, each compared with its checksum as it is read."""

    def __init__(self, folder: Path, *, processes: int) -> None:
        self.folder = folder
        self._checksums: dict[str, int] = {}
        for name in map(_manifest_name, range(processes)):
            with _checked_path(folder, name) as path:
                self._checksums |= dict(json.loads(path.read_bytes()))

    @property
    def names(self) -> Collection[str]:
        return self._checksums

    def read(self, name: str) -> bytes:
        with _checked_path(self.folder, name) as path:
            if name not in self._checksums:
                raise FileNotFoundError
            if ".." in Path(name).parts or Path(name).is_absolute():
                raise ValueError("it lies outside the checkpoint")
            content = path.read_bytes()
            if google_crc32c.value(content) != self._checksums[name]:
                raise ValueError("its checksum does not match")
            return content


def files_needed(staged: Path, arrays: Collection[str]) -> set[str]:
    """Those of a whole checkpoint, going by the descriptions that one process has written."""
    needed = set()
    for name in arrays:
        array = ChunkedArray.described(name, (staged / name / DESCRIPTION).read_bytes())
        needed |= {f"{name}/{DESCRIPTION}", *(file for file, _ in array.chunks())}
    return needed


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The steps that were saved completely, oldest first."""
        steps = [int(child.name) for child in children(self.folder) if child.name.isdecimal()]
        return sorted(filter(self.is_committed, steps))

    def record(self, step: int) -> Record:
        with _checked_path(self.folder / str(step), RECORD) as path:
            return Record(**{"format": 1, **json.loads(path.read_bytes())})  # Format 1 did not state itself.

    def records(self) -> list[Record]:
        found = []
        for step in self.steps():
            with contextlib.suppress(DamagedError):
                found.append(self.record(step))
        return found

    def choose(self, which: str, *, metric: str | None) -> int:
        """The step that `DIR@which` names."""
        if which == "best":
            if found := best(self.records(), metric):
                return found.step
            raise InputError(
                f"{self.folder}: no checkpoint has a score. That needs --eval-data and checkpoint.best."
            )
        steps = self.steps()
        require(
            int(which) in steps, f"{self.folder}: no checkpoint of step {which}. It has {steps or 'none'}."
        )
        return int(which)

    def files(self, record: Record) -> CheckedFiles:
        return CheckedFiles(self.folder / str(record.step), processes=record.processes)

    def add_files(self, step: int, staged: Path, *, process: int) -> None:
        """Move in what one process has written to a local folder."""
        folder = self.folder / str(step)
        checksums = {}
        for file in sorted(path for path in staged.rglob("*") if path.is_file()):
            name = file.relative_to(staged).as_posix()
            if process > 0 and (file.parent == staged or file.name == DESCRIPTION):
                continue  # Every process writes the metadata, and that of process 0 is used.
            checksums[name] = _checksum(file)
            if is_remote(folder):
                upload(file, folder / name)
            else:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                sync(file)
                file.replace(folder / name)
                sync((folder / name).parent)
        write_atomically(folder / _manifest_name(process), json.dumps(checksums))

    def has_files_of(self, step: int, process: int) -> bool:
        return (self.folder / str(step) / _manifest_name(process)).exists()

    def commit(self, record: Record, *, needed: set[str]) -> None:
        if missing := needed.difference(self.files(record).names):
            raise FileNotFoundError(f"no process wrote {min(missing)}")
        self.write_record(record)
        if not is_remote(self.folder):
            sync(self.folder)

    def write_record(self, record: Record) -> None:
        write_atomically(self.folder / str(record.step) / RECORD, strict_json(asdict(record)))

    def is_committed(self, step: int) -> bool:
        return (self.folder / str(step) / RECORD).exists()

    def delete(self, step: int) -> None:
        remove(self.folder / str(step) / RECORD)  # First, so that a kill leaves no half that counts.
        remove(self.folder / str(step))

    def clear_after(self, step: int) -> None:
        """Delete later checkpoints, and whatever a killed save left behind."""
        complete = self.steps()
        for later in reversed([each for each in complete if each > step]):
            self.delete(later)
        for child in children(self.folder):
            is_incomplete = child.name.isdecimal() and int(child.name) not in complete
            if is_incomplete or child.name.startswith(".staged"):
                remove(child)


@contextlib.contextmanager
def _checked_path(folder: Path, name: str) -> Iterator[Path]:
    try:
        yield folder / name
    except (FileNotFoundError, ValueError, TypeError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(f"The checkpoint {folder} is damaged at {name}: {cause}.") from None


def _manifest_name(process: int) -> str:
    return f"files-{process}.json"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(8 << 20):
            checksum = google_crc32c.extend(checksum, chunk)
    return checksum
