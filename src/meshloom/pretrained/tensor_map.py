"""Which tensors of `transformers` hold each of a model's weights, and converting between the two."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import EXPERT, LAYER, Param, named_params
from meshloom.mesh.placement import to_host
from meshloom.models.config import HeadKind, Model, ModelConfig
from meshloom.models.registry import family_of
from meshloom.nn.lora import without_lora
from meshloom.pretrained.sentence.dense import dense_folder

T = TypeVar("T")

_LARGE_STACK = 1 << 26  # Bytes.


@dataclass(frozen=True)
class TensorSlice:
    """Where one of our weights lies among their tensors."""

    names: Sequence[str]
    """One for each layer of a stack, or for each expert of each layer."""
    shape: tuple[int, ...]
    """Of each of those tensors."""
    transposed: bool
    columns: slice
    """Our part of the outputs of a tensor that holds several weights side by side."""
    in_body: bool
    absent: Collection[str] = ()
    """Names that no file holds, because that layer does not use the weight."""
    experts: int = 0
    """In each layer, if the weight is theirs."""

    @property
    def stored_names(self) -> list[str]:
        return [name for name in self.names if name not in self.absent]

    @property
    def modules(self) -> list[str]:
        """The names of the layers that hold the tensors."""
        return [name.rpartition(".")[0] for name in self.names]

    def by_layer(self, each: Sequence[T]) -> list[Sequence[T]]:
        """Something that there is for each name, grouped by layer."""
        count = self.experts or 1
        return [each[start : start + count] for start in range(0, len(each), count)]

    def part_of(self, tensor: np.ndarray) -> np.ndarray:
        """A view, with the inputs first."""
        return (tensor.T if self.transposed else tensor)[..., self.columns]

    def read(self, tensor: Callable[[str], np.ndarray], like: Param) -> np.ndarray | list[Any]:
        """Views of the tensors, so that nothing is read yet: for a stack, one for each layer."""
        tensors = [np.zeros(self.shape) if name in self.absent else tensor(name) for name in self.names]
        if self.experts:
            return self.by_layer([self.part_of(expert) for expert in tensors])
        if LAYER in like.dims:
            return [self.part_of(layer).reshape(like.shape[1:]) for layer in tensors]
        return self.part_of(tensors[0]).reshape(like.shape)


Wanted = Mapping[str, tuple[Param, TensorSlice]]
"""By path: an abstract weight, and the tensors that hold it."""


def tensor_map(config: ModelConfig, model: Model, kind: HeadKind) -> dict[str, TensorSlice]:
    """For each path of a model, which may be abstract. LoRA's matrices are none of theirs."""
    names = family_of(config).weight_names(config)
    body = {path: names.prefixed(name) for path, name in names.body.items()}
    dense = {
        f"dense.{n}.linear": f"{dense_folder(n)}.linear" for n in range(len(getattr(model, "dense", ())))
    }
    slices = {}
    for path, param in named_params(without_lora(model)).items():
        root = next(filter(path.startswith, names.roots), None)
        in_body = root is not None and path.partition(".")[0] not in names.heads[kind]
        table = body if in_body else {**names.heads[kind], **dense}
        key = path.removeprefix(root or "")
        if key in table:  # A weight by itself, such as a table of embeddings.
            layer = key
            name = table[key]
            transposed = key in names.transposed
        else:
            layer, _, part = key.rpartition(".")
            name = f"{table[layer]}.{'bias' if part == 'bias' else 'weight'}"
            transposed = part == "weight" and not (in_body and names.inputs_first)
        fused = [other for other in table if table[other] == table[layer]]
        *rows, width = (param.count(side) for side in param.sides)
        shape = (*rows, width * len(fused))
        start = width * fused.index(layer)
        numbers = itertools.product(*(range(param.sizes.get(dim, 1)) for dim in (LAYER, EXPERT)))
        slices[path] = TensorSlice(
            names=[name.format(*each) for each in numbers],
            shape=shape[::-1] if transposed else shape,
            transposed=transposed,
            columns=slice(start, start + width),
            in_body=in_body,
            absent=names.absent,
            experts=param.sizes.get(EXPERT, 0),
        )
    return slices


def each_tensor(
    slices: Mapping[str, TensorSlice], weight: Callable[[str], Param], layout: Layout, *, dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors one at a time, from the `weight` at each path. Every process must take part."""
    side_by_side = defaultdict(list)
    for path, where in slices.items():
        side_by_side[where.names[0]].append(path)
    for paths in side_by_side.values():
        where = slices[paths[0]]
        stacks = [_matrices_on_host(weight(path), layout) for path in paths]
        for name in where.names:
            parts = [(slices[path], next(stack)) for path, stack in zip(paths, stacks, strict=True)]
            if name not in where.absent:
                yield name, _joined(parts, dtype)
            del parts  # Or they would be held while the next are gathered.
        del stacks


def _joined(parts: Sequence[tuple[TensorSlice, np.ndarray]], dtype: np.dtype) -> np.ndarray:
    where, value = parts[0]
    if len(parts) == 1 and not where.transposed:  # Such as the embeddings, which are too large to copy.
        return np.ascontiguousarray(value, dtype)
    tensor = np.empty(where.shape, dtype)
    for where, value in parts:
        where.part_of(tensor)[...] = value
    return tensor


def _matrices_on_host(param: Param, layout: Layout) -> Iterator[np.ndarray]:
    """A large stack comes a layer or a few experts at a time. A small one is not worth compiling a slice."""
    sides = tuple(map(param.count, param.sides))
    is_large = param.value.nbytes > _LARGE_STACK
    if is_large and LAYER in param.dims:
        for layer in range(param.sizes[LAYER]):
            yield from _matrices_on_host(Param(param.value[layer], param.dims[1:]), layout)
    elif is_large and EXPERT in param.dims:
        count = max(1, param.sizes[EXPERT] * _LARGE_STACK // param.value.nbytes)
        for start in range(0, param.sizes[EXPERT], count):
            yield from to_host(layout, Param(param.value[start : start + count], param.dims))
    else:
        yield from to_host(layout, param).reshape(-1, *sides)


def require_tensors(
    source: str, shapes: Mapping[str, tuple[int, ...]], needed: Iterable[TensorSlice], *, advice: str = ""
) -> list[str]:
    """Refuse a source that lacks a tensor or has it in another shape. Gives those that are left over."""
    used = {name: each.shape for each in needed for name in each.stored_names}
    missing = [name for name in used if name not in shapes]
    require(not missing, f"{source} lacks {first_few(missing)}. {advice}Check its config, or copy it again.")
    for name, shape in used.items():
        require(
            shapes[name] == shape,
            f"{source}: {name} has the shape {shapes[name]}, where the model needs {shape}. "
            "Check its config.json, and any model settings that you have changed.",
        )
    return [name for name in shapes if name not in used]


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob for some dotted parts of a name: `embeddings`, `layer.[0-11]`."""
    if span := re.search(r"\[(\d{1,4})-(\d{1,4})\]", pattern):  # A glob would read that as single digits.
        numbers = [n for n in re.findall(r"\d+", name) if int(span[1]) <= int(n) <= int(span[2])]
        return any(matches(name, pattern.replace(span[0], number, 1)) for number in numbers)
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def first_few(names: list[str], limit: int = 20) -> str:
    listed = ", ".join(names[:limit])
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit:,} more"
