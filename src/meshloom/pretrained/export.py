"""Writing a model as a Hugging Face folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import named_params
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.registry import family_of
from meshloom.pretrained import configs
from meshloom.pretrained.adapted import CHECKSUM_KEY, MODEL_CONFIG
from meshloom.pretrained.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, Adapter
from meshloom.pretrained.folder import SETTINGS_KEY
from meshloom.pretrained.folder_weights import FolderWeights
from meshloom.pretrained.generation import GENERATION, exported_generation
from meshloom.pretrained.kept_files import CONFIG, KeptFiles, json_bytes, write_files
from meshloom.pretrained.sentence.dense import dense_files, is_dense
from meshloom.pretrained.shards import SHARD_MB, write_shards
from meshloom.pretrained.tensor_map import TensorSlice, each_tensor, tensor_map
from meshloom.storage.files import write_atomically
from meshloom.tokenization.folder.classes import warn_if_overruled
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
    kept_files: KeptFiles | None = None,
    tensors: Iterable[tuple[str, np.ndarray]] | None = None,
    dtype: str = "float32",
    shard_mb: float = SHARD_MB,
    cache: str | None = None,
) -> None:
    """Every process takes part in gathering the weights, and process 0 writes them.

    For an abstract `model`, `tensors` gives each with its name, in the order of `tensor_map`.
    """
    slices = tensor_map(config, model, head.kind)
    prefix = f"{family_of(config).weight_names(config).prefix}." if head.kind == "none" else ""
    if tensors is None:
        tensors = each_tensor(slices, named_params(model).__getitem__, layout, dtype=jnp.dtype(dtype))
    if head.scale:
        tensors = _in_data_units(tensors, slices, head)
    dense = {}

    def for_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in tensors:
            if is_dense(name):
                dense[name] = tensor
            else:
                yield name.removeprefix(prefix), tensor

    shapes = {
        name.removeprefix(prefix): where.shape
        for where in slices.values()
        for name in where.stored_names
        if not is_dense(name)
    }
    write_shards(
        folder, for_shards(tensors), shapes=shapes, dtype=jnp.dtype(dtype), shard_mb=shard_mb, cache=cache
    )
    processes.on_leader(
        lambda: write_description(
            folder,
            config=config,
            head=head,
            tokenizer=tokenizer,
            settings=settings,
            kept_files={**(kept_files or {}), **dense_files(dense)},
            more={"dtype": dtype, "torch_dtype": dtype},  # For `transformers` 5 and 4.
        )
    )


def write_description(
    folder: Path,
    *,
    config: ModelConfig,
    head: Head,
    tokenizer: Tokenizer | None,
    settings: Mapping[str, Any],
    kept_files: KeptFiles,
    more: Mapping[str, Any],
    config_name: str = CONFIG,
) -> None:
    """All of a folder but its weights. `more` goes into the config, which is written last."""
    files = dict(kept_files)
    own = json.loads(files.pop(CONFIG, b"{}"))
    generation = json.loads(files.pop(GENERATION, b"{}"))
    stated = _with_special_ids(own, tokenizer, config, head) | configs.to_json(config, head) | dict(more)
    if settings:
        stated[SETTINGS_KEY] = settings
    if head.kind in ("lm", "seq2seq"):
        stop_ids = _stop_ids(tokenizer, config) if tokenizer else ()
        files[GENERATION] = json_bytes(exported_generation(generation, stated, settings, stop_ids))
    if tokenizer:
        max_length = _max_length(tokenizer, config, settings)
        tokenizer.save(
            folder, max_length=max_length, pad=_pad(tokenizer, head), types=config.uses_token_types
        )
        warn_if_overruled(tokenizer.backend, model_type=config.model_type)
    write_files(folder, files)
    write_atomically(folder / config_name, json_bytes(stated))


def write_adapter(
    folder: Path,
    adapter: Adapter,
    *,
    base: FolderWeights,
    config: ModelConfig,
    head: Head,
    tokenizer: Tokenizer | None,
    settings: Mapping[str, Any],
    kept_files: KeptFiles,
    dtype: str = "float32",
) -> None:
    """As PEFT does, with the files that say how the merged model is used. Process 0 writes, and all wait."""
    base_checksum = base.checksum

    def write() -> None:
        tensors = {name: tensor.read() for name, tensor in adapter.tensors.items()}
        if head.scale:
            slices = tensor_map(config, config.abstract(head), head.kind)
            unprefixed = ((name.removeprefix(PREFIX), tensor) for name, tensor in tensors.items())
            tensors = {PREFIX + name: x for name, x in _in_data_units(unprefixed, slices, head)}
        tensors = {name: np.ascontiguousarray(x, jnp.dtype(dtype)) for name, x in tensors.items()}
        dense = {name: tensor.read() for name, tensor in base.dense.items()} if head.dense else {}
        write_atomically(folder / ADAPTER_WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
        write_description(
            folder,
            config=config,
            head=head,
            tokenizer=tokenizer,
            settings=settings,
            kept_files={**kept_files, **dense_files(dense)},
            more={CHECKSUM_KEY: base_checksum},
            config_name=MODEL_CONFIG,
        )
        write_atomically(folder / ADAPTER_CONFIG, json_bytes(adapter.config))

    processes.on_leader(write)


def _in_data_units(
    tensors: Iterable[tuple[str, np.ndarray]], slices: Mapping[str, TensorSlice], head: Head
) -> Iterator[tuple[str, np.ndarray]]:
    """The last layer takes in the targets' mean and scale, of which other libraries would know nothing."""
    changes = {"classes.weight": (np.array(head.scale)[:, None], 0), "classes.bias": (head.scale, head.mean)}
    by_name: dict[str, Any] = {slices[path].names[0]: changes[path] for path in changes if path in slices}
    for name, tensor in tensors:
        if name in by_name:
            scale, mean = by_name[name]
            tensor = (tensor.astype(float) * scale + mean).astype(tensor.dtype)
        yield name, tensor


