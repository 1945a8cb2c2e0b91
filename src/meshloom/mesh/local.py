"""This process's part of a layout: its devices, its shards of a batch, and agreeing with the others."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshloom.mesh.dim_patterns import WHOLE
from meshloom.mesh.layout import Layout, named_sharding
from meshloom.mesh.placement import replicate


def local_devices(layout: Layout) -> list[Any]:
    return [device for device in layout.open() if device.process_index == jax.process_index()]


def local_shards(layout: Layout) -> tuple[int, ...]:
    """The shards of a batch that this process's devices hold. With `tensor`, others may hold them too."""
    indices = layout.sharding(["batch"]).addressable_devices_indices_map((layout.batch_shards,))
    return tuple(sorted({index[0].start or 0 for index in indices.values() if index}))


def local_rows(layout: Layout, batch: Any) -> Any:
    """Of host arrays that hold a whole batch, the rows of this process's shards."""
    shards = list(local_shards(layout))

    def select(x: np.ndarray) -> np.ndarray:
        return x.reshape(layout.batch_shards, -1, *x.shape[1:])[shards].reshape(-1, *x.shape[1:])

    return jax.tree.map(select, batch)


def place_batch(layout: Layout, batch: Any, *, axis: int) -> Any:
    """Put host arrays on the devices. Along `axis`, they hold the rows of this process's shards."""
    leading = [WHOLE for _ in range(axis)]
    sharding = layout.sharding([*leading, "batch"])
    if sharding.is_fully_addressable:
        return jax.device_put(batch, sharding)

    def place(x: np.ndarray) -> jax.Array:
        rows = x.shape[axis] // len(local_shards(layout)) * layout.batch_shards
        shape = (*x.shape[:axis], rows, *x.shape[axis + 1 :])
        return jax.make_array_from_process_local_data(sharding, x, shape)

    return jax.tree.map(place, batch)


def any_process(layout: Layout, flags: Sequence[bool]) -> Callable[[], list[bool]]:
    """For each flag, whether any process has it set. Only reading the answer waits."""
    if layout.replicated.is_fully_addressable:
        return lambda: list(flags)
    by_device = named_sharding(layout, [tuple(layout.sizes)])
    row = np.array([flags], np.int32)
    rows = jax.make_array_from_callback((layout.size, len(flags)), by_device, lambda _: row)
    gathered = replicate(layout, rows)
    return lambda: [bool(column.any()) for column in np.asarray(gathered).T]
