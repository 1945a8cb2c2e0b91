"""`meshloom index`."""

import json
from dataclasses import dataclass, fields
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from meshloom.cli.terminal import DeviceFlags
from meshloom.errors import printable
from meshloom.settings import parse_assignments


@dataclass(frozen=True, kw_only=True)
class Index(DeviceFlags):
    """Embed passages, for `rag` or to mine hard negatives. The same command goes on after a kill."""

    passages: Annotated[Positional[tuple[str, ...]], arg(metavar="PASSAGES...")]
    """Files, globs or folders: JSON Lines, DPR's TSV, KILT's knowledge source, or plain text."""
    encoder: Annotated[str, arg(metavar="MODEL")]
    """An embedding model, such as sentence-transformers/all-MiniLM-L6-v2."""
    out: Annotated[str, arg(metavar="DIR")]
    """The index."""
    question_encoder: Annotated[str | None, arg(metavar="MODEL")] = None
    """For questions, if that is another."""
    approximate: bool = False
    """Also build a FAISS index, for a collection that outgrows the devices."""
    chunk_words: int = 100
    """The most words in a passage that is cut from plain text or from a page of KILT."""
    length: int | None = None
    """The most tokens that the encoder reads. This and the next four default to the encoder's own."""
    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    """How the tokens' vectors become one."""
    normalize: Literal["yes", "no"] | None = None
    """Whether vectors get a length of 1."""
    question_prefix: Annotated[str | None, arg(metavar="TEXT")] = None
    """What the encoder wants before a question."""
    passage_prefix: Annotated[str | None, arg(metavar="TEXT")] = None
    """And before a passage."""

    def __call__(self) -> None:
        from meshloom.data.in_memory import SurelyPath
        from meshloom.jobs.indexing import index
        from meshloom.mesh import processes
        from meshloom.runs.progress import progress_callback

        options = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "json"}
        options["passages"] = list(map(SurelyPath, self.passages))
        options["set"] = parse_assignments(self.set)
        options["normalize"] = None if self.normalize is None else self.normalize == "yes"
        with progress_callback() as on_progress:
            built = index(**options, on_progress=on_progress)
        notes = {"skipped": "were skipped as empty", "truncated": "are longer than the encoder reads"}
        remarks = "".join(f" {built[key]:,} {note}." for key, note in notes.items() if built[key])
        if processes.rank() == 0:
            plain = printable(f"{built['passages']:,} passages are in {self.out}.{remarks}")
            print(json.dumps(built) if self.json else plain)
