"""The weights of an embedding model's dense layers, which sentence-transformers keeps a folder for each."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from meshloom.pretrained.sentence.files import read_modules
from meshloom.pretrained.tensors import Tensor, read_tensor_file
from meshloom.storage.hub import model_file

_WEIGHTS = "model.safetensors"


def dense_folder(number: int) -> str:
    """A layer's tensors are named after it too, as in 2_Dense.linear.weight. Two modules come before."""
    return f"{number + 2}_Dense"


def is_dense(name: str) -> bool:
    return bool(re.match(r"\d+_Dense\.", name))


def read_dense_modules(folder: str) -> list[str]:
    return [module.path for module in read_modules(folder) if module.kind == "Dense"]


def read_dense(folder: str, *, cache: Path) -> dict[str, Tensor]:
    """Those that are pickled are missing."""
    return {
        f"{dense_folder(number)}.{name}": tensor
        for number, path in enumerate(read_dense_modules(folder))
        if (file := model_file(folder, f"{path}/{_WEIGHTS}"))
        for name, tensor in read_tensor_file(file, cache=cache).items()
    }


def dense_files(tensors: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    by_folder = defaultdict[str, dict[str, np.ndarray]](dict)
    for name, tensor in tensors.items():
        folder, _, rest = name.partition(".")
        by_folder[folder][rest] = np.ascontiguousarray(tensor, np.float32)
    return {
        f"{folder}/{_WEIGHTS}": safetensors.numpy.save(layer, {"format": "pt"})
        for folder, layer in by_folder.items()
    }
