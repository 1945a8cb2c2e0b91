"""Turning files into a token store, a shard at a time, by any number of workers that never talk.

Files are grouped into parts, and a part is cut into shards. Neither depends on who does the work. A file in
progress/ records each finished shard and part, so a killed worker resumes where it was, and whichever worker
finds everything finished writes the manifest.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from meshloom.data.grouping import grouped
from meshloom.data.store import encode
from meshloom.data.store.manifest import Manifest, Shard, write_manifest, write_shard
from meshloom.data.store.reader import is_store
from meshloom.errors import require
from meshloom.readers.config import ReaderConfig
from meshloom.readers.documents import Source
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import write_atomically
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import children, file_version, remove
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Part:
    files: list[Path]
    name: str


def prepare(
    files: Sequence[Path],
    folder: Path,
    *,
    tokenizer: Tokenizer,
    config: ReaderConfig,
    recognise: Callable[[Path], Source],
    worker: int = 0,
    workers: int = 1,
) -> bool:
    """Do one worker's share of the store in `folder`, and say whether the store is now complete."""
    file_versions = {file: file_version(file) for file in files}
    parts = []
    for group in grouped(files, encode.SHARD_SIZE, size=lambda file: file_versions[file][0]):
        versions = [(file.name, file_versions[file]) for file in group]
        parts.append(_Part(group, fingerprint(versions, asdict(config), tokenizer.fingerprint)))
    progress = _Progress(folder / "progress")
    inputs = fingerprint([part.name for part in parts])
    in_use = f"{folder} holds another store or other files. Delete it, or choose another --out."
    if is_store(folder):
        require(progress.read("inputs") == {"fingerprint": inputs}, in_use)
        return True
    require(not folder.is_file() and (not children(folder) or progress.folder.is_dir()), in_use)

    for number, part in enumerate(parts):
        # With fewer parts than workers, several read the same part and take turns at its shards.
        team = range(number, workers, len(parts)) or [number % workers]
        if worker in team:
            _prepare_part(
                part,
                progress,
                tokenizer,
                recognise,
                rank=team.index(worker),
                team_size=len(team),
                verbatim=config.verbatim,
            )
    return _finish(parts, progress, tokenizer, inputs=inputs)


def prepare_again(
    files: Sequence[Path], path: Path, *, tokenizer: Tokenizer, recognise: Callable[[Path], Source]
) -> None:
    """Write the one shard at `path`, if the files still hold its text. Nothing else is tokenised."""
    for group in grouped(files, encode.SHARD_SIZE, size=lambda file: file_version(file)[0]):
        for chunk in encode.chunks([recognise(file) for file in group], tokenizer):
            if chunk.name == path.stem:
                write_shard(path, chunk.encode())
                return


@dataclass(frozen=True)
class _Progress:
    folder: Path

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.folder / f"{name}.json"
        return read_json_object(path) if path.exists() else None

    def write(self, name: str, marker: dict[str, Any]) -> None:
        write_atomically(self.folder / f"{name}.json", json.dumps(marker))


def _prepare_part(
    part: _Part,
    progress: _Progress,
    tokenizer: Tokenizer,
    recognise: Callable[[Path], Source],
    *,
    rank: int,
    team_size: int,
    verbatim: bool,
) -> None:
    done = progress.read(part.name)
    if done and all(map(progress.read, done["shards"][rank::team_size])):
        return
    sources = [recognise(file) for file in part.files]
    names = []
    more = len(sources) - 1
    log.info("Preparing %s%s.", part.files[0], f" and {more:,} more" if more else "")
    for number, chunk in enumerate(encode.chunks(sources, tokenizer)):
        names.append(chunk.name)
        if number % team_size == rank and not progress.read(chunk.name):
            columns = chunk.encode()
            progress.write("started", {})  # Marks the folder as ours before anything else is in it.
            shard = write_shard(progress.folder.parent / f"{chunk.name}.bin", columns)
            progress.write(chunk.name, asdict(shard))
        if number % 32 == 31:
            log.info("Read %s shards of it so far.", number + 1)
    tokenizer.text_counts.report()
    kind = encode.kind_of(sources)
    if verbatim and kind == "text":
        kind = "verbatim"
    progress.write(part.name, {"kind": kind, "shards": names})


def _finish(parts: Sequence[_Part], progress: _Progress, tokenizer: Tokenizer, *, inputs: str) -> bool:
    folder = progress.folder.parent
    shards = []
    kinds = {}
    for part in parts:
        done = progress.read(part.name)
        if not done:
            return False
        kinds[done["kind"]] = part.files[0]
        for name in done["shards"]:
            shard = progress.read(name)
            if not shard:
                return False
            shards.append(Shard(**shard))
    require(
        len(kinds) == 1,
        f"TFRecords and text cannot be mixed, as in {' and '.join(map(str, kinds.values()))}.",
    )
    # Shards of a file that was repaired after an earlier attempt.
    written = {file.name for file in children(folder) if re.fullmatch(r"[0-9a-f]{24}\.bin", file.name)}
    for name in written - {shard.file for shard in shards}:
        remove(progress.folder / name.replace(".bin", ".json"))
        remove(folder / name)
    tokenizer.save(folder)
    progress.write("inputs", {"fingerprint": inputs})
    write_manifest(folder, Manifest(next(iter(kinds)), tokenizer.fingerprint, shards))
    return True
