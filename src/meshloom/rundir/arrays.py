"""Writing a state as an Orbax checkpoint in a local folder, by name and with nothing of its layout."""

import functools
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import is_param, map_params
from meshloom.mesh.placement import constrain_stored
from meshloom.rundir.chunks import saved_arrays

_CHUNK_BYTES = 32 << 20  # A restore reads whole chunks, also where its mesh wants only a part of one.

# Orbax warns at every save that it found nothing in a format that is turned off here.
logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in record.getMessage())


def start_writing(folder: Path, tree: Any, layout: Layout, *, dtype: str | None) -> Callable[[], None]:
    """Start writing this process's shards, and return what waits for them. `tree` may then be donated.

    Each shard has files of its own, so the folders of all processes together are one Orbax checkpoint. That
    needs no shared disk, and lets the files go to stores that Orbax cannot write to.
    """

    def stored(node: Any) -> Any:
        changes = is_param(node) and (node.padding or dtype not in (None, node.value.dtype))
        return _convert(node, layout, padding=0, dtype=dtype or node.value.dtype) if changes else node

    arrays = saved_arrays(map_params(stored, tree))
    save_args = {name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES) for name in arrays}
    # Orbax rewrites paths, such as those with a backslash, so it is given a plain one that leads there.
    links = tempfile.TemporaryDirectory()
    folder.parent.mkdir(parents=True, exist_ok=True)
    parent = Path(links.name, "parent")
    parent.symlink_to(folder.parent.absolute())
    checkpointer = _checkpointer()

    def wait() -> None:
        with links:
            checkpointer.close()
        # Orbax notes the folder's path here, and the files are about to leave it.
        (folder / "commit_success.txt").write_text("")

    try:
        checkpointer.save(parent / folder.name, args=ocp.args.PyTreeSave(arrays, save_args=save_args))
    except BaseException:
        links.cleanup()
        raise
    return wait


@functools.partial(jax.jit, static_argnames=("layout", "padding", "dtype"))
def _convert(param: Any, layout: Layout, *, padding: int, dtype: Any) -> Any:
    param = replace(param, value=param.value.astype(jnp.dtype(dtype))).with_padding(padding)
    return constrain_stored(layout, param)


def _checkpointer() -> Any:
    """One that acts as if this process were the only one."""
    index = jax.process_index()  # On a TPU pod, this follows the topology and differs from the rank.
    single_process = ocp.options.MultiprocessingOptions(
        index, active_processes={index}, barrier_sync_key_prefix=f"process{index}"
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
