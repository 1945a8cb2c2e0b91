"""A base model with an adapter, as a model folder whose tensors are merged as they are read."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.errors import InputError, require
from meshloom.models.config import ModelConfig
from meshloom.models.registry import family_of
from meshloom.pretrained import configs
from meshloom.pretrained.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TASK_TYPES, Adapter
from meshloom.pretrained.folder import ModelFolder
from meshloom.pretrained.folder_weights import FolderWeights
from meshloom.pretrained.generation import read_generation
from meshloom.pretrained.kept_files import KeptFiles, find_kept_files
from meshloom.pretrained.sentence.dense import read_dense
from meshloom.pretrained.sentence.files import MODULES
from meshloom.pretrained.tensors import Tensor, read_tensor_file
from meshloom.storage.hub import at_commit, look_up, model_file, read_stated
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import locate
from meshloom.tokenization.loading import find_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

MODEL_CONFIG = "meshloom_config.json"
"""The merged model's config.json. Under that name, `transformers` would look for whole weights."""
CHECKSUM_KEY = "meshloom_base_checksum"


class AdapterFolder(ModelFolder):
    """What the folder does not say itself, such as the tokenizer, is its base's."""

    def __init__(self, name: str, *, cache: Path) -> None:
        config = look_up(name, ADAPTER_CONFIG)
        assert config.file
        self.name = name
        self._cache = cache
        self.commit = config.commit
        self._folder = at_commit(name, self.commit)
        self.adapter = Adapter(read_json_object(config.file), self._read_tensors(cache), source=name)
        own = read_stated(self._folder, MODEL_CONFIG)
        self._checksum = own.get(CHECKSUM_KEY)
        self.base = self._open_base(cache)
        self._describe(own or self._merged_config())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        own = find_tokenizer(self._folder)
        if own is None or own.stated.stop_ids or self.base.tokenizer is None:
            return own or self.base.tokenizer
        stated = replace(own.stated, stop_ids=self.base.tokenizer.stated.stop_ids)
        return Tokenizer(own.backend, name=own.name, stated=stated, conventions=own.conventions)

    @functools.cached_property
    def generation(self) -> Mapping[str, Any]:
        return read_generation(self._folder, {}) or self.base.generation

    @functools.cached_property
    def kept_files(self) -> KeptFiles:
        own = find_kept_files(
            self._folder, config=self.stated, generation=self.generation, max_length=self.model.max_length
        )
        return {**self.base.kept_files, **own}

    @property
    def sentence_folder(self) -> str | None:
        return self._folder if model_file(self._folder, MODULES) else self.base.sentence_folder

    @functools.cached_property
    def weights(self) -> FolderWeights:
        if self._checksum:
            fix = f"Name the right one as base_model_name_or_path in {ADAPTER_CONFIG}."
            require_same_base(self.base, self._checksum, of=self.name, fix=fix)
        dense = read_dense(self._folder, cache=self._cache)
        return merged_weights(self.base, self.adapter, self.model, stated=self.stated, dense=dense)

    def _read_tensors(self, cache: Path) -> dict[str, Tensor]:
        file = model_file(self._folder, ADAPTER_WEIGHTS)
        if file is None:
            raise InputError(
                f"{self.name}: has no {ADAPTER_WEIGHTS}. Pickled weights, such as adapter_model.bin, are "
                "never opened: load them in PEFT, and write them again with save_pretrained."
            )
        return read_tensor_file(file, cache=cache)

    def _open_base(self, cache: Path) -> ModelFolder:
        if model_file(self._folder, "config.json"):  # As in `transformers`, a whole model beside it wins.
            return ModelFolder(self._folder, cache=cache, as_base=True)
        config = self.adapter.config
        name = config.get("base_model_name_or_path")
        fix = f"Name it as base_model_name_or_path in {ADAPTER_CONFIG}."
        if not (name and isinstance(name, str)):
            raise InputError(f"{self.name}: the adapter does not say what its base is. {fix}")
        beside = locate(self._folder).absolute().parent / "base"
        if locate(name).name == "base" and not locate(name).exists() and beside.is_dir() and self._checksum:
            name = str(beside)  # A run that holds its own base has been moved.
        try:
            is_folder = look_up(name, "config.json").commit is None
            return ModelFolder(name if is_folder else at_commit(name, config.get("revision")), cache=cache)
        except InputError as error:
            raise InputError(f"{self.name}: the adapter's base cannot be opened. {fix} {error}") from None

    def _merged_config(self) -> dict[str, Any]:
        """The base's, with the adapter's head and vocabulary."""
        stated = dict(configs.text_config(self.base.stated))
        model = self.base.model
        family = family_of(model)
        names = family.weight_names(model)
        by_task_type = {task_type: kind for kind, task_type in TASK_TYPES.items() if kind in family.classes}
        kind = by_task_type.get(str(self.adapter.config.get("task_type")), self.base.head.kind)
        changed = changed_tensors(self.base, self.adapter)
        classes = changed.get(f"{names.heads[kind].get('classes')}.weight")
        if kind != self.base.head.kind or (classes and classes.shape[0] != self.base.head.num_labels):
            stated = {
                key: x for key, x in stated.items() if key not in ("id2label", "problem_type", "meshloom")
            }
            stated["architectures"] = [family.classes[kind]]
        if words := changed.get(names.prefixed(names.body["words"])):
            stated[family.config_keys["vocab"]] = words.shape[0]
        for second, first in names.tied_in(kind).items():
            if _have_parted(changed.get(first), changed.get(second), self.base.weights.tensors.get(first)):
                require(
                    model.structure == "decoder" and "tie_output" in family.config_keys,
                    f"{self.name}: the adapter makes {second} differ from {first}, and for {family.name} "
                    "only tied weights are supported. Train it with ensure_weight_tying, or without either.",
                )
                stated["tie_word_embeddings"] = False
        return stated


