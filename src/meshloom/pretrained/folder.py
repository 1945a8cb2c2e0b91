"""A model as a Hugging Face folder, here or on the hub, or as a checkpoint of TensorFlow or T5X."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.mesh.placement import to_devices
from meshloom.models.bert import BertConfig
from meshloom.models.heads import Head, ModelConfig, unnamed
from meshloom.models.t5 import T5Config
from meshloom.pretrained import configs
from meshloom.pretrained.family import CLASSES, Stored
from meshloom.pretrained.legacy import t5 as old_t5
from meshloom.pretrained.legacy import t5x, tensorflow
from meshloom.pretrained.tensors import Tensor, read_safetensors
from meshloom.storage.files import write_atomically
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object
from meshloom.tokenization.loading import find_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

_OURS = "meshloom"  # The key in config.json for settings that `transformers` has no word for.
_BUFFERS = (
    r".*\.(position_ids|token_type_ids|attn\.bias|attn\.masked_bias|EncDecAttention\.relative_\w+\.weight)"
)


class ModelFolder:
    """Making one reads only the config, if it has one."""

    def __init__(self, name: str, *, cache: Path) -> None:
        self.name = name
        self._cache = cache
        self._tensorflow = tensorflow.find_checkpoint(name)
        self._t5x = None if self._tensorflow else t5x.find_checkpoint(name)
        checkpoint = self._tensorflow or self._t5x
        self._folder = str(checkpoint.parent) if checkpoint else name
        if file := model_file(self._folder, "config.json") or model_file(self._folder, "bert_config.json"):
            self._described = read_json_object(file)
        else:
            require(
                checkpoint, f"{name}: has no config.json, so it is neither a model nor a run. Check the name."
            )
            self._described = old_t5.implied_config(self._found, source=name)
        self.model = configs.read_model(self._described, source=name)
        self._family = configs.FAMILIES[self.model.architecture]
        ours = self._described.get(_OURS)
        self.settings: Mapping[str, Any] = ours if isinstance(ours, dict) else {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return find_tokenizer(self._folder)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    @functools.cached_property
    def head(self) -> Head:
        """By the class that the config names, or else by the tensors. One that we lack counts as none."""
        classes = str(self._described.get("architectures") or "")
        named = [
            kind
            for kind in ("classify", "tag", "qa")
            if CLASSES[kind] in classes and kind in self._family.heads
        ]
        unnamed_class = () if classes else ("qa", "classify", "tag")
        held = [
            kind
            for kind in ("pretraining", "masked-lm", *unnamed_class, "lm", "seq2seq")
            if self._holds(kind)
        ]
        kind: Any = next(iter(named + held), "none")
        if self._described.get("problem_type") == "multi_label_classification":
            kind = "none"
        if kind not in ("classify", "tag"):
            return Head(kind)
        last = self._tensors.get(f"{self._family.heads[kind]['classes']}.weight")
        labels = configs.read_labels(self._described, source=self.name)
        return Head(kind, labels or unnamed(last.shape[0] if last and last.shape else 2))

    def read(self, wanted: Mapping[str, tuple[Param, Stored]], layout: Layout) -> dict[str, Param]:
        """The host holds one weight at a time."""
        return {
            path: to_devices(layout, stored.ours(lambda name: self._tensors[name].read(), like), like)
            for path, (like, stored) in wanted.items()
        }

    def _holds(self, kind: Any) -> bool:
        layers = self._family.heads.get(kind)
        return layers is not None and all(
            any(name.startswith(layer) for name in self._tensors) for layer in layers.values()
        )

    @functools.cached_property
    def _found(self) -> dict[str, Tensor]:
        if self._t5x:
            return old_t5.renamed(t5x.read_checkpoint(self._t5x))
        if self._tensorflow:
            found = tensorflow.read_checkpoint(self._tensorflow)
            return old_t5.renamed(found) if "shared/embedding" in found else tensorflow.of_bert(found)
        return read_safetensors(self.name, cache=self._cache)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """Under today's names, as a model with a head has them, and each tied tensor once."""
        family = self._family
        found = self._found
        bare = {name.partition(".")[0] for name in family.body.values()} | {"pooler"}
        tensors = {}
        for name, tensor in found.items():
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
            if not re.fullmatch(_BUFFERS, name):
                tensors[family.prefixed(name) if name.partition(".")[0] in bare else name] = tensor
        tied = dict(family.tied)
        if isinstance(self.model, T5Config) and self.model.tie_output:
            tied[family.body["output"]] = family.body["words"]
        for second, first in tied.items():
            if repeated := tensors.pop(second, None):
                require(
                    np.array_equal(tensors.setdefault(first, repeated).read(), repeated.read()),
                    f"{self.name}: {second} differs from {first}, and only tied weights are supported.",
                )
        return tensors


def write_folder(
    folder: Path,
    tensors: Mapping[str, np.ndarray],
    *,
    model: ModelConfig,
    head: Head,
    tokenizer: Tokenizer | None,
    settings: Mapping[str, Any],
) -> None:
    family = configs.FAMILIES[model.architecture]
    described = configs.describe(model, head)
    if head.kind == "none":
        tensors = {name.removeprefix(f"{family.prefix}."): value for name, value in tensors.items()}
    if tokenizer:
        # GPT-2 has no padding of its own, and `transformers` needs one to classify a batch.
        pad = tokenizer.find("pad" if "pad" in tokenizer.specials or head.kind == "lm" else "eos")
        ids = {
            "pad": pad,
            "bos": tokenizer.find("bos"),
            "eos": tokenizer.end if head.kind == "seq2seq" else tokenizer.find("eos"),
        }
        described = {f"{role}_token_id": id_ for role, id_ in ids.items()} | described
        types = isinstance(model, BertConfig) and model.architecture == "bert" and model.types > 1
        tokenizer.save(folder, max_length=model.max_length, pad=pad, types=types)
    write_atomically(
        folder / "model.safetensors", safetensors.numpy.save(dict(tensors), metadata={"format": "pt"})
    )
    described |= {_OURS: settings} if settings else {}
    write_atomically(folder / "config.json", json.dumps(described, indent=2) + "\n")
