"""From a checkpoint's files to the devices. A process reads only the chunks that its devices hold.

Orbax could do that, but only from a folder, and unchecked: each file would be fetched and then read again.
"""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import is_param, map_params, named_arrays
from meshloom.mesh.placement import Region, from_local_parts, local_regions, stored_shardings
from meshloom.rundir.checkpoints import CheckedFiles
from meshloom.rundir.chunks import DESCRIPTION, ChunkedArray, index_in, overlap

_READERS = 8


def restore(files: CheckedFiles, like: Any, layout: Layout, *, stored_name: Callable[[str], str]) -> Any:
    """The arrays that the abstract tree `like` names. The host holds its parts of one at a time."""
    unpadded = named_arrays(jax.eval_shape(_without_padding, like))
    shardings = named_arrays(stored_shardings(layout, like))
    saved = {file.rpartition("/")[0] for file in files.names}

    def describe(name: str) -> ChunkedArray:
        stored = stored_name(name)
        shape = unpadded[name].shape
        require(stored in saved, f"In the checkpoint, {stored} is missing, and not {shape}.")
        array = ChunkedArray.described(stored, files.read(f"{stored}/{DESCRIPTION}"))
        require(array.shape == shape, f"In the checkpoint, {stored} is {array.shape}, and not {shape}.")
        return array

    # An array without elements is not saved, so if its name is there, the checkpoint is of another shape.
    names = [name for name, x in unpadded.items() if x.size or stored_name(name) in saved]
    restored = []
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = dict(zip(names, pool.map(describe, names), strict=True))
        for name, target in named_arrays(like).items():
            regions = local_regions(shardings[name], target.shape)
            # What no chunk fills is the vocabulary's padding.
            parts = {region: np.zeros(tuple(map(len, region)), target.dtype) for region in regions}
            if name in arrays:
                _fill(parts, arrays[name], files, pool)
            restored.append(from_local_parts(shardings[name], target.shape, parts.pop))
    return jax.tree.unflatten(jax.tree.structure(like), restored)


def _fill(parts: dict[Region, np.ndarray], array: ChunkedArray, files: CheckedFiles, pool: Executor) -> None:
    def copy(file: str, chunk: Region) -> None:
        shared = {region: both for region in parts if (both := overlap(region, chunk)) is not None}
        if shared:
            values = array.values(files.read(file))
            for region, both in shared.items():
                parts[region][index_in(region, both)] = values[index_in(chunk, both)]

    for done in [pool.submit(copy, file, chunk) for file, chunk in array.chunks()]:
        done.result()


def _without_padding(tree: Any) -> Any:
    return map_params(lambda x: x.with_padding(0) if is_param(x) else x, tree)
