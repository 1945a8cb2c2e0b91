"""A run's weights without the rest of it: to start another run from, or to export."""

import os
from pathlib import Path

import jax

from meshloom.data.files import cache_folder
from meshloom.data.locations import children, locate
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.models.bert import BertConfig, PretrainingBert
from meshloom.pretrained import bert
from meshloom.runs import arrays
from meshloom.runs.directory import RunDirectory


def read_model(run: RunDirectory, like: PretrainingBert, layout: Layout, *, scratch: Path) -> PretrainingBert:
    with run.checkpoint(scratch=scratch) as found:
        if found is None:
            raise InputError(f"{run.path} has no checkpoint yet. Let it train until it saves one.")
        return arrays.read(found[1], {"model": like}, layout)["model"]


def write_export(
    model: PretrainingBert, config: BertConfig, tokenizer: Tokenizer, layout: Layout, out: Path
) -> None:
    tensors = bert.to_tensors(model, layout.fetch)  # Every process takes part in gathering them.
    processes.on_leader(lambda: bert.export(tensors, config, tokenizer, out))


def export(model: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Write `DIR`, `DIR@STEP` or `DIR@best` as a Hugging Face folder."""
    run, folder, layout = RunDirectory.named(os.fspath(model)), locate(os.fspath(out)), Layout()
    require(not folder.is_file() and not children(folder), f"{folder} is in use. Choose another --out.")
    like = jax.eval_shape(lambda: PretrainingBert.init(jax.random.key(0), run.config.model))
    weights = read_model(run, like, layout, scratch=cache_folder(None) / "scratch")
    write_export(weights, run.config.model, run.tokenizer, layout, folder)
