"""How a model makes a text into a vector: the settings, and sentence-transformers' files for them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import require
from meshloom.models.config import DenseShape
from meshloom.models.embedding import Pooling
from meshloom.pretrained.kept_files import KeptFiles, json_bytes, without_sentence_files
from meshloom.pretrained.sentence.dense import dense_folder
from meshloom.pretrained.sentence.files import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    Module,
)
from meshloom.settings import NOT_EXPORTED, words

Role = Literal["query", "document"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

PROMPT_NAMES: Mapping[Role, tuple[str, ...]] = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
}
# In the order in which the library joins them.
POOLING_FLAGS: Mapping[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
    "silu": "torch.nn.modules.activation.SiLU",
}
DENSE = re.compile(rf"([1-9]\d{{0,4}})(?::({'|'.join(ACTIVATIONS)}))?(:no-bias)?")


@dataclass(frozen=True, kw_only=True)
class SentenceConfig:
    """An export has these in the library's files and nowhere else, as that is where people change them."""

    pooling: Annotated[tuple[Pooling, ...], NOT_EXPORTED] = words(("mean",))
    include_prompt: Annotated[bool, NOT_EXPORTED] = True
    """Whether a prompt's tokens are pooled."""
    dense: Annotated[tuple[str, ...], NOT_EXPORTED] = words(())
    """Each layer's outputs and any activation, as in 512:tanh or 256:no-bias."""
    normalize: Annotated[bool, NOT_EXPORTED] = False
    dimensions: Annotated[int | None, NOT_EXPORTED] = None
    """The library's truncate_dim: how many of a vector's first numbers are used."""
    similarity: Annotated[Similarity, NOT_EXPORTED] = "cosine"
    prompt: Annotated[str, NOT_EXPORTED] = ""
    query_prompt: Annotated[str, NOT_EXPORTED] = ""
    document_prompt: Annotated[str, NOT_EXPORTED] = ""
    query_length: Annotated[int | None, NOT_EXPORTED] = None
    document_length: Annotated[int | None, NOT_EXPORTED] = None
    lowercase: Annotated[bool, NOT_EXPORTED] = False

    def __post_init__(self) -> None:
        require(self.pooling, f"task.pooling is empty. Choose from {', '.join(POOLING_FLAGS)}.")
        for layer in self.dense:
            require(DENSE.fullmatch(layer), f"task.dense has {layer!r}. Write a layer as 256 or 512:tanh.")
        for name, least in (("dimensions", 1), ("query_length", 4), ("document_length", 4)):
            value = getattr(self, name)
            require(value is None or value >= least, f"task.{name} is {value}. It must be {least} or more.")

    def dense_shapes(self, embed: int) -> tuple[DenseShape, ...]:
        shapes = []
        inputs = embed * len(self.pooling)
        for layer in filter(None, map(DENSE.fullmatch, self.dense)):
            shapes.append(DenseShape(inputs, int(layer[1]), layer[2] or "identity", bias=not layer[3]))
            inputs = shapes[-1].outputs
        return tuple(shapes)

    def width(self, embed: int) -> int:
        """Of a vector, before it is cut to `dimensions`."""
        return self.dense_shapes(embed)[-1].outputs if self.dense else embed * len(self.pooling)

    def prompt_for(self, role: Role | None) -> str:
        """A model that does not tell queries from documents has one prompt for all texts."""
        if role is None or not (self.query_prompt or self.document_prompt):
            return self.prompt
        return self.query_prompt if role == "query" else self.document_prompt


def with_sentence_files(files: KeptFiles, config: SentenceConfig, *, embed: int, length: int) -> KeptFiles:
    """In place of the model's own, in the oldest form, which all versions read. Its other prompts stay."""
    flags = {flag: mode in config.pooling for mode, flag in POOLING_FLAGS.items()}
    is_in_order = list(config.pooling) == [mode for mode in POOLING_FLAGS if mode in config.pooling]
    pooling = flags if is_in_order else {"pooling_mode": config.pooling}
    modules: dict[Module, Any] = {
        Module("Transformer", ""): None,
        Module("Pooling", "1_Pooling"): {
            "word_embedding_dimension": embed,
            **pooling,
            "include_prompt": config.include_prompt,
        },
    }
    for number, shape in enumerate(config.dense_shapes(embed)):
        modules[Module("Dense", dense_folder(number))] = {
            "in_features": shape.inputs,
            "out_features": shape.outputs,
            "bias": shape.bias,
            "activation_function": ACTIVATIONS[shape.activation],
        }
    if config.normalize:
        modules[Module("Normalize", f"{len(modules)}_Normalize")] = None
    lengths = {"query_length": config.query_length, "document_length": config.document_length}
    contents = {
        MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules)
        ],
        TRANSFORMER_CONFIG: {"max_seq_length": length, "do_lower_case": config.lowercase}
        | {key: value for key, value in lengths.items() if value},
        MODEL_CONFIG: _model_config(config, named_prompts(files)),
        **{f"{module.path}/config.json": stated for module, stated in modules.items() if stated},
    }
    return without_sentence_files(files) | {name: json_bytes(each) for name, each in contents.items()}


def named_prompts(files: KeptFiles) -> dict[str, str]:
    prompts = json.loads(files.get(MODEL_CONFIG, b"{}")).get("prompts") or {}
    return {name: text or "" for name, text in prompts.items()}


def _model_config(config: SentenceConfig, prompts: dict[str, str]) -> dict[str, Any]:
    for role, names in PROMPT_NAMES.items():
        prompts[role] = config.prompt_for(role)
        if not prompts[role]:  # Or a later name would be taken for it.
            prompts |= {name: "" for name in names if name in prompts}
    default = None
    if config.prompt:
        default = next((name for name, text in prompts.items() if text == config.prompt), "default")
        prompts[default] = config.prompt
    stated = {"prompts": prompts, "default_prompt_name": default, "similarity_fn_name": config.similarity}
    return stated | ({"truncate_dim": config.dimensions} if config.dimensions else {})
