"""An array that carries the names of its dimensions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

EXPERT = "routed_expert"  # Users' models have had dimensions named `expert`, which are no stacks.
KV_HEADS = "kv_heads"
LAYER = "layer"
VOCAB = "vocab"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Param:
    """A weight, or an optimizer's statistic of one: `Param(array, ("embed", "mlp"))`."""

    value: jax.Array
    dims: tuple[str, ...] = field(metadata={"static": True})
    padding: int = field(default=0, metadata={"static": True})
    """How many entries at the end of `vocab` are zeros, there only so that a mesh divides it."""

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, without padding."""
        return dict(zip(self.dims, self.shape, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """Without padding."""
        shape = zip(self.dims, self.value.shape, strict=True)
        return tuple(size - self.padding if dim == VOCAB else size for dim, size in shape)

    @property
    def sides(self) -> tuple[tuple[str, ...], ...]:
        """The dimensions of one layer's or expert's weight as a paper writes it: two groups for a matrix.

        `embed heads head` is a matrix of `embed` by `heads head`, and `heads head` alone is a vector.
        """
        groups: list[tuple[str, ...]] = []
        for dim in self.dims:
            if dim == "head" and groups:
                groups[-1] += (dim,)
            elif dim not in (LAYER, EXPERT):
                groups.append((dim,))
        return tuple(groups)

    def count(self, dims: tuple[str, ...]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def with_padding(self, padding: int) -> Self:
        if VOCAB not in self.dims or padding == self.padding:
            return self
        added = padding - self.padding
        widths = [(0, added if dim == VOCAB else 0, 0) for dim in self.dims]
        value = jax.lax.pad(self.value, jnp.zeros((), self.value.dtype), widths)  # A negative width cuts.
        return replace(self, value=value, padding=padding)


def is_param(node: Any) -> bool:
    return isinstance(node, Param)


def map_params(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map`, with each Param as a leaf."""
    return jax.tree.map(function, tree, *others, is_leaf=is_param)


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """A tree with its floating-point arrays in another dtype."""
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def named_arrays(tree: Any) -> dict[str, Any]:
    """A tree's arrays by their dotted paths, under which checkpoints store them."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_param)
    return {dotted(path): leaf.value if is_param(leaf) else leaf for path, leaf in leaves}


def dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_params(tree: Any) -> dict[str, Param]:
    """A tree's Params by their dotted paths."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_param)
    return {dotted(path): x for path, x in leaves if is_param(x)}


def with_arrays(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """A tree with the arrays at some dotted paths replaced, inside any Params."""

    def replaced(path: Any, leaf: Any) -> Any:
        if dotted(path) not in arrays:
            return leaf
        return replace(leaf, value=arrays[dotted(path)]) if is_param(leaf) else arrays[dotted(path)]

    return jax.tree.map_with_path(replaced, tree, is_leaf=is_param)


def with_params(tree: Any, params: Mapping[str, Param]) -> Any:
    """A tree with the Params at some dotted paths replaced."""
    return jax.tree.map_with_path(lambda path, x: params.get(dotted(path), x), tree, is_leaf=is_param)
