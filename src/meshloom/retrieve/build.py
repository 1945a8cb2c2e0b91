"""Filling an index. First the passages are stored, which finds any fault in them; then they are embedded."""

import hashlib
import json
import logging
import os
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.errors import InputError, RunError, require
from meshloom.mesh import processes
from meshloom.readers.config import ReaderConfig
from meshloom.retrieve.encoder import Encoder
from meshloom.retrieve.index import APPROXIMATE, OFFSETS, PASSAGES, RECORD, VECTORS, Index, Record
from meshloom.retrieve.passages import Passage, read_passages
from meshloom.storage.checked import write_checksums
from meshloom.storage.checksums import digest, fingerprint
from meshloom.storage.files import open_atomically

log = logging.getLogger(__name__)

BLOCK = 2048  # Passages between saves. Each block is packed by itself, so a kill changes no vector.


def store_passages(
    paths: Sequence[Path],
    folder: Path,
    *,
    reader_config: ReaderConfig,
    words: int,
    encoders: Mapping[str, Encoder],
) -> None:
    """If they are there already, check that they are these, and meant for these encoders."""
    # "habits" is the stored key of the encoder config.
    described = {
        role: {
            "name": each.name,
            "commit": each.commit,
            "habits": each.config.stored(),
            "fingerprint": each.fingerprint,
        }
        for role, each in encoders.items()
    }

    def store() -> None:
        for name in (PASSAGES, OFFSETS, RECORD, VECTORS, APPROXIMATE):
            for temporary in folder.glob(f".{name}.*"):  # A kill leaves these.
                temporary.unlink()
        sources = fingerprint([(path.name, digest(path)) for path in paths], asdict(reader_config), words)
        if (folder / RECORD).exists():
            _require_same(folder, sources, described)
            return
        log.info("Reading the passages.")
        counts = _write(lambda: read_passages(paths, reader_config, words=words), folder)
        Record(sources=sources, width=encoders["passage"].width, encoders=described, **counts).write(folder)
        for name in (PASSAGES, OFFSETS):
            write_checksums(folder / name)

    processes.on_leader(store)


def embed_passages(folder: Path, encoder: Encoder, *, on_progress: Callable[[int, int], None]) -> None:
    record = Record.read(folder)
    index = Index(folder, record)
    processes.gather(None)  # All have read the record before it changes.
    if 0 < record.embedded < len(index):
        log.info("Resuming after passage %s.", f"{record.embedded:,}")
    for start in range(record.embedded, len(index), BLOCK):
        on_progress(start, len(index))
        passages = index.at(range(start, min(start + BLOCK, len(index))))
        before = encoder.truncated
        vectors = encoder.packed([each.full_text for each in passages])
        if not np.isfinite(vectors).all():
            raise RunError(f"{encoder.name} gives vectors that are not finite. Check its weights.")
        truncated = record.truncated + encoder.truncated - before
        record = replace(record, embedded=start + len(passages), truncated=truncated)
        if processes.rank() == 0:
            _write_at(folder / VECTORS, start * record.width * 4, vectors.astype("<f4").tobytes())
            record.write(folder)
    processes.on_leader(index.add_checksums)
    encoder.text_counts.report(has_setting=False)


def _require_same(folder: Path, sources: str, encoders: Mapping[str, Any]) -> None:
    record = Record.read(folder)
    fix = "Choose another --out, or remove it."
    require(record.sources == sources, f"{folder} is an index of other passages, or read otherwise. {fix}")
    for role, stored in record.encoders.items():
        require(
            stored["fingerprint"] == encoders[role]["fingerprint"],
            f"{folder} was made with another {role} encoder: {stored['name']}, {stored['habits']}. {fix}",
        )


def _write(read: Callable[[], Iterator[tuple[str, Passage]]], folder: Path) -> dict[str, Any]:
    offsets = array("q", [0])
    id_hashes = array("q")
    content = hashlib.sha256()
    skipped = 0
    with open_atomically(folder / PASSAGES) as file:
        for _, passage in read():
            if not passage.text.strip():
                skipped += 1
                continue
            line = json.dumps({key: value for key, value in vars(passage).items() if value}).encode() + b"\n"
            offsets.append(offsets[-1] + file.write(line))
            id_hashes.append(hash(passage.id))
            content.update(line)
        require(id_hashes, "The collection is empty: no passage has any text. Check the files.")
        _refuse_duplicates(np.sort(id_hashes), read)
    with open_atomically(folder / OFFSETS) as file:
        file.write(np.asarray(offsets, "<i8").tobytes())
    return {"passages": len(id_hashes), "skipped": skipped, "content": content.hexdigest()[:24]}


def _refuse_duplicates(hashes: np.ndarray, read: Callable[[], Iterator[tuple[str, Passage]]]) -> None:
    """The ids of millions of passages are not kept. Those whose hashes repeat are looked up again."""
    suspects = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    if not suspects:
        return
    seen = dict[str, str]()
    for location, passage in read():
        if hash(passage.id) in suspects and passage.text.strip():
            if passage.id in seen:
                raise InputError(
                    f"{location}: the id {passage.id!r} is also that of {seen[passage.id]}. "
                    "Give each passage its own, or remove one."
                )
            seen[passage.id] = location


def _write_at(path: Path, offset: int, content: bytes) -> None:
    with path.open("ab") as file:
        require(
            file.tell() >= offset, f"{path}: has lost some vectors. Remove the index, and build it again."
        )
        file.truncate(offset)  # A kill may have left part of a block.
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
