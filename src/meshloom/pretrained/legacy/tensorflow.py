"""TensorFlow's checkpoints, and the names that `transformers` gives the tensors of the original BERT's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshloom.errors import InputError, from_extra, require
from meshloom.pretrained.tensors import Tensor
from meshloom.storage.paths import children, locate

_USE_THE_HUB = (
    "Google's BERT models are also on the Hugging Face hub: name one, such as google-bert/bert-base-uncased."
)
_NOT_WEIGHTS = r"(.*/)?(adam_[mv]|Adam(_1)?|AdamWeightDecayOptimizer(_1)?|global_step|beta[12]_power)"
_RENAMED = {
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
    refusal = f"{name} is a TF-Hub module or SavedModel, which cannot be read. {_USE_THE_HUB}"
    require(not re.match(r"(https?://)?(www\.)?(tfhub\.dev|kaggle\.com/models)/", name), refusal)
    require(
        not re.match(r"https?://", name),
        f"{name} is an address. Give the name on the hub, as in OWNER/MODEL.",
    )
    path = locate(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name))
    if path.name and path.with_name(f"{path.name}.index").is_file():
        return path
    names = [child.name for child in children(path)]
    if any(each.startswith("model.safetensors") for each in names):
        return None
    require(not {"saved_model.pb", "tfhub_module.pb"} & set(names), refusal)
    prefixes = [each.removesuffix(".index") for each in names if each.endswith(".index")]
    require(len(prefixes) < 2, f"{name} holds several checkpoints: {', '.join(prefixes)}. Name one of them.")
    return path / prefixes[0] if prefixes else None


def read_checkpoint(prefix: Path) -> dict[str, Tensor]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf = from_extra("tensorflow", extra="tf", needed_for=f"{prefix}: a TensorFlow checkpoint")

    def checked_call(action: Any, *arguments: str) -> Any:
        try:
            return action(*arguments)
        except (tf.errors.OpError, ValueError, IndexError) as error:
            raise InputError(f"{prefix}: this checkpoint is damaged ({error}). Copy it again.") from None

    def tensor(name: str, shape: list[int]) -> Tensor:
        return Tensor(tuple(shape), lambda: checked_call(reader.get_tensor, name))

    reader = checked_call(tf.train.load_checkpoint, str(prefix))
    shapes = reader.get_variable_to_shape_map()
    require(
        "_CHECKPOINTABLE_OBJECT_GRAPH" not in shapes,
        f"{prefix} is a Keras checkpoint, and only the original BERT's and T5's are read. {_USE_THE_HUB}",
    )
    return {n: tensor(n, shape) for n, shape in shapes.items() if not re.fullmatch(_NOT_WEIGHTS, n)}


def rename_bert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        _rename(name): each.transposed() if name.endswith("kernel") else each
        for name, each in tensors.items()
    }


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
