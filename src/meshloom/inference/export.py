"""`meshloom export`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.arguments import checked
from meshloom.errors import InputError, require, unknown
from meshloom.jobs.model_card import Card, folder_card, run_card, write_card
from meshloom.jobs.pretrained import Adapted, SavedRun, open_pretrained, with_adapter
from meshloom.jobs.weights import find_weights
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, cast, named_params
from meshloom.models.config import Head, ModelConfig
from meshloom.pretrained.export import write_adapter, write_folder
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.shards import SHARD_MB
from meshloom.pretrained.tensor_map import Wanted, each_tensor, tensor_map
from meshloom.storage.paths import children, locate, remove

_DTYPES = ("float32", "bfloat16")


@checked
def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    encoder_only: bool = False,
    adapter: bool = False,
    dtype: str = "float32",
    shard_mb: float = SHARD_MB,
) -> None:
    """Write any `MODEL` as a Hugging Face folder: with its head, or with `encoder_only`, without one.

    Weights of more than `shard_mb` megabytes are written as shards. The host holds a tensor at a time.
    With `adapter`, only the adapter of a LoRA run is written, in PEFT's format.
    """
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    require(shard_mb > 0, f"--shard-mb is {shard_mb}. It must be above 0.")
    pretrained = open_pretrained(os.fspath(model))
    folder = free_folder(out)
    if adapter:
        require(
            not encoder_only, "An adapter is for its whole base. Give one of --adapter and --encoder-only."
        )
        _export_adapter(with_adapter(pretrained), folder, dtype=dtype)
        return
    layout = Layout()
    config = pretrained.model
    head = Head("none", dense=pretrained.head.dense) if encoder_only else pretrained.head
    like = jax.eval_shape(lambda model: cast(model, dtype), config.abstract(head))
    found = find_weights(pretrained, config, like, head, complete=head.kind != "none")
    tensors = itertools.chain(
        pretrained.tensors(found.wanted, dtype=jnp.dtype(dtype)),
        _fresh_tensors(config, head, found.wanted, layout, dtype=jnp.dtype(dtype)),
    )
    with _undone_on_failure(folder):
        write_folder(
            folder,
            like,
            config=config,
            head=head,
            tokenizer=pretrained.tokenizer,
            settings={} if encoder_only else pretrained.settings,
            layout=layout,
            kept_files=pretrained.kept_files,
            tensors=tensors,
            dtype=dtype,
            shard_mb=shard_mb,
        )
    write_card(folder, lambda: _card(pretrained))


def _export_adapter(pretrained: PretrainedModel, folder: Path, *, dtype: str) -> None:
    if not isinstance(pretrained, Adapted):
        raise InputError(f"{pretrained.name} has no adapter. Name a run with --lora, or leave --adapter out.")
    with _undone_on_failure(folder):
        write_adapter(
            folder,
            pretrained.adapter,
            base=pretrained.base.weights,
            config=pretrained.model,
            head=pretrained.head,
            tokenizer=pretrained.tokenizer,
            settings=pretrained.settings,
            kept_files=pretrained.kept_files,
            dtype=dtype,
        )


def free_folder(out: str | os.PathLike[str]) -> Path:
    folder = locate(os.fspath(out))
    require(not folder.is_file() and not children(folder), f"{folder} is in use. Choose another --out.")
    return folder


@contextlib.contextmanager
def _undone_on_failure(folder: Path) -> Iterator[None]:
    """A fault in a tensor shows only once others are written. Those would be in the way of a second try."""
    was_there = folder.exists()
    try:
        yield
    except BaseException:
        for path in children(folder) if was_there else [folder]:
            remove(path)
        raise


def _fresh_tensors(
    config: ModelConfig, head: Head, wanted: Wanted, layout: Layout, *, dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    """The bare BERT of `transformers` has a pooler, which a tagger, for one, never had. That is drawn."""
    every = tensor_map(config, config.abstract(head), head.kind)
    slices = {path: where for path, where in every.items() if path not in wanted}

    def draw() -> dict[str, Param]:
        params = named_params(config.build(jax.random.key(0), head))
        return {path: params[path] for path in slices}

    if slices:
        yield from each_tensor(slices, jax.jit(draw)().__getitem__, layout, dtype=dtype)


def _card(pretrained: PretrainedModel) -> Card:
    if isinstance(pretrained, SavedRun):
        assert pretrained.record
        return run_card(pretrained.directory, step=pretrained.record.step, scores=pretrained.record.scores)
    return folder_card(pretrained)