def merged_weights(
    base: ModelFolder,
    adapter: Adapter,
    model: ModelConfig,
    *,
    stated: Mapping[str, Any] | None = None,
    dense: Mapping[str, Tensor] | None = None,
) -> FolderWeights:
    """`stated` is the merged model's config.json, which gives its head. `dense` replaces the base's."""
    still_tied = family_of(model).weight_names(model).tied
    tensors = _with_tied_copies(base) | changed_tensors(base, adapter)
    once_each = {name: tensor for name, tensor in tensors.items() if name not in still_tied}
    return FolderWeights(
        once_each, model=model, stated=stated or {}, source=adapter.source, dense=dense or base.weights.dense
    )


def changed_tensors(base: ModelFolder, adapter: Adapter) -> dict[str, Tensor]:
    names = family_of(base.model).weight_names(base.model)

    def inputs_first(name: str) -> bool:
        return names.inputs_first and name.startswith(names.prefixed(""))

    return adapter.applied(_with_tied_copies(base), rename=base.weights.usual_name, inputs_first=inputs_first)


def require_same_base(base: ModelFolder, checksum: str, *, of: str, fix: str) -> None:
    require(
        base.weights.checksum == checksum,
        f"{base.name} is not the base that {of} was trained on: its weights have another checksum. {fix}",
    )


def _with_tied_copies(base: ModelFolder) -> dict[str, Tensor]:
    tensors = base.weights.tensors
    tied = family_of(base.model).weight_names(base.model).tied
    return tensors | {second: tensors[first] for second, first in tied.items() if first in tensors}


def _have_parted(first: Tensor | None, second: Tensor | None, original: Tensor | None) -> bool:
    """Of two tied tensors, each of which is None if the adapter leaves it as the `original`."""
    if original is None or (first is None and second is None):
        return False
    one, other = ((each or original).read().astype(np.float32) for each in (first, second))
    return one.shape != other.shape or not np.allclose(one, other, rtol=0, atol=1e-6)
