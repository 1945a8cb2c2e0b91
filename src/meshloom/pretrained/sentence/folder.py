"""Reading how a model embeds from sentence-transformers' files. What is not honoured is refused."""

import functools
import re
import typing
from collections.abc import Mapping
from typing import Any

from meshloom.errors import InputError, require
from meshloom.models.embedding import Pooling
from meshloom.pretrained.sentence.config import (
    ACTIVATIONS,
    DENSE,
    POOLING_FLAGS,
    PROMPT_NAMES,
    Role,
    SentenceConfig,
    Similarity,
)
from meshloom.pretrained.sentence.files import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIG,
    Module,
    only_transformer,
    read_modules,
    read_transformer_config,
    require_only,
)
from meshloom.storage.hub import read_stated

_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
# For each file, the keys that would change a vector, with the one value that we support.
_ONLY_TRANSFORMER = only_transformer(
    "feature-extraction", output="last_hidden_state", name="token_embeddings"
)
_ONLY_NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ONLY_DENSE = {**_ONLY_NORMALIZE, "use_residual": False}
_ONLY_MODEL = {"model_type": "SentenceTransformer"}


class SentenceFolder:
    """A model's files. Each setting is checked when it is asked for, so one that is overridden is not."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules = _supported_modules(name)
        self._transformer = read_transformer_config(name)
        self._model = read_stated(name, MODEL_CONFIG)
        require_only(_ONLY_TRANSFORMER, self._transformer, source=f"{name}/{TRANSFORMER_CONFIG}")
        require_only(_ONLY_MODEL, self._model, source=f"{name}/{MODEL_CONFIG}")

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
        flagged = [mode for mode, flag in POOLING_FLAGS.items() if stated.get(flag)]
        named = stated.get("pooling_mode") or flagged or "mean"
        modes: list[Any] = named if isinstance(named, list) else [named]
        require(
            all(mode in list(POOLING_FLAGS) for mode in modes),
            f"{source}: pooling_mode is {named!r}. Choose from {', '.join(POOLING_FLAGS)}.",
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
            require_only(_ONLY_NORMALIZE, stated, source=source)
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
    require_only(_ONLY_DENSE, stated, source=source)
    function = str(stated.get("activation_function", ACTIVATIONS["tanh"]))
    activation = function.rpartition(".")[2].lower()
    require(
        function.startswith("torch.nn.") and activation in ACTIVATIONS,
        f"{source}: activation_function is {function!r}, which is not supported. Use another encoder.",
    )
    layer = f"{stated.get('out_features')}:{activation}{'' if stated.get('bias', True) else ':no-bias'}"
    require(DENSE.fullmatch(layer), f"{source}: missing, or without out_features. Copy the model again.")
    return layer
