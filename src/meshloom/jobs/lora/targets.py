"""Which layers of a model get LoRA's matrices and which train in full, by their names in `transformers`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.mesh.param import cast, named_params, with_params
from meshloom.models.config import Head, Model
from meshloom.models.registry import family_of
from meshloom.nn.linear import Linear
from meshloom.nn.lora import LoraLinear, map_linears, named_linears
from meshloom.nn.module import Init
from meshloom.pretrained.sentence.dense import is_dense
from meshloom.pretrained.tensor_map import TensorSlice, first_few, matches, tensor_map
from meshloom.training.freezing import Frozen

_BLOCKS = ".blocks."
_TRAINED_HEADS = ("classify", "tag", "qa")


@dataclass(frozen=True)
class Targets:
    config: RunConfig
    head: Head
    slices: Mapping[str, TensorSlice]
    """Of the base."""
    adapted: frozenset[str]
    full: frozenset[str]

    @classmethod
    def of(cls, config: RunConfig, head: Head) -> Self:
        model = config.model.abstract(head)
        slices = tensor_map(config.model, model, head.kind)
        modules = [module for where in slices.values() for module in where.modules]
        linears = block_linears(model, slices)
        tied = family_of(config.model).weight_names(config.model).tied_in(head.kind)
        aliases = {second.rpartition(".")[0]: first.rpartition(".")[0] for second, first in tied.items()}

        _refuse_experts(config, slices)
        named = _matching("lora.full", config.lora.full, [*modules, *aliases])
        full = {aliases.get(module, module) for module in named} | head_modules(slices, head)
        advice = "Other layers can train in full, with lora.full."
        adapted = _matching("lora.targets", config.lora.targets, linears, advice) or set(linears)
        frozen = _matching("train.freeze", config.train.freeze, [f"{module}.weight" for module in modules])
        frozen = {name.removesuffix(".weight") for name in frozen}
        # Its weights may not be the base's, and only what trains is saved.
        require(
            full.isdisjoint(frozen),
            f"train.freeze matches {first_few(sorted(full & frozen), 3)}, which with LoRA trains in full. "
            "Narrow the pattern.",
        )
        require(
            not any(map(is_dense, full)),
            "An adapter cannot hold a dense layer, so LoRA takes only those that the model has, frozen. "
            "Leave task.dense and lora.full as they are, or leave --lora out.",
        )
        adapted -= full | frozen
        require(
            adapted, "lora.full and train.freeze leave no layer for LoRA. Narrow them, or leave --lora out."
        )
        return cls(config, head, slices, frozenset(adapted), frozenset(full))

    def build(self, key: jax.Array) -> Model:
        """The model with random weights. What trains is in float32, whatever the base is in."""
        model = self.config.model.build(key, self.head)
        matrices = {
            path: param
            for path, param in named_params(model).items()
            if len(param.sides) > 1 and self.full.isdisjoint(self.slices[path].modules)
        }
        model = with_params(model, cast(matrices, base_dtype(self.config)))
        init = Init(key, std=0) / "lora"
        return map_linears(lambda path, linear: self._with_lora(path, linear, init), model)

    @property
    def frozen(self) -> Frozen:
        """A stack has LoRA's matrices in all its layers. In those that are no targets, B stays zero."""

        def outside(trained: Collection[str], where: TensorSlice) -> tuple[int, ...]:
            layers = enumerate(where.by_layer(where.modules))
            return tuple(layer for layer, modules in layers if modules[0] not in trained)

        layers = {path: outside(self.full, where) for path, where in self.slices.items()}
        for path, where in self.linears.items():
            layers[f"{path}.lora_b"] = outside(self.adapted, where)
            if self.owner_of_a(path) == path:
                layers[f"{path}.lora_a"] = outside(self.adapted, where)
        return Frozen.of(layers)

    @property
    def linears(self) -> dict[str, TensorSlice]:
        """The paths of the layers that have LoRA's matrices, each with where its weight lies."""
        return {
            path.removesuffix(".weight"): where
            for path, where in self.slices.items()
            if path.endswith(".weight") and not self.adapted.isdisjoint(where.modules)
        }

    def owner_of_a(self, path: str) -> str:
        """Of the layers that lie side by side in one tensor, the first."""
        linears = self.linears
        return next(other for other, where in linears.items() if where.names == linears[path].names)

    def _with_lora(self, path: str, linear: Linear, init: Init) -> Linear:
        if path not in self.linears:
            return linear
        lora = self.config.lora
        assert lora.rank
        owner = self.owner_of_a(path)
        return LoraLinear.of(
            linear,
            (init / path).key if owner == path else None,
            rank=lora.rank,
            scale=lora.scale,
            dropout=lora.dropout,
            owner_of_a=owner.partition(_BLOCKS)[2],
        )


def block_linears(model: Model, slices: Mapping[str, TensorSlice]) -> list[str]:
    """The names of the layers that can be targets."""
    paths = [path for path in named_linears(model) if _BLOCKS in path]
    return [module for path in paths for module in slices[f"{path}.weight"].modules]


def head_modules(slices: Mapping[str, TensorSlice], head: Head) -> set[str]:
    """Those that always train in full."""
    if head.kind not in _TRAINED_HEADS:
        return set()
    return {module for where in slices.values() if not where.in_body for module in where.modules}


def base_dtype(config: RunConfig) -> str:
    """Products in bfloat16 round the weights anyway, so then nothing is lost by storing them so."""
    if config.lora.base_dtype != "auto":
        return config.lora.base_dtype
    return "bfloat16" if config.train.dtype == "bfloat16" else config.train.weight_dtype


def _refuse_experts(config: RunConfig, slices: Mapping[str, TensorSlice]) -> None:
    """Versions 4 and 5 of `transformers` hold them differently, so no one adapter would suit both."""
    mixtures = {path.rpartition(".")[0] for path, where in slices.items() if where.experts}
    modules = [
        x for path, where in slices.items() if path.rpartition(".")[0] in mixtures for x in where.modules
    ]
    for setting, patterns in (("lora.targets", config.lora.targets), ("lora.full", config.lora.full)):
        for pattern in patterns:
            found = next((module for module in modules if matches(module, pattern)), None)
            require(
                found is None,
                f"{setting}: {pattern!r} matches {found}, and with LoRA the experts and their router stay "
                "frozen. Narrow the pattern, or leave --lora out. If the adapter of --init changes them, "
                "merge it first, with `meshloom export`.",
            )


def _matching(setting: str, patterns: Sequence[str], names: Sequence[str], advice: str = "") -> set[str]:
    for pattern in patterns:
        kinds = ", ".join(dict.fromkeys(map(any_layer, names)))
        require(
            any(matches(name, pattern) for name in names),
            f"{setting}: {pattern!r} matches none of {kinds}. {advice}".strip(),
        )
    return {name for name in names if any(matches(name, pattern) for pattern in patterns)}


def any_layer(name: str) -> str:
    """A pattern for the same part of every block."""
    return re.sub(r"\.\d+\.", ".*.", name, count=1)
