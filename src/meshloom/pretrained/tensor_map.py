"""Which tensors of `transformers` hold each of a model's weights, and converting between the two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import LAYER, Param, named_params
from meshloom.mesh.placement import to_host
from meshloom.models.config import HeadKind, Model, ModelConfig
from meshloom.models.registry import family_of


@dataclass(frozen=True)
class TensorSlice:
    """Where one of our weights lies among their tensors."""

    names: Sequence[str]
    """One for each layer of a stack."""
    shape: tuple[int, ...]
    """Of each of those tensors."""
    transposed: bool
    columns: slice
    """Our part of a tensor that holds several weights side by side."""
    in_body: bool

    def read(self, tensor: Callable[[str], np.ndarray], like: Param) -> np.ndarray:
        layers = [tensor(name)[..., self.columns] for name in self.names]
        if self.transposed:
            layers = [layer.T for layer in layers]
        return (np.stack(layers) if LAYER in like.dims else layers[0]).reshape(like.shape)


def tensor_map(config: ModelConfig, model: Model, kind: HeadKind) -> dict[str, TensorSlice]:
    """For each path of a model, which may be abstract."""
    names = family_of(config).weight_names(config)
    body = {path: names.prefixed(name) for path, name in names.body.items()}
    slices = {}
    for path, param in named_params(model).items():
        root = next(filter(path.startswith, names.roots), None)
        in_body = root is not None
        table = body if in_body else names.heads[kind]
        key = path.removeprefix(root or "")
        if key in table:  # A table of embeddings, or a lone bias.
            layer = key
            name = table[key]
            transposed = False
        else:
            layer, _, part = key.rpartition(".")
            name = f"{table[layer]}.{'bias' if part == 'bias' else 'weight'}"
            transposed = part == "weight" and not (in_body and names.inputs_first)
        fused = [other for other in table if table[other] == table[layer]]
        sides = [param.count(side) for side in param.sides]
        *rows, width = reversed(sides) if transposed else sides
        start = width * fused.index(layer)
        slices[path] = TensorSlice(
            names=[name.format(number) for number in range(param.sizes.get(LAYER, 1))],
            shape=(*rows, width * len(fused)),
            transposed=transposed,
            columns=slice(start, start + width),
            in_body=in_body,
        )
    return slices


def to_tensors(config: ModelConfig, model: Model, kind: HeadKind, layout: Layout) -> dict[str, np.ndarray]:
    """A model, or its gradient, in float32 and in their names and shapes. Every process must take part."""
    params = named_params(model)
    tensors: dict[str, np.ndarray] = {}
    for path, where in tensor_map(config, model, kind).items():
        param = params[path]
        layers = to_host(layout, param).reshape(len(where.names), *map(param.count, param.sides))
        for name, value in zip(where.names, layers, strict=True):
            tensor = tensors.setdefault(name, np.empty(where.shape, np.float32))
            tensor[..., where.columns] = value.T if where.transposed else value
    return tensors


def require_tensors(
    source: str, shapes: Mapping[str, tuple[int, ...]], needed: Iterable[TensorSlice], *, advice: str = ""
) -> list[str]:
    """Refuse a source that lacks a tensor or has it in another shape. Gives those that are left over."""
    used = {name: each.shape for each in needed for name in each.names}
    missing = [name for name in used if name not in shapes]
    require(not missing, f"{source} lacks {first_few(missing)}. {advice}Check its config, or copy it again.")
    for name, shape in used.items():
        require(
            shapes[name] == shape,
            f"{source}: {name} has the shape {shapes[name]}, where the model needs {shape}. "
            "Check its config.json, and any model settings that you have changed.",
        )
    return [name for name in shapes if name not in used]


def first_few(names: list[str], limit: int = 20) -> str:
    listed = ", ".join(names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit:,} more"
