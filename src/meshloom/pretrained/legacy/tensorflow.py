"""TensorFlow's checkpoints, and the names that `transformers` gives the tensors of the original BERT's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.errors import InputError, from_extra, require
from meshloom.pretrained.tensors import Tensor
from meshloom.storage.paths import children, locate

_USE_THE_HUB = (
    "Google's BERT models are also on the Hugging Face hub: name one, such as google-bert/bert-base-uncased."
)
_NOT_WEIGHTS = r"(.*/)?(adam_[mv]|Adam(_1)?|AdamWeightDecayOptimizer(_1)?|global_step|beta[12]_power)"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OPTIMIZER_STATE = r"\.OPTIMIZER_SLOT|(^|/)optimizer/(?!_trainable_variables)"
_RENAMED = {
    r"^module/": "",  # The scope of a module of TF-Hub, in a model that was fine-tuned from one.
    r"^output_(weights|bias)$": r"classifier/\1",
    r"^cls/squad/": "qa_outputs/",
    r"layer_(\d+)": r"layer/\1",
    r"_embeddings$": "_embeddings/weight",
    r"(kernel|(output_)?weights)$": "weight",
    r"output_bias$": "bias",
    r"/": ".",
}


def find_checkpoint(name: str) -> Path | None:
    """The prefix of the checkpoint that a name gives: its folder, one of its files, or the prefix itself."""
    require(
        not re.match(r"(https?://)?(www\.)?(tfhub\.dev|kaggle\.com/models)/", name),
        f"{name} is an address on TF-Hub. Download and unpack the model, and name its folder. {_USE_THE_HUB}",
    )
    require(
        not re.match(r"https?://", name),
        f"{name} is an address. Give the name on the hub, as in OWNER/MODEL.",
    )
    path = locate(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name))
    if path.name and path.with_name(f"{path.name}.index").is_file():
        return path
    if path.name == "saved_model.pb":
        path = path.parent
    names = [child.name for child in children(path)]
    if any(each.startswith("model.safetensors") for each in names):
        return None
    if {"saved_model.pb", "tfhub_module.pb"} & set(names):
        require(
            "saved_model.pb" in names and (path / "variables" / "variables.index").is_file(),
            f"{name}: a SavedModel needs saved_model.pb and variables/variables.index. Unpack all of it. "
            f"{_USE_THE_HUB}",
        )
        return path / "variables" / "variables"
    prefixes = [each.removesuffix(".index") for each in names if each.endswith(".index")]
    require(len(prefixes) < 2, f"{name} holds several checkpoints: {', '.join(prefixes)}. Name one of them.")
    return path / prefixes[0] if prefixes else None


def import_tensorflow(path: Path, module: str = "tensorflow") -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return from_extra(module, extra="tf", needed_for=f"{path}: a TensorFlow checkpoint")


def is_object_checkpoint(prefix: Path) -> bool:
    """Whether it is of TensorFlow 2. The index has its keys as plain text, so this needs no TensorFlow."""
    # A key is stored without the start that it shares with the one before.
    return _OBJECT_GRAPH[1:].encode() in prefix.with_name(f"{prefix.name}.index").read_bytes()


def read_checkpoint(prefix: Path) -> dict[str, Tensor]:
    tensors = _tensors_by_key(prefix)
    return {name: tensor for name, tensor in tensors.items() if not re.fullmatch(_NOT_WEIGHTS, name)}


class ObjectCheckpoint(NamedTuple):
    variables: dict[str, Tensor]
    """By their own names, without scalars and the optimizer's state."""
    attributes: set[str]
    """Every path of two steps between its objects, such as classifier/kernel."""
    lowercase: bool | None
    """As a model for TF-Hub states it."""


def read_object_checkpoint(prefix: Path) -> ObjectCheckpoint:
    tensors = _tensors_by_key(prefix)
    schema = import_tensorflow(prefix, "tensorflow.core.protobuf.trackable_object_graph_pb2")
    nodes = schema.TrackableObjectGraph.FromString(tensors[_OBJECT_GRAPH].read()).nodes
    variables: dict[str, Tensor] = {}
    for value in (value for node in nodes for value in node.attributes):
        tensor = tensors.get(value.checkpoint_key)
        if tensor and tensor.shape and not re.search(_OPTIMIZER_STATE, value.checkpoint_key):
            name = value.full_name or value.checkpoint_key
            while name in variables:  # Keras does not make names unique.
                name = f"another/{name}"
            variables[name] = tensor
    attributes = {
        f"{first.local_name}/{second.local_name}"
        for node in nodes
        for first in node.children
        for second in nodes[first.node_id].children
    }
    lowercase = tensors.get("do_lower_case/.ATTRIBUTES/VARIABLE_VALUE")
    return ObjectCheckpoint(variables, attributes, bool(lowercase.read()) if lowercase else None)


def _tensors_by_key(prefix: Path) -> dict[str, Tensor]:
    tf = import_tensorflow(prefix)

    def checked_call(action: Any, *arguments: str) -> Any:
        try:
            return action(*arguments)
        except (tf.errors.OpError, ValueError, IndexError) as error:
            raise InputError(f"{prefix}: this checkpoint is damaged ({error}). Copy it again.") from None

    def tensor(name: str, shape: list[int]) -> Tensor:
        return Tensor(tuple(shape), lambda: checked_call(reader.get_tensor, name))

    reader = checked_call(tf.train.load_checkpoint, str(prefix))
    return {name: tensor(name, shape) for name, shape in reader.get_variable_to_shape_map().items()}


def rename_bert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        _rename(name): each.transposed() if name.endswith("kernel") else each
        for name, each in tensors.items()
    }


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
