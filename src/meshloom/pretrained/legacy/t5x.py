"""The weights in a T5X checkpoint: a msgpack file that holds each array, or names a zarr folder that does."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from meshloom.errors import InputError, require
from meshloom.pretrained.tensors import Tensor
from meshloom.storage.files import open_bytes
from meshloom.storage.paths import children, locate

_NAME = r"checkpoint(_\d+)?(\.gz)?"
_DTYPES = ("float64", "float32", "float16", "bfloat16")


def find_checkpoint(name: str) -> Path | None:
    """The msgpack file that a name gives: the file itself, its folder, or the folder above."""
    path = locate(name)
    if not path.is_dir():
        if not path.is_file():
            return None
        with open_bytes(path) as stream:
            # A small map, with a short key first. TensorFlow's file of the same name is text.
            return path if re.match(rb"[\x81-\x8f][\xa1-\xbf]", stream.read(2)) else None
    names = [child.name for child in children(path)]
    if any(each.startswith("model.safetensors") for each in names):
        return None
    candidates = [find_checkpoint(str(path / each)) for each in names if re.fullmatch(_NAME, each)]
    found = [file for file in candidates if file]
    listed = ", ".join(file.relative_to(path).parts[0] for file in found)
    require(len(found) < 2, f"{name} holds several checkpoints: {listed}. Name one of them.")
    return found[0] if found else None


def read_checkpoint(file: Path) -> dict[str, Tensor]:
    """By T5X's own names, without the optimizer's state."""
    with open_bytes(file) as stream:
        try:
            tree = msgpack.Unpacker(stream, max_buffer_size=0, strict_map_key=False).unpack()
            weights = tree.get("optimizer", tree)["target"]
            return dict(_tensors(weights, "", file))
        except InputError:
            raise
        except (msgpack.UnpackException, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{file}: not a whole T5X checkpoint ({error!r:.100}). Copy it again.") from None


def _tensors(node: Any, name: str, file: Path) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, msgpack.ExtType):
        array = _inline_array(node)
        yield name, Tensor(array.shape, lambda: array)
    elif "__msgpack_chunked_array__" in node:  # Flax cuts up an array of over a gigabyte.
        whole = np.concatenate([_inline_array(chunk) for chunk in node["chunks"].values()])
        array = whole.reshape(tuple(node["shape"].values()))
        yield name, Tensor(array.shape, lambda: array)
    elif "kvstore" in node:
        yield name, _zarr_tensor(node, file)
    else:
        for key, child in node.items():
            yield from _tensors(child, f"{name}/{key}".lstrip("/"), file)


def _inline_array(node: msgpack.ExtType) -> np.ndarray:
    shape, dtype, content = msgpack.unpackb(node.data)
    return np.frombuffer(content, _dtype(dtype)).reshape(shape)


def _dtype(name: str) -> np.dtype:
    if name not in _DTYPES:
        raise ValueError(f"a weight is {name}")
    return np.dtype(getattr(jnp, name))


def _zarr_tensor(spec: dict[str, Any], file: Path) -> Tensor:
    """Only the folder's name is taken from the spec, so that no checkpoint can point anywhere else."""
    folder = file.parent / Path(spec.get("path") or spec["kvstore"]["path"]).name
    metadata = {key: spec["metadata"][key] for key in ("shape", "chunks", "compressor")}
    sides = zip(metadata["shape"], metadata["chunks"], strict=True)
    chunks = math.prod(-(-size // max(chunk, 1)) for size, chunk in sides)

    def read() -> np.ndarray:
        import tensorstore

        # Zarr would read a missing chunk as zeros.
        parts = {part.name: part for part in children(folder) if re.fullmatch(r"\.zarray|[\d.]+", part.name)}
        require(
            len(parts.keys() - {".zarray"}) >= chunks,
            f"{folder}: some of its {chunks} chunks are missing. Copy it again.",
        )
        store = tensorstore.KvStore.open({"driver": "memory"}).result()  # It may lie on any file system.
        for name, part in parts.items():
            store.write(name, part.read_bytes()).result()
        stated = {} if ".zarray" in parts else {"metadata": metadata, "dtype": spec.get("dtype", "float32")}
        try:
            opened = tensorstore.open(
                {"driver": "zarr", **stated}, kvstore=store, open=True, assume_metadata=bool(stated)
            )
            array = opened.result().read().result()
        except ValueError as error:
            raise InputError(f"{folder}: this array is damaged ({error!s:.200}). Copy it again.") from None
        require(
            list(array.shape) == metadata["shape"],
            f"{folder}: not the array that {file} names. Copy both again.",
        )
        return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array  # As old T5X stored those.

    return Tensor(tuple(metadata["shape"]), read)
