"""A LoRA adapter as PEFT stores it: reading one, and what it makes of its base's tensors."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from meshloom.errors import InputError, require
from meshloom.models.config import HeadKind
from meshloom.pretrained.tensors import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
TASK_TYPES: Mapping[HeadKind, str] = {
    "lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "classify": "SEQ_CLS",
    "tag": "TOKEN_CLS",
    "qa": "QUESTION_ANS",
}

_HONOURED = ("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights")
_OF_THE_SCALE = ("r", "lora_alpha", "alpha_pattern", "use_rslora")
_SHOWN_BY_TENSORS = (
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "modules_to_save",
    "ensure_weight_tying",
    "fan_in_fan_out",
    "bias",
    "use_dora",
)
_WITHOUT_EFFECT = (
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
)
_KNOWN_KEYS = {*_HONOURED, *_OF_THE_SCALE, *_SHOWN_BY_TENSORS, *_WITHOUT_EFFECT}
# The others, such as PiSSA, also change the base as they load.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")


class Factors(NamedTuple):
    """Of one layer, whose weight gains `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float
    of_embeddings: bool
    magnitudes: Tensor | None
    """DoRA's (Liu et al., 2024): the length that each output's weights then get."""

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    def merged(self, weight: Tensor) -> Tensor:
        """`weight` is outputs by inputs."""

        def read() -> np.ndarray:
            a, b = (factor.read().astype(np.float32) for factor in (self.a, self.b))
            value = (self.scale * b) @ a
            value += weight.read()
            if self.magnitudes:
                value *= (self.magnitudes.read() / np.linalg.norm(value, axis=1))[:, None]
            return value

        return Tensor(weight.shape, read)


@dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any]
    """Its adapter_config.json."""
    tensors: Mapping[str, Tensor]
    """Under PEFT's names."""
    source: str

    def __post_init__(self) -> None:
        config = self.config
        advice = "Merge it into its base with PEFT's merge_and_unload, and use that folder."
        require(
            config.get("peft_type") == "LORA",
            f"{self.source}: peft_type is {config.get('peft_type')!r}, and only LORA is supported. {advice}",
        )
        refused = [key for key, value in config.items() if value and key not in _KNOWN_KEYS]
        if config.get("init_lora_weights") not in _PLAIN_STARTS:
            refused.append("init_lora_weights")
        if refused:
            raise InputError(
                f"{self.source}: {refused[0]} in {ADAPTER_CONFIG} is {config[refused[0]]!r:.60}, "
                f"which is not supported. {advice}"
            )

    @property
    def alpha(self) -> float:
        return self._number("lora_alpha", self.config.get("lora_alpha", 8))

    @property
    def is_rslora(self) -> bool:
        return bool(self.config.get("use_rslora"))

    @functools.cached_property
    def replaced(self) -> dict[str, Tensor]:
        """The tensors that it holds whole, by the names that `transformers` gives them."""
        return {
            name.removeprefix(PREFIX).replace(".base_layer.", "."): tensor
            for name, tensor in self.tensors.items()
            if not _FACTOR.fullmatch(name)
        }

    @functools.cached_property
    def factors(self) -> dict[str, Factors]:
        """By the names of their layers."""
        parts = defaultdict[str, dict[str, Tensor]](dict)
        for name, tensor in self.tensors.items():
            if factor := _FACTOR.fullmatch(name.removeprefix(PREFIX)):
                parts[factor[1]][factor[2]] = tensor
        return {layer: self._factors(layer, tensors) for layer, tensors in parts.items()}

    def without(self, is_left_out: Callable[[str], bool]) -> "Adapter":
        """Without the factors of some layers."""

        def is_kept(name: str) -> bool:
            factor = _FACTOR.fullmatch(name.removeprefix(PREFIX))
            return not (factor and is_left_out(factor[1]))

        return replace(self, tensors={name: x for name, x in self.tensors.items() if is_kept(name)})

    def applied(
        self, base: Mapping[str, Tensor], *, rename: Callable[[str], str], inputs_first: Callable[[str], bool]
    ) -> dict[str, Tensor]:
        """The tensors that differ from the base's. Each is computed when it is read."""
        changed = {rename(name): tensor for name, tensor in self.replaced.items()}
        for layer, factors in self.factors.items():
            name = rename(f"{layer}.weight")
            weight = changed.get(name) or base.get(name)
            is_transposed = factors.of_embeddings or inputs_first(name)
            shape = (factors.b.shape[0], factors.a.shape[1])
            if weight is None or weight.shape != (shape[::-1] if is_transposed else shape):
                raise InputError(
                    f"{self.source}: its base has no {name} that its factors fit. "
                    f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
                )
            merged = factors.merged(weight.transposed() if is_transposed else weight)
            changed[name] = merged.transposed() if is_transposed else merged
        return changed

    def _factors(self, layer: str, tensors: Mapping[str, Tensor]) -> Factors:
        a = tensors.get("A") or tensors.get("embedding_A")
        b = tensors.get("B") or tensors.get("embedding_B")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            raise InputError(
                f"{self.source}: {layer} lacks an A and a B of one rank. Save the adapter again."
            )
        rank = a.shape[0]
        scale = self._alpha_of(layer) / (math.sqrt(rank) if self.is_rslora else rank)
        return Factors(a, b, scale, "embedding_A" in tensors, tensors.get("magnitude_vector"))

    def _alpha_of(self, layer: str) -> float:
        try:
            for pattern, alpha in dict(self.config.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                    return self._number("alpha_pattern", alpha)
        except (re.error, TypeError, ValueError) as error:
            raise InputError(
                f"{self.source}: alpha_pattern is not understood ({error}). Repair it."
            ) from None
        return self.alpha

    def _number(self, key: str, value: Any) -> float:
        require(
            isinstance(value, int | float) and math.isfinite(value),
            f"{self.source}: {key} in {ADAPTER_CONFIG} has {value!r:.60}. It must be a number.",
        )
        return value
