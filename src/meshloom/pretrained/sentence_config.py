"""How a model makes a text into a vector: read from sentence-transformers' files, and written to them."""

import functools
import json
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import InputError, require
from meshloom.models.config import DenseShape
from meshloom.models.embedding import Pooling
from meshloom.pretrained.dense_files import dense_folder
from meshloom.pretrained.kept_files import KeptFiles, json_bytes, without_sentence_files
from meshloom.pretrained.sentence_files import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    Module,
    read_modules,
    read_transformer_config,
)
from meshloom.settings import NOT_EXPORTED, words
from meshloom.storage.hub import read_stated

Role = Literal["query", "document"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

PROMPT_NAMES: Mapping[Role, tuple[str, ...]] = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
}
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
# In the order in which the library joins them.
_POOLING_FLAGS: Mapping[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
    "silu": "torch.nn.modules.activation.SiLU",
}
_DENSE = re.compile(rf"([1-9]\d{{0,4}})(?::({'|'.join(_ACTIVATIONS)}))?(:no-bias)?")

# For each file, the keys that would change a vector, with the one value that we support.
_ONLY_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "tokenizer_name_or_path": None,
    "query_expansion": None,
    **{f"{name}_args": {} for name in ("model", "tokenizer", "config")},
    **{f"{name}_kwargs": {} for name in ("model", "processor", "config", "processing")},
}
_ONLY_NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ONLY_DENSE = {**_ONLY_NORMALIZE, "use_residual": False}
_ONLY_MODEL = {"model_type": "SentenceTransformer"}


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
        require(self.pooling, f"task.pooling is empty. Choose from {', '.join(_POOLING_FLAGS)}.")
        for layer in self.dense:
            require(_DENSE.fullmatch(layer), f"task.dense has {layer!r}. Write a layer as 256 or 512:tanh.")
        for name, least in (("dimensions", 1), ("query_length", 4), ("document_length", 4)):
            value = getattr(self, name)
            require(value is None or value >= least, f"task.{name} is {value}. It must be {least} or more.")

    def dense_shapes(self, embed: int) -> tuple[DenseShape, ...]:
        shapes = []
        inputs = embed * len(self.pooling)
        for layer in filter(None, map(_DENSE.fullmatch, self.dense)):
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


class SentenceFolder:
    """A model's files. Each setting is checked when it is asked for, so one that is overridden is not."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules = _supported_modules(name)
        self._transformer = read_transformer_config(name)
        self._model = read_stated(name, MODEL_CONFIG)
        _require_only(_ONLY_TRANSFORMER, self._transformer, source=f"{name}/{TRANSFORMER_CONFIG}")
        _require_only(_ONLY_MODEL, self._model, source=f"{name}/{MODEL_CONFIG}")

    def config(self, *, max_length: int) -> SentenceConfig:
        """Of a model that has the modules."""
        length = self.length(None, max_length=max_length)
        lengths = {role: self.length(role, max_length=max_length) for role in PROMPT_NAMES}
        return SentenceConfig(
            pooling=self.pooling,
            include_prompt=self.include_prompt,
            dense=self.dense,
            normalize=self.normalize,
            dimensions=self.dimensions,
            similarity=self.similarity,
            prompt=self.prompt(None),
            query_prompt=self.prompt("query"),
            document_prompt=self.prompt("document"),
            query_length=None if lengths["query"] == length else lengths["query"],
            document_length=None if lengths["document"] == length else lengths["document"],
            lowercase=self.lowercase,
        )

    def length(self, role: Role | None, *, max_length: int) -> int:
        length = self._transformer.get(f"{role}_length") or self._transformer["max_seq_length"]
        return int(min(length, max_length)) if isinstance(length, int | float) else max_length

    def prompt(self, role: Role | None) -> str:
        """That of `encode_query` or `encode_document`, or for a model with neither, that of `encode`."""
        source = f"{self.name}/{MODEL_CONFIG}"
        prompts = self._model.get("prompts") or {}
        if not isinstance(prompts, dict) or not all(isinstance(x, str | None) for x in prompts.values()):
            raise InputError(f"{source}: prompts must give a text for each name. Repair it.")
        default = self._model.get("default_prompt_name")
        require(
            default is None or default in list(prompts),
            f"{source}: default_prompt_name is {default!r}, which is not in prompts. Repair it.",
        )
        has_roles = any(prompts.get(name) for names in PROMPT_NAMES.values() for name in names)
        names = PROMPT_NAMES[role] if role and has_roles else (default,)
        stated = next(filter(None, map(prompts.get, names)), "")
        return stated or (_E5_PROMPTS[role] if role and self._is_e5 else "")

    @property
    def lowercase(self) -> bool:
        return self._transformer.get("do_lower_case") is True

    @property
    def dimensions(self) -> int | None:
        dimensions = self._model.get("truncate_dim")
        require(
            dimensions is None or (isinstance(dimensions, int) and dimensions > 0),
            f"{self.name}/{MODEL_CONFIG}: truncate_dim is {dimensions!r}. Make it 1 or more, or remove it.",
        )
        return dimensions

    @property
    def similarity(self) -> Similarity:
        similarity: Any = self._model.get("similarity_fn_name") or "cosine"
        require(
            similarity in typing.get_args(Similarity),
            f"{self.name}/{MODEL_CONFIG}: similarity_fn_name is {similarity!r}. Make it cosine or dot.",
        )
        return similarity

    @property
    def pooling(self) -> tuple[Pooling, ...]:
        [(source, stated)] = self._configs("Pooling")
        require(stated, f"{source}: missing or empty. Copy the model again, or choose with --pooling.")
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if stated.get(flag)]
        named = stated.get("pooling_mode") or flagged or "mean"
        modes: list[Any] = named if isinstance(named, list) else [named]
        require(
            all(mode in list(_POOLING_FLAGS) for mode in modes),
            f"{source}: pooling_mode is {named!r}. Choose from {', '.join(_POOLING_FLAGS)}.",
        )
        return tuple(modes)

    @property
    def include_prompt(self) -> bool:
        return all(stated.get("include_prompt", True) for _, stated in self._configs("Pooling"))

    @property
    def dense(self) -> tuple[str, ...]:
        return tuple(_dense_layer(stated, source=source) for source, stated in self._configs("Dense"))

    @property
    def normalize(self) -> bool:
        configs = self._configs("Normalize")
        for source, stated in configs:
            _require_only(_ONLY_NORMALIZE, stated, source=source)
        return bool(configs)

    @functools.cached_property
    def _is_e5(self) -> bool:
        """E5's prompts are stated only in its model card."""
        original = str(read_stated(self.name, "config.json").get("_name_or_path"))
        names = (self.name.rstrip("/").rpartition("/")[2], original)
        return any(re.search(r"(^|[/_-])e5[_-](small|base|large)", each, re.IGNORECASE) for each in names)

    def _configs(self, kind: str) -> list[tuple[str, dict[str, Any]]]:
        files = [f"{module.path}/config.json" for module in self.modules if module.kind == kind]
        return [(f"{self.name}/{file}", read_stated(self.name, file)) for file in files]