def _with_special_ids(
    own: Mapping[str, Any], tokenizer: Tokenizer | None, config: ModelConfig, head: Head
) -> dict[str, Any]:
    """What is kept of a model's config. The tokenizer gives the ids that this lacks, or has out of range."""
    if tokenizer is None:
        return dict(own)
    stop_ids = _stop_ids(tokenizer, config)
    ids = {
        "pad_token_id": _pad(tokenizer, head),
        "bos_token_id": tokenizer.find("bos"),
        "eos_token_id": list(stop_ids) if len(stop_ids) > 1 else next(iter(stop_ids), None),
    }
    kept = {key: value for key, value in own.items() if key not in ids or _are_ids(value, tokenizer)}
    if head.kind == "classify":  # `transformers` finds a text's last token by the tokenizer's padding.
        kept.pop("pad_token_id", None)
    return ids | kept


def _are_ids(stated: Any, tokenizer: Tokenizer) -> bool:
    ids = stated if isinstance(stated, list) else [stated]
    return all(isinstance(id_, int) and 0 <= id_ < tokenizer.size for id_ in ids)


def _max_length(tokenizer: Tokenizer, config: ModelConfig, settings: Mapping[str, Any]) -> int:
    """The tokenizer's own limit stays, unless the model was trained on longer texts."""
    if settings.get("recipe") == "rerank":  # A CrossEncoder has no other place for its length.
        return settings.get("data.length", config.max_length)
    limit = tokenizer.conventions.max_length or config.max_length
    return min(max(limit, settings.get("data.length", 0)), config.max_length)


def _pad(tokenizer: Tokenizer, head: Head) -> int | None:
    pad = tokenizer.find("pad")
    if pad is None and head.kind != "lm":  # `transformers` needs one to classify a batch.
        return tokenizer.find("eos")
    return pad


def _stop_ids(tokenizer: Tokenizer, config: ModelConfig) -> tuple[int, ...]:
    if config.structure == "encoder-decoder" and not tokenizer.stop_ids:
        return (tokenizer.end,)  # BART's classifier, too, finds the end of a text by it.
    return tokenizer.stop_ids
