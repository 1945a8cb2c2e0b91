"""Writing safetensors: one file, or shards with an index. The host holds a shard or so at a time."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.mesh import processes
from meshloom.pretrained.kept_files import json_bytes
from meshloom.storage.files import open_atomically, write_atomically
from meshloom.storage.paths import children, is_remote, put

SHARD_MB = 2000
_DTYPES = {"float32": "F32", "bfloat16": "BF16"}
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def write_shards(
    folder: Path,
    tensors: Iterable[tuple[str, np.ndarray]],
    *,
    shapes: Mapping[str, tuple[int, ...]],
    dtype: np.dtype,
    shard_mb: float,
) -> None:
    """`shapes` lists the tensors in about the order in which they come. Process 0 writes, and all wait."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards = _plan(sizes, limit=shard_mb * 1e6)
    file_of = {name: file for file, names in shards.items() for name in names}
    pending: dict[str, dict[str, np.ndarray]] = {file: {} for file in shards}
    for name, tensor in tensors:
        file = file_of[name]
        pending[file][name] = tensor
        if len(pending[file]) == len(shards[file]):
            processes.on_leader(functools.partial(_write_shard, folder / file, pending.pop(file)))
    assert not pending

    def finish() -> None:
        written = set(shards)
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
            write_atomically(folder / _INDEX, json_bytes(index))
            written.add(_INDEX)
        # A run that goes on exports again, and a whole file from before would hide the new shards.
        for child in children(folder):
            if child.name in {_WHOLE, _INDEX} - written:
                child.unlink()

    processes.on_leader(finish)


def _plan(sizes: Mapping[str, int], *, limit: float) -> dict[str, list[str]]:
    """The tensors of each file. One that is larger than the limit has a file to itself."""
    shards: list[list[str]] = []
    filled = math.inf
    for name, size in sizes.items():
        if filled + size > limit or not shards:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    if len(shards) == 1:
        return {_WHOLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": names for n, names in enumerate(shards, 1)}


def _write_shard(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Not by the library, which either copies a shard twice, or makes a file that only its owner can read."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    parts = []
    end = 0
    for name, tensor in sorted(tensors.items()):
        offsets = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
        parts.append(tensor.reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    content: list[bytes | memoryview] = [len(text).to_bytes(8, "little"), text, *parts]
    if is_remote(path):
        put(path, b"".join(content))
    else:
        with open_atomically(path) as file:
            file.writelines(content)
