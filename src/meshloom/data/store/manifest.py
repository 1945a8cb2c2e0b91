"""The token store as it is written: shards, and the manifest that lists them.

A shard is a file of columns, one after another. `documents` holds the offset of each document that starts in
the shard, and every other column has one entry for each token. A document may run on into the next shard.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.errors import InputError, require
from meshloom.storage.checked import page_checksums
from meshloom.storage.checksums import digest, is_sealed, sealed
from meshloom.storage.files import write_atomically
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import file_sizes

FORMAT = 1
MANIFEST = "store.json"
FIX = "Delete the folder, and prepare or copy it again."
BOOLEAN = np.dtype(bool).str
_ALIGNMENT = 8
_TOKENIZER = "tokenizer.json"

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Shard:
    file: str
    bytes: int
    sha256: str
    tokens: int
    documents: int
    columns: dict[str, tuple[str, int]]
    """Each column's dtype and first byte. Booleans are packed eight to a byte."""
    page_checksums: str = ""
    """In hexadecimal. A store may lack them."""

    def byte_range(self, column: str, start: int, stop: int) -> tuple[int, int]:
        """Where a column's entries from `start` up to `stop` lie in the file."""
        name, offset = self.columns[column]
        if name == BOOLEAN:
            return offset + start // 8, offset + (stop + 7) // 8
        size = np.dtype(name).itemsize
        return offset + start * size, offset + stop * size

    def entries(self, column: str) -> int:
        return self.documents if column == "documents" else self.tokens


@dataclass(frozen=True)
class Manifest:
    kind: str
    tokenizer: str
    shards: Sequence[Shard]


def write_shard(path: Path, columns: Columns) -> Shard:
    content = bytearray()
    offsets = {}
    for name, values in columns.items():
        offsets[name] = (values.dtype.str, len(content))
        content += (np.packbits(values) if values.dtype == bool else values).tobytes()
        content += bytes(-len(content) % _ALIGNMENT)
    write_atomically(path, bytes(content))
    return Shard(
        file=path.name,
        bytes=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
        tokens=len(columns["tokens"]),
        documents=len(columns["documents"]),
        columns=offsets,
        page_checksums=page_checksums(content).hex(),
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Written last: a folder is a store once it has this file."""
    stored = {"format": FORMAT, **asdict(manifest)}
    # Apart from the shards, where earlier readers of this format would refuse them.
    stored["page_checksums"] = [shard.pop("page_checksums") for shard in stored["shards"]]
    if (folder / _TOKENIZER).exists():
        stored["tokenizer_sha256"] = digest(folder / _TOKENIZER)
    write_atomically(folder / MANIFEST, sealed(stored))


def read_manifest(folder: Path) -> Manifest:
    """Checks it, and that its shards are there, but reads none of them."""
    path = folder / MANIFEST
    stored = read_json_object(path)
    require(
        stored.get("format") == FORMAT,
        f"{folder}: a store of format {stored.get('format')}, where {FORMAT} is known. Upgrade meshloom.",
    )
    try:
        checksums = stored.get("page_checksums", [""] * len(stored["shards"]))
        shards = [Shard(**x, page_checksums=y) for x, y in zip(stored["shards"], checksums, strict=True)]
        manifest = Manifest(stored["kind"], stored["tokenizer"], shards)
        is_sound = is_sealed(stored) if "checksum" in stored else all(map(_adds_up, shards))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a store's manifest ({error!r}). {FIX}") from None
    require(is_sound, f"{path}: damaged or edited. {FIX}")
    sizes = file_sizes(folder)
    for shard in shards:
        require(sizes.get(shard.file) == shard.bytes, f"{folder / shard.file}: missing or cut short. {FIX}")
    if "tokenizer_sha256" in stored and _TOKENIZER in sizes:
        is_same = digest(folder / _TOKENIZER) == stored["tokenizer_sha256"]
        require(is_same, f"{folder / _TOKENIZER}: damaged or edited. {FIX}")
    return manifest


def _adds_up(shard: Shard) -> bool:
    """Whether its columns fill the file, which is all that shows of a manifest without a checksum."""
    end = 0
    for start, stop in sorted(shard.byte_range(name, 0, shard.entries(name)) for name in shard.columns):
        if start != end:
            return False
        end = stop + -stop % _ALIGNMENT
    return end == shard.bytes
