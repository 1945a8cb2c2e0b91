"""Reading a model from a Hugging Face folder, here or on the hub, or a checkpoint of TensorFlow or T5X."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, named_params, with_params
from meshloom.models.config import Head, HeadKind, Model, ModelConfig
from meshloom.pretrained import configs
from meshloom.pretrained.adapter import ADAPTER_CONFIG
from meshloom.pretrained.folder_weights import FolderWeights
from meshloom.pretrained.generation import read_generation, settings_stated_by
from meshloom.pretrained.kept_files import KeptFiles, find_kept_files
from meshloom.pretrained.legacy.checkpoints import find_checkpoint
from meshloom.pretrained.sentence.dense import read_dense
from meshloom.pretrained.tensor_map import Wanted, require_tensors, tensor_map
from meshloom.pretrained.tensors import read_safetensors
from meshloom.storage.hub import at_commit, look_up, model_file
from meshloom.storage.json_files import read_json_object
from meshloom.tokenization.loading import find_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

SETTINGS_KEY = "meshloom"
"""The key in config.json for settings that `transformers` has no word for."""


class PretrainedModel(Protocol):
    """Whatever `MODEL` names: a folder, or a checkpoint of a run."""

    name: str
    model: ModelConfig
    settings: Mapping[str, Any]
    """Those that it was trained with, as far as it says."""
    commit: str | None
    """Of a model on the hub."""

    @property
    def head(self) -> Head: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def generation(self) -> Mapping[str, Any]:
        """Its generation settings, under the keys of generation_config.json. Their values are unchecked."""

    @property
    def kept_files(self) -> KeptFiles: ...

    @property
    def sentence_folder(self) -> str | None:
        """Where any files of sentence-transformers are."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by the names that `transformers` gives them."""

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]: ...

    def tensors(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        """Those that hold the weights, one at a time, for a model that may not fit in memory."""


class ModelFolder:
    """Making one reads only the config, if it has one."""

    def __init__(self, name: str, *, cache: Path, as_base: bool = False) -> None:
        """With `as_base`, an adapter in the same folder is left to the caller."""
        self.name = name
        self._cache = cache
        self._legacy = find_checkpoint(name)
        self._folder = str(self._legacy.folder) if self._legacy else name
        require(
            as_base or not model_file(self._folder, ADAPTER_CONFIG),
            f"{name}: has a PEFT adapter ({ADAPTER_CONFIG}), and a whole model is needed here. "
            "Merge it into its base with `meshloom export`, and name that folder.",
        )
        config = look_up(self._folder, "config.json")
        self.commit = config.commit
        self._folder = at_commit(self._folder, self.commit)  # The weights may be fetched hours later.
        self._describe(self._read_config(config.file))

    def _describe(self, config: dict[str, Any]) -> None:
        self.stated = config
        """Its config.json."""
        self.model = configs.read_model(config, source=self.name)
        settings = self.stated.get(SETTINGS_KEY)
        self.settings: Mapping[str, Any] = settings if isinstance(settings, dict) else {}
        if any(key.startswith("decode.") for key in self.settings):
            # An export has these in generation_config.json too, which is where people change them.
            stated = [*settings_stated_by(self.generation), "decode.from_model"]
            self.settings = {key: value for key, value in self.settings.items() if key not in stated}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        in_assets = self._legacy.find_tokenizer() if self._legacy else None
        return in_assets or find_tokenizer(self._folder)

    @functools.cached_property
    def generation(self) -> Mapping[str, Any]:
        return read_generation(self._folder, self.stated)

    @functools.cached_property
    def kept_files(self) -> KeptFiles:
        return find_kept_files(
            self._folder, config=self.stated, generation=self.generation, max_length=self.model.max_length
        )

    @property
    def sentence_folder(self) -> str | None:
        return self._folder

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.weights.shapes

    @property
    def head(self) -> Head:
        return self.weights.head

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        return self.weights.read(wanted, layout)

    def tensors(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        return self.weights.each_tensor(wanted, dtype=dtype)

    def load(self, like: Model, kind: HeadKind, layout: Layout) -> Model:
        """The weights of an abstract model, all of which must be there."""
        slices = tensor_map(self.model, like, kind)
        require_tensors(self.name, self.shapes, slices.values())
        wanted = {path: (param, slices[path]) for path, param in named_params(like).items()}
        return with_params(like, self.read(wanted, layout))

    def _read_config(self, config: Path | None) -> dict[str, Any]:
        if self._legacy and not config:
            return self._legacy.config(source=self.name)
        if file := config or model_file(self._folder, "bert_config.json"):
            return read_json_object(file)
        raise InputError(
            f"{self.name}: has no config.json, so it is neither a model nor a run. Check the name."
        )

    @functools.cached_property
    def weights(self) -> FolderWeights:
        stored = self._legacy.tensors if self._legacy else read_safetensors(self._folder, cache=self._cache)
        dense = read_dense(self._folder, cache=self._cache)
        return FolderWeights(stored, model=self.model, stated=self.stated, source=self.name, dense=dense)
