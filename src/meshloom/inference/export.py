"""`meshloom export`."""

import os
from pathlib import Path

import jax

from meshloom.errors import require
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.weights import find_weights
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, with_params
from meshloom.models.config import Head, Model
from meshloom.pretrained.export import write_folder
from meshloom.storage.paths import children, locate


def export(model: str | os.PathLike[str], out: str | os.PathLike[str], *, encoder_only: bool = False) -> None:
    """Write any `MODEL` as a Hugging Face folder: with its head, or with `encoder_only`, without one."""
    pretrained = open_pretrained(os.fspath(model))
    folder = free_folder(out)
    layout = Layout()
    config = pretrained.model
    head = Head("none") if encoder_only else pretrained.head
    weights = find_weights(pretrained, config, config.abstract(head), head, complete=head.kind != "none")
    loaded = weights.load(layout)

    def completed(loaded: dict[str, Param]) -> Model:
        """The bare BERT of `transformers` has a pooler, which a tagger, for one, never had."""
        return with_params(config.build(jax.random.key(0), head), loaded)

    write_folder(
        folder,
        jax.jit(completed, donate_argnums=0)(loaded),
        config=config,
        head=head,
        tokenizer=pretrained.tokenizer,
        settings={} if encoder_only else pretrained.settings,
        layout=layout,
    )


def free_folder(out: str | os.PathLike[str]) -> Path:
    folder = locate(os.fspath(out))
    require(not folder.is_file() and not children(folder), f"{folder} is in use. Choose another --out.")
    return folder