def with_sentence_files(files: KeptFiles, config: SentenceConfig, *, embed: int, length: int) -> KeptFiles:
    """In place of the model's own, in the oldest form, which all versions read. Its other prompts stay."""
    flags = {flag: mode in config.pooling for mode, flag in _POOLING_FLAGS.items()}
    is_in_order = list(config.pooling) == [mode for mode in _POOLING_FLAGS if mode in config.pooling]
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
            "activation_function": _ACTIVATIONS[shape.activation],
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
        | {key: min(value, length) for key, value in lengths.items() if value},
        MODEL_CONFIG: _model_config(config, named_prompts(files)),
        **{f"{module.path}/config.json": stated for module, stated in modules.items() if stated},
    }
    return without_sentence_files(files) | {name: json_bytes(each) for name, each in contents.items()}


def named_prompts(files: KeptFiles) -> dict[str, str]:
    prompts = json.loads(files.get(MODEL_CONFIG, b"{}")).get("prompts") or {}
    return {name: text or "" for name, text in prompts.items()}


def _model_config(config: SentenceConfig, prompts: dict[str, str]) -> dict[str, Any]:
    for role, names in PROMPT_NAMES.items():
        prompts |= {name: config.prompt_for(role) for name in names if name == role or name in prompts}
    default = None
    if config.prompt:
        default = next((name for name, text in prompts.items() if text == config.prompt), "default")
        prompts[default] = config.prompt
    stated = {"prompts": prompts, "default_prompt_name": default, "similarity_fn_name": config.similarity}
    return _ONLY_MODEL | stated | ({"truncate_dim": config.dimensions} if config.dimensions else {})


def _supported_modules(name: str) -> list[Module]:
    modules = [module for module in read_modules(name) if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    others = sorted(set(kinds) - {"Transformer", "Pooling", "Dense", "Normalize"})
    require(not others, f"{name}: its {', '.join(others)} module is not supported. Use another encoder.")
    is_in_order = re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds))
    require(
        not modules or (is_in_order and not modules[0].path),
        f"{name}/{MODULES}: only a Transformer in the folder itself, then Pooling, and then perhaps "
        "Dense layers and Normalize are supported. Use another encoder.",
    )
    return modules


def _dense_layer(stated: Mapping[str, Any], *, source: str) -> str:
    _require_only(_ONLY_DENSE, stated, source=source)
    function = str(stated.get("activation_function", _ACTIVATIONS["tanh"]))
    activation = function.rpartition(".")[2].lower()
    require(
        function.startswith("torch.nn.") and activation in _ACTIVATIONS,
        f"{source}: activation_function is {function!r}, which is not supported. Use another encoder.",
    )
    layer = f"{stated.get('out_features')}:{activation}{'' if stated.get('bias', True) else ':no-bias'}"
    require(_DENSE.fullmatch(layer), f"{source}: missing, or without out_features. Copy the model again.")
    return layer


def _require_only(supported: Mapping[str, Any], stated: Mapping[str, Any], *, source: str) -> None:
    for key, value in supported.items():
        require(
            stated.get(key) in (None, value),
            f"{source}: {key} is {stated.get(key)!r}, and only {value!r} is supported. Use another encoder.",
        )
