"""A state as an Orbax checkpoint in a local folder, by name and with nothing of its layout."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import is_param, map_params, named_arrays
from meshloom.mesh.placement import constrain_stored, stored_shardings

# Orbax warns at every save that it found nothing in a format that is turned off here.
logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in record.getMessage())


def start_writing(folder: Path, tree: Any, layout: Layout, *, dtype: str | None) -> Callable[[], None]:
    """Start writing this process's shards, and return what waits for them. `tree` may then be donated.

    Each shard is a file of its own, so the folders of all processes together are one Orbax checkpoint. That
    needs no shared disk, and lets the files go to stores that Orbax cannot write to.
    """

    def stored(node: Any) -> Any:
        changes = is_param(node) and (node.padding or dtype not in (None, node.value.dtype))
        return _convert(node, layout, padding=0, dtype=dtype or node.value.dtype) if changes else node

    checkpointer = _checkpointer()
    checkpointer.save(folder, args=ocp.args.PyTreeSave(named_arrays(map_params(stored, tree))))

    def wait() -> None:
        checkpointer.close()
        # Orbax notes the folder's path here, and the files are about to leave it.
        (folder / "commit_success.txt").write_text("")

    return wait


def read(folder: Path, like: Any, layout: Layout, *, stored_name: Callable[[str], str]) -> Any:
    """The arrays that the abstract tree `like` names, each device reading only its own part."""
    unpadded = jax.eval_shape(_without_padding, like)
    wanted = {stored_name(name): x for name, x in named_arrays(unpadded).items()}
    shardings = dict(zip(wanted, jax.tree.leaves(stored_shardings(layout, unpadded)), strict=True))
    with _checkpointer() as checkpointer:
        found = checkpointer.metadata(folder).item_metadata.tree
        for name, array in wanted.items():
            shape = found[name].shape if name in found else "missing"
            require(shape == array.shape, f"In the checkpoint, {name} is {shape}, and not {array.shape}.")
        restore_args = {
            name: ocp.ArrayRestoreArgs(sharding=shardings[name], dtype=x.dtype) for name, x in wanted.items()
        }
        arrays = checkpointer.restore(
            folder, args=ocp.args.PyTreeRestore(wanted, restore_args, partial_restore=True)
        )

    def padded(node: Any, target: Any) -> Any:
        changes = is_param(node) and target.padding
        return _convert(node, layout, padding=target.padding, dtype=target.value.dtype) if changes else node

    restored = jax.tree.unflatten(jax.tree.structure(unpadded), map(arrays.get, wanted))
    return map_params(padded, restored, like)


def _without_padding(tree: Any) -> Any:
    return map_params(lambda x: x.with_padding(0) if is_param(x) else x, tree)


@functools.partial(jax.jit, static_argnames=("layout", "padding", "dtype"))
def _convert(param: Any, layout: Layout, *, padding: int, dtype: Any) -> Any:
    param = replace(param, value=param.value.astype(jnp.dtype(dtype))).with_padding(padding)
    return constrain_stored(layout, param)


def _checkpointer() -> Any:
    """One that acts as if this process were the only one."""
    rank = processes.rank()
    single_process = ocp.options.MultiprocessingOptions(
        rank, active_processes={rank}, barrier_sync_key_prefix=f"process{rank}"
    )
    arrays = ocp.type_handlers.ArrayHandler(
        primary_host=None,
        enable_write_sharding_file=False,
        use_replica_parallel=False,
        array_metadata_store=None,
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_compression=False,  # Weights barely compress, and trying takes cores from the training.
        multiprocessing_options=single_process,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
    )
    # Making folders in the background is signalled under keys that all processes share, and delete: a race.
    options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    return ocp.AsyncCheckpointer(handler, async_options=options, multiprocessing_options=single_process)
