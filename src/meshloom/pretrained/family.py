"""How `transformers` stores one architecture: the table, and the conversions that follow from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshloom.errors import require
from meshloom.mesh.param import LAYER, Param, named_params
from meshloom.models.heads import Kind, Model, ModelConfig

CLASSES: Mapping[Kind, str] = {
    "none": "Model",
    "masked-lm": "ForMaskedLM",
    "pretraining": "ForPreTraining",
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "lm": "LMHeadModel",
    "seq2seq": "ForConditionalGeneration",
}


@dataclass(frozen=True)
class Stored:
    """Where one of our weights lies among their tensors."""

    names: Sequence[str]
    """One for each layer of a stack."""
    shape: tuple[int, ...]
    """Of each of those tensors."""
    transposed: bool
    columns: slice
    """Our part of a tensor that holds several weights side by side."""
    in_body: bool

    def ours(self, read: Callable[[str], np.ndarray], like: Param) -> np.ndarray:
        parts = [read(name)[..., self.columns] for name in self.names]
        parts = [part.T for part in parts] if self.transposed else parts
        return (np.stack(parts) if LAYER in like.dims else parts[0]).reshape(tuple(like.sizes.values()))


def require_tensors(
    source: str, shapes: Mapping[str, tuple[int, ...]], needed: Iterable[Stored], *, advice: str = ""
) -> list[str]:
    """Refuse a source that lacks a tensor or has it in another shape. Gives those that are left over."""
    used = {name: each.shape for each in needed for name in each.names}
    missing = [name for name in used if name not in shapes]
    require(not missing, f"{source} lacks {some(missing)}. {advice}Check its config, or copy it again.")
    for name, shape in used.items():
        require(
            shapes[name] == shape,
            f"{source}: {name} has the shape {shapes[name]}, where the model needs {shape}. "
            "Check its config.json, and any model settings that you have changed.",
        )
    return [name for name in shapes if name not in used]


def some(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str
    """The start of its classes' names."""
    prefix: str
    """The start of its body's tensors' names, in a model that has a head."""
    defaults: ModelConfig
    keys: Mapping[str, str]
    """Our settings, and what its config calls them."""
    fixed: Mapping[str, Any]
    """Options that would make it another model, with the only value that is supported."""
    body: Mapping[str, str]
    """Paths of layers or tables, and their names. Layers of one name lie side by side in one tensor."""
    roots: tuple[str, ...] = ("body.", "encoder.")
    """The start of the body's paths in our models."""
    gated: Mapping[str, str] = field(default_factory=dict)
    """Names that are other ones when the feed-forward is gated."""
    heads: Mapping[Kind, Mapping[str, str]]
    tied: Mapping[str, str] = field(default_factory=dict)
    """Second names under which some files repeat a tensor."""
    inputs_first: bool = False
    """Whether the blocks' matrices are inputs by outputs, and not outputs by inputs as in torch.nn.Linear."""

    def prefixed(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def stored(self, model: Model, kind: Kind) -> dict[str, Stored]:
        """For each path of a model, which may be abstract."""
        params = named_params(model)
        found = {}
        names = {**self.body, **self.gated} if any(".gated." in path for path in params) else self.body
        body = {path: self.prefixed(name) for path, name in names.items()}
        for path, param in params.items():
            root = next(filter(path.startswith, self.roots), None)
            in_body = root is not None
            table = body if in_body else self.heads[kind]
            key = path.removeprefix(root or "")
            owner, _, part = (key, "", "") if key in table else key.rpartition(".")
            name = table[owner] + {"": "", "bias": ".bias"}.get(part, ".weight")
            sharing = [each for each in table if table[each] == table[owner]]
            transposed = part == "weight" and not (in_body and self.inputs_first)
            *rows, width = [param.count(side) for side in param.sides][:: -1 if transposed else 1]
            found[path] = Stored(
                names=[name.format(layer) for layer in range(param.sizes.get(LAYER, 1))],
                shape=(*rows, width * len(sharing)),
                transposed=transposed,
                columns=slice(width * sharing.index(owner), width * (sharing.index(owner) + 1)),
                in_body=in_body,
            )
        return found

    def tensors(
        self, model: Model, kind: Kind, fetch: Callable[[Param], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """A model, or its gradient, in float32 and in their names and shapes."""
        tensors: dict[str, np.ndarray] = {}
        for param, stored in zip(
            named_params(model).values(), self.stored(model, kind).values(), strict=True
        ):
            layers = fetch(param).reshape(len(stored.names), *map(param.count, param.sides))
            for name, value in zip(stored.names, layers, strict=True):
                whole = tensors.setdefault(name, np.empty(stored.shape, np.float32))
                whole[..., stored.columns] = value.T if stored.transposed else value
        return tensors
