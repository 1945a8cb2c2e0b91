"""Tensors in safetensors files, whole or sharded, which are mapped into memory and read when used."""

import hashlib
import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from meshloom.errors import InputError, require
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import local_copy
from meshloom.storage.hub import look_up, model_file
from meshloom.storage.json_files import read_json_object

_FLOATS = {
    "F64": jnp.float64,
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, value: np.ndarray) -> "Tensor":
        return cls(value.shape, lambda: value)

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: self.read().T)

    def unstacked(self) -> list["Tensor"]:
        return [self._view(index, self.shape[1:]) for index in range(self.shape[0])]

    def split(self, parts: int) -> list["Tensor"]:
        """Into equal numbers of rows."""
        rows = self.shape[0] // parts
        return [self._view(slice(n * rows, (n + 1) * rows), (rows, *self.shape[1:])) for n in range(parts)]

    def _view(self, index: int | slice, shape: tuple[int, ...]) -> "Tensor":
        return Tensor(shape, lambda: self.read()[index])


def read_safetensors(model: str, *, cache: Path) -> dict[str, Tensor]:
    return {name: x for file in _files(model) for name, x in read_tensor_file(file, cache=cache).items()}


def read_tensor_file(file: Path, *, cache: Path) -> dict[str, Tensor]:
    return dict(_tensors_in(local_copy(file, cache=cache)))


def checksum(tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    """Of their names and bytes, however they are shared out among files."""
    as_bytes = ((name, np.ascontiguousarray(x).reshape(-1).view(np.uint8)) for name, x in tensors)
    return fingerprint({name: hashlib.sha256(x.data).hexdigest() for name, x in as_bytes})


def _files(model: str) -> Iterator[Path]:
    whole = look_up(model, "model.safetensors")
    if whole.file:
        yield whole.file
        return
    sharded = look_up(model, "model.safetensors.index.json")
    index = sharded.file
    if index is None:
        message = (
            f"{model}: has no model.safetensors. Pickled weights, such as pytorch_model.bin, are never "
            "opened: load them in `transformers`, and write them again with save_pretrained."
        )
        if whole.hub_out_of_reach or sharded.hub_out_of_reach:
            message += (
                " The hub is out of reach, so the weights may never have been downloaded: "
                "first try again with a connection."
            )
        raise InputError(message)
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise InputError(f"{index}: has no weight_map. Save the model again.")
    for name in sorted(set(map(str, files.values()))):
        file = model_file(model, name) if Path(name).name == name else None
        if file is None:
            raise InputError(f"{model}: its index names the shard {name}, which it lacks. Copy that again.")
        yield file


def _tensors_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The library only checks the file, as it would copy each tensor, and refuse 8-bit floats."""
    try:
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: not a whole safetensors file ({error}). Download or copy it again."
        ) from None
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content = np.frombuffer(mapped, np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")

    def tensor(name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        def read() -> np.ndarray:
            require(dtype in _FLOATS, f"{path}: {name} is {dtype}. Use a model that is not quantised.")
            mapped.madvise(mmap.MADV_DONTNEED)  # Or all that was read before counts as this process's memory.
            return content[start:][slice(*data_offsets)].view(np.dtype(_FLOATS[dtype])).reshape(shape)

        return Tensor(tuple(shape), read)

    for name, entry in json.loads(content[8:start].tobytes()).items():
        if name != "__metadata__":
            yield name, tensor(name, entry["dtype"], entry["shape"], entry["data_offsets"])
