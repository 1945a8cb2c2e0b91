"""Writing a model as a Hugging Face folder."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from meshloom.errors import require
from meshloom.jobs.pretrained import open_model, remembered
from meshloom.jobs.weights import match
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import with_params
from meshloom.mesh.placement import to_host
from meshloom.models.heads import Head, Model, ModelConfig, abstract_model, make_model
from meshloom.pretrained.configs import FAMILIES
from meshloom.pretrained.folder import write_folder
from meshloom.storage.paths import children, locate
from meshloom.tokenization.tokenizer import Tokenizer


def export(model: str | os.PathLike[str], out: str | os.PathLike[str], *, encoder_only: bool = False) -> None:
    """Write any `MODEL` as a Hugging Face folder: with its head, or with `encoder_only`, without one."""
    origin = open_model(os.fspath(model))
    folder = free_folder(out)
    layout = Layout()
    head = Head("none") if encoder_only else origin.head
    like = abstract_model(origin.model, head)
    given = match(origin, like, head, complete=head.kind != "none").read(layout)
    # The bare BERT of `transformers` has a pooler, which a tagger, for one, never had.
    whole = jax.jit(
        lambda x: with_params(make_model(jax.random.key(0), origin.model, head), x), donate_argnums=0
    )
    settings = {} if encoder_only else origin.settings
    write_export(whole(given), origin.model, head, origin.tokenizer, settings, layout=layout, out=folder)


def free_folder(out: str | os.PathLike[str]) -> Path:
    folder = locate(os.fspath(out))
    require(not folder.is_file() and not children(folder), f"{folder} is in use. Choose another --out.")
    return folder


def write_export(
    model: Model,
    config: ModelConfig,
    head: Head,
    tokenizer: Tokenizer | None,
    settings: Mapping[str, Any],
    *,
    layout: Layout,
    out: Path,
) -> None:
    # Every process takes part in gathering the weights.
    tensors = FAMILIES[config.architecture].tensors(model, head.kind, functools.partial(to_host, layout))
    processes.on_leader(
        lambda: write_folder(
            out, tensors, model=config, head=head, tokenizer=tokenizer, settings=remembered(settings)
        )
    )
