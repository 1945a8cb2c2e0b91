"""Everything that a run writes besides checkpoints. Only process 0 has a journal that writes."""

import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshloom.config.changes import Change
from meshloom.inference.scorer import Scored
from meshloom.jobs.job import Job
from meshloom.jobs.splits import Split
from meshloom.mesh import processes
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.placement import bytes_per_device
from meshloom.pretrained.kept_files import write_files
from meshloom.readers.tables import IN_MEMORY
from meshloom.rundir.directory import DATA, KEPT
from meshloom.rundir.logs import Logs, Row, describe_gaps, read_log
from meshloom.rundir.status import STATUS, read_status
from meshloom.runs.tracking.feed import Trackers
from meshloom.storage.files import copy_file, write_atomically
from meshloom.storage.json_files import strict_json
from meshloom.storage.paths import locate
from meshloom.training.exact.fingerprint import Fingerprints

log = logging.getLogger(__name__)


class Journal:
    """Writes nothing, for all processes but the first."""

    def row(self, row: Row, fingerprints: Fingerprints) -> None: ...
    def evaluation(self, row: Row, scored: Scored) -> None: ...
    def mlperf(self, line: str) -> None: ...
    def event(self, kind: str, step: int, **details: Any) -> None: ...
    def status(self, status: str, step: int, **details: Any) -> None: ...
    def flush(self) -> None: ...


class WritingJournal(Journal):
    def __init__(self, out: Path, job: Job, *, step: int, changes: dict[str, Change] | None) -> None:
        """`changes` is None for a new run."""
        self._path = out / STATUS
        previous = read_status(out)
        self._exported = previous.exported_step
        self._steps = job.steps
        self._mesh = format_mesh(job.layout.sizes)
        if changes is None and job.tokenizer:
            job.tokenizer.save(out / "tokenizer")
            write_files(out / KEPT, job.kept_files)
        if changes is None:
            _keep_data(out, job)
        write_atomically(out / "config.json", strict_json(job.description(), indent=2) + "\n")
        self._logs = Logs(out, step=step)
        if gaps := describe_gaps((row["step"] for row in read_log(out, "metrics")), until=step):
            log.warning("%s: %s That changes no weight, but the curves will have a gap.", out, gaps)
        state_bytes = bytes_per_device(job.layout, job.abstract_state())
        where = {"mesh": self._mesh, "processes": processes.count(), "state_bytes_per_device": state_bytes}
        if job.exactness:
            where["exactness"] = asdict(job.exactness)
        self.event("start" if changes is None else "resume", step, **where)
        if previous.mesh not in (None, self._mesh):
            self.event("mesh", step, old=previous.mesh, new=self._mesh)
        if changes:
            self.event("settings", step, changes={key: asdict(change) for key, change in changes.items()})
        self.status("running", step)
        self._trackers = Trackers(job.config, out, step=step)

    def row(self, row: Row, fingerprints: Fingerprints) -> None:
        self._logs.step(row)
        if fingerprints:
            self._logs.fingerprints(row["step"], fingerprints)
        self._trackers.row(row)

    def evaluation(self, row: Row, scored: Scored) -> None:
        self._logs.evaluation(row, scored.samples, scored.mistakes)
        self._trackers.row(row)

    def mlperf(self, line: str) -> None:
        self._logs.mlperf(line)

    def event(self, kind: str, step: int, **details: Any) -> None:
        self._logs.event(kind, step, **details)

    def status(self, status: str, step: int, **details: Any) -> None:
        if status == "finished":
            self._exported = details.get("exported_step")
        if status != "running":
            self.event(status, step, **details)
        content = {"status": status, "step": step, "steps": self._steps, "exported_step": self._exported}
        content |= {"mesh": self._mesh, "time": time.time(), **details}
        write_atomically(self._path, strict_json(content, indent=2) + "\n")
        if status != "running":
            self._trackers.end(status, details)

    def flush(self) -> None:
        self._logs.flush()


def _keep_data(out: Path, job: Job) -> None:
    """What was given in memory, which the cache may lose, and which rows were held out."""
    config = job.config
    for name in (*config.data.paths, *(path for paths in config.eval.datasets.values() for path in paths)):
        source = locate(name)
        if IN_MEMORY.fullmatch(source.name):
            copy_file(source, out / DATA / source.name)
    split = job.held_out.get("eval")
    if isinstance(split, Split) and split.table:
        write_atomically(
            out / DATA / "held-out.csv", "".join(f"{x}\n" for x in ("row", *split.table.numbers))
        )
