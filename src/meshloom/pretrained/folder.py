"""Reading a model from a Hugging Face folder, here or on the hub, or a checkpoint of TensorFlow or T5X."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.mesh.placement import to_devices
from meshloom.models.config import Head, HeadKind, ModelConfig, default_labels
from meshloom.models.registry import family_of
from meshloom.pretrained import configs
from meshloom.pretrained.legacy import t5, t5x, tensorflow
from meshloom.pretrained.tensor_map import TensorSlice
from meshloom.pretrained.tensors import Tensor, read_safetensors
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object
from meshloom.tokenization.loading import find_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

SETTINGS_KEY = "meshloom"
"""The key in config.json for settings that `transformers` has no word for."""
Wanted = Mapping[str, tuple[Param, TensorSlice]]
"""By path: an abstract weight, and the tensors that hold it."""


class PretrainedModel(Protocol):
    """Whatever `MODEL` names: a folder, or a checkpoint of a run."""

    name: str
    model: ModelConfig
    settings: Mapping[str, Any]
    """Those that it was trained with, as far as it says."""

    @property
    def head(self) -> Head: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by the names that `transformers` gives them."""

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]: ...


class ModelFolder:
    """Making one reads only the config, if it has one."""

    def __init__(self, name: str, *, cache: Path) -> None:
        self.name = name
        self._cache = cache
        self._tensorflow = tensorflow.find_checkpoint(name)
        self._t5x = None if self._tensorflow else t5x.find_checkpoint(name)
        checkpoint = self._tensorflow or self._t5x
        self._folder = str(checkpoint.parent) if checkpoint else name
        file = model_file(self._folder, "config.json") or model_file(self._folder, "bert_config.json")
        require(
            file or checkpoint,
            f"{name}: has no config.json, so it is neither a model nor a run. Check the name.",
        )
        self._json = read_json_object(file) if file else t5.implied_config(self._as_stored, source=name)
        self.model = configs.read_model(self._json, source=name)
        self._family = family_of(self.model)
        self._names = self._family.weight_names(self.model)
        settings = self._json.get(SETTINGS_KEY)
        self.settings: Mapping[str, Any] = settings if isinstance(settings, dict) else {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return find_tokenizer(self._folder)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    @functools.cached_property
    def head(self) -> Head:
        kind = self._head_kind()
        if kind not in ("classify", "tag"):
            return Head(kind)
        output = self._tensors.get(f"{self._names.heads[kind]['classes']}.weight")
        labels = configs.read_labels(self._json, source=self.name)
        return Head(kind, labels or default_labels(output.shape[0] if output and output.shape else 2))

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        """The host holds one weight at a time."""
        return {
            path: to_devices(layout, where.read(lambda name: self._tensors[name].read(), like), like)
            for path, (like, where) in wanted.items()
        }

    def _head_kind(self) -> HeadKind:
        """By the class that the config names, or else by the tensors. A head that we lack counts as none."""
        if self._json.get("problem_type") == "multi_label_classification":
            return "none"
        classes = str(self._json.get("architectures") or "")
        classifiers: list[HeadKind] = [k for k in ("qa", "classify", "tag") if k in self._family.classes]
        for kind in classifiers:
            # Any model's class counts, so that a relative that is stored as BERT keeps its head.
            if f"For{self._family.classes[kind].rpartition('For')[2]}" in classes:
                return kind
        kinds: list[HeadKind] = [
            "pretraining",
            "masked-lm",
            *([] if classes else classifiers),
            "lm",
            "seq2seq",
        ]
        return next(filter(self._has_head, kinds), "none")

    def _has_head(self, kind: HeadKind) -> bool:
        layers = self._names.heads.get(kind)
        return layers is not None and all(
            any(name.startswith(layer) for name in self._tensors) for layer in layers.values()
        )

    @functools.cached_property
    def _as_stored(self) -> dict[str, Tensor]:
        if self._t5x:
            return t5.rename_tensors(t5x.read_checkpoint(self._t5x))
        if self._tensorflow:
            found = tensorflow.read_checkpoint(self._tensorflow)
            return t5.rename_tensors(found) if "shared/embedding" in found else tensorflow.rename_bert(found)
        return read_safetensors(self.name, cache=self._cache)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """Under today's names, as a model with a head has them, and each tied tensor once."""
        unprefixed = {name.partition(".")[0] for name in self._names.body.values()} | {"pooler"}
        tensors = {}
        for name, tensor in self._as_stored.items():
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
            if name.partition(".")[0] in unprefixed:
                name = self._names.prefixed(name)
            if not name.endswith(self._names.buffers):
                tensors[name] = tensor
        for second, first in self._names.tied.items():
            if repeated := tensors.pop(second, None):
                require(
                    np.array_equal(tensors.setdefault(first, repeated).read(), repeated.read()),
                    f"{self.name}: {second} differs from {first}, and only tied weights are supported.",
                )
        return tensors
