"""A checkpoint of one of the older trainers, seen as a model folder."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

from meshloom.errors import require
from meshloom.pretrained.legacy import model_garden, t5, t5x, tensorflow
from meshloom.pretrained.legacy.saved_model import SavedModel
from meshloom.pretrained.tensors import Tensor
from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object
from meshloom.tokenization.loading import find_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Where Keras and the Model Garden's train.py record an encoder's arguments.
_ARGUMENT_FILES = ("keras_metadata.pb", "saved_model.pb", "params.yaml")


class LegacyCheckpoint:
    def __init__(self, path: Path, *, is_t5x: bool) -> None:
        self._saved_model = None
        self.folder = path.parent
        """Where its config and vocabulary are, if it has them."""
        if path.parent.name == "variables" and (path.parent.parent / "saved_model.pb").is_file():
            self.folder = path.parent.parent
            self._saved_model = SavedModel(self.folder)
        self._path = path
        self._is_t5x = is_t5x
        self._has_objects = not is_t5x and tensorflow.is_object_checkpoint(path)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By the names that `transformers` gives them."""
        if self._is_t5x:
            return t5.rename_tensors(t5x.read_checkpoint(self._path))
        if self._has_objects:
            objects = self._objects
            return model_garden.rename_tensors(
                objects.variables, attributes=objects.attributes, source=str(self._path)
            )
        found = tensorflow.read_checkpoint(self._path)
        return t5.rename_tensors(found) if "shared/embedding" in found else tensorflow.rename_bert(found)

    def config(self, *, source: str) -> dict[str, Any]:
        """What its config.json would be, from a bert_config.json or else from the checkpoint itself."""
        file = model_file(str(self.folder), "bert_config.json")
        if not (self._has_objects or self._saved_model):
            return read_json_object(file) if file else t5.implied_config(self.tensors, source=source)
        self._refuse_norm_first()
        config = read_json_object(file) if file else self._implied_bert_config(source)
        activation = config.get("hidden_act", "gelu")
        if activation == "gelu" and (file or not self._saved_model):
            # The Model Garden means the tanh form by that word.
            in_graph = self._saved_model.activation if self._saved_model else None
            activation = in_graph or "gelu_new"
        return config | {"hidden_act": activation}

    def find_tokenizer(self) -> Tokenizer | None:
        """The vocabulary among a SavedModel's assets."""
        if not (self._saved_model and self._saved_model.vocabulary):
            return None
        lowercase = self._objects.lowercase if self._has_objects else self._saved_model.lowercase
        return find_tokenizer(str(self._saved_model.vocabulary), lowercase=lowercase)

    def _implied_bert_config(self, source: str) -> dict[str, Any]:
        sizes = model_garden.implied_sizes(self.tensors, source=source)
        heads = model_garden.head_count(self._objects.variables) if self._has_objects else None
        if self._saved_model:
            activation = self._saved_model.activation
            if heads is None and (head_size := self._saved_model.head_size):
                heads = sizes["hidden_size"] // head_size
        else:
            activation = self._argument("hidden_activation") or "gelu"
            log.warning(
                "%s has no bert_config.json, so it is taken for a BERT with %s, and norms after each layer.",
                source,
                activation,
            )
        require(
            heads and activation,
            f"{source}: does not show its {'activation' if heads else 'number of heads'}. "
            f"Put its bert_config.json in {self.folder}.",
        )
        return sizes | {"num_attention_heads": heads, "hidden_act": activation}

    def _refuse_norm_first(self) -> None:
        """Such an encoder has the same variables as BERT."""
        require(
            self._argument("norm_first") != "true",
            f"{self.folder}: its encoder has norm_first, and only BERT's order of the norms is supported.",
        )

    def _argument(self, name: str) -> str | None:
        """By its spelling, as the JSON is inside a message of Keras's own, and the YAML has Python's tags."""
        for file in (self.folder / each for each in _ARGUMENT_FILES):
            if file.is_file() and (found := re.search(rf'\b{name}"?: "?(\w+)'.encode(), file.read_bytes())):
                return found[1].decode()
        return None

    @functools.cached_property
    def _objects(self) -> tensorflow.ObjectCheckpoint:
        return tensorflow.read_object_checkpoint(self._path)


def find_checkpoint(name: str) -> LegacyCheckpoint | None:
    if path := tensorflow.find_checkpoint(name):
        return LegacyCheckpoint(path, is_t5x=False)
    if path := t5x.find_checkpoint(name):
        return LegacyCheckpoint(path, is_t5x=True)
    return None
