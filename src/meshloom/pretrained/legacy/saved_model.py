"""What a SavedModel, or a module of TF-Hub, says of a BERT besides its weights. Its graph is never run."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from meshloom.errors import InputError
from meshloom.pretrained.legacy.tensorflow import import_tensorflow
from meshloom.storage.paths import children

# The first operation here that a graph has gives its activation. Only the tanh form of GELU takes a power.
_ACTIVATIONS = {"Erf": "gelu", "Erfc": "gelu", "Pow": "gelu_new", "Relu": "relu"}


class SavedModel:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "saved_model.pb"

    @property
    def activation(self) -> str | None:
        functions = self._graph.graph_def.library.function
        nodes = itertools.chain(self._graph.graph_def.node, *(each.node_def for each in functions))
        operations = {node.op for node in nodes}
        return next((name for operation, name in _ACTIVATIONS.items() if operation in operations), None)

    @property
    def head_size(self) -> int | None:
        """Of the original BERT, whose kernels do not show it. That scales its scores by the inverse root."""
        scale = _constant(self._graph, r"(.*/)?encoder/layer_0/attention/self/Mul/y")
        return round(scale**-2) if scale else None

    @property
    def lowercase(self) -> bool | None:
        """As a module of TensorFlow 1 states it."""
        for graph in self._graphs:
            signature = graph.signature_def.get("tokenization_info")
            if signature and "do_lower_case" in signature.outputs:
                node, _, _ = signature.outputs["do_lower_case"].name.partition(":")
                stated = _constant(graph, re.escape(node))
                return None if stated is None else bool(stated)
        return None

    @property
    def vocabulary(self) -> Path | None:
        """It keeps the name that it had when the model was saved."""
        files = [file for file in children(self._folder / "assets") if file.suffix == ".txt"]
        if len(files) > 1:
            files = [file for file in files if file.name == "vocab.txt"]
        return files[0] if files else None

    @property
    def _graph(self) -> Any:
        """A module has one for inference, and a second with the tag for training."""
        return min(self._graphs, key=lambda graph: "train" in graph.meta_info_def.tags)

    @functools.cached_property
    def _graphs(self) -> list[Any]:
        schema = import_tensorflow(self._file, "tensorflow.core.protobuf.saved_model_pb2")
        try:
            graphs = list(schema.SavedModel.FromString(self._file.read_bytes()).meta_graphs)
        except DecodeError:
            graphs = []
        if not graphs:
            raise InputError(f"{self._file}: this graph is damaged. Copy it again.")
        return graphs


def _constant(graph: Any, pattern: str) -> float | None:
    """The value of the node with this name, if it is a single number or truth value."""
    for node in graph.graph_def.node:
        if node.op == "Const" and re.fullmatch(pattern, node.name):
            tensor = node.attr["value"].tensor
            return next(itertools.chain(tensor.float_val, tensor.bool_val), None)
    return None
