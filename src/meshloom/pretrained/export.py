"""Writing a model as a Hugging Face folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.registry import family_of
from meshloom.pretrained import configs
from meshloom.pretrained.folder import SETTINGS_KEY
from meshloom.pretrained.tensor_map import to_tensors
from meshloom.storage.files import write_atomically
from meshloom.tokenization.tokenizer import Tokenizer


def write_folder(
    folder: Path,
    model: Model,
    *,
    config: ModelConfig,
    head: Head,
    tokenizer: Tokenizer | None,
    settings: Mapping[str, Any],
    layout: Layout,
) -> None:
    """Every process takes part in gathering the weights, and process 0 writes them."""
    tensors = to_tensors(config, model, head.kind, layout)
    if head.kind == "none":
        prefix = family_of(config).weight_names(config).prefix
        tensors = {name.removeprefix(f"{prefix}."): value for name, value in tensors.items()}

    def write() -> None:
        stated = configs.to_json(config, head)
        if tokenizer:
            ids = _special_ids(tokenizer, head)
            stated = ids | stated
            tokenizer.save(
                folder, max_length=config.max_length, pad=ids["pad_token_id"], types=config.uses_token_types
            )
        if settings:
            stated[SETTINGS_KEY] = settings
        write_atomically(
            folder / "model.safetensors", safetensors.numpy.save(tensors, metadata={"format": "pt"})
        )
        write_atomically(folder / "config.json", json.dumps(stated, indent=2) + "\n")

    processes.on_leader(write)


def _special_ids(tokenizer: Tokenizer, head: Head) -> dict[str, Any]:
    pad = tokenizer.find("pad")
    if pad is None and head.kind != "lm":  # `transformers` needs one to classify a batch.
        pad = tokenizer.find("eos")
    stop_ids = tokenizer.stop_ids
    if head.kind == "seq2seq" and not stop_ids:
        stop_ids = (tokenizer.end,)
    eos = list(stop_ids) if len(stop_ids) > 1 else next(iter(stop_ids), None)
    return {"pad_token_id": pad, "bos_token_id": tokenizer.find("bos"), "eos_token_id": eos}
