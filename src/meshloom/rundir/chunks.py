"""An array as Orbax stores it, in Zarr's format 2: a description, and a file of raw bytes for each chunk."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from meshloom.mesh.param import named_arrays
from meshloom.mesh.placement import Region

DESCRIPTION = ".zarray"


def saved_arrays(tree: Any) -> dict[str, Any]:
    """By name. Orbax refuses an array without elements, of which there is nothing to keep."""
    return {name: x for name, x in named_arrays(tree).items() if x.size}


@dataclass(frozen=True)
class ChunkedArray:
    name: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def described(cls, name: str, description: bytes) -> Self:
        stated = json.loads(description)
        return cls(name, tuple(stated["shape"]), tuple(stated["chunks"]), jnp.dtype(stated["dtype"]))

    def chunks(self) -> Iterator[tuple[str, Region]]:
        """Each file's name in the checkpoint, and the region that it holds."""
        sides = [
            [range(start, start + step) for start in range(0, size, step)]
            for size, step in zip(self.shape, self.chunk_shape, strict=True)
        ]
        for region in itertools.product(*sides):
            position = ".".join(str(side.start // len(side)) for side in region)
            yield f"{self.name}/{position or 0}", region

    def values(self, content: bytes) -> np.ndarray:
        return np.frombuffer(content, self.dtype).reshape(self.chunk_shape)


def overlap(one: Region, other: Region) -> Region | None:
    sides = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]
    return tuple(sides) if all(sides) else None


def index_in(whole: Region, part: Region) -> tuple[slice, ...]:
    """Where `part` lies in an array that holds `whole`."""
    return tuple(slice(p.start - w.start, p.stop - w.start) for w, p in zip(whole, part, strict=True))
