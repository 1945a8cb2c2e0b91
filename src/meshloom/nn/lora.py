"""LoRA (Hu et al., 2021): a frozen linear layer, with a product of two thin matrices beside it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from meshloom.mesh.param import LAYER, Param, dotted
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.linear import Linear, times_weight
from meshloom.nn.module import full, module, static
from meshloom.nn.saving import saved

RANK = "rank"


@module
class LoraLinear(Linear):
    """`x W + scale * dropout(x) A B`."""

    lora_a: Param | None
    lora_b: Param
    scale: float = static()
    dropout: float = static()
    owner_of_a: str = static()
    """A path in the block. As in PEFT, the layers in one tensor, such as GPT-2's `c_attn`, have one A."""

    @classmethod
    def of(
        cls,
        linear: Linear,
        key: jax.Array | None,
        *,
        rank: int,
        scale: float,
        dropout: float,
        owner_of_a: str,
    ) -> Self:
        """B starts as zeros, so the layer is unchanged. Without a `key`, it uses another layer's A."""
        sizes = linear.weight.sizes
        layers = {LAYER: sizes[LAYER]} if LAYER in sizes else {}
        inputs, outputs = ({dim: sizes[dim] for dim in side} for side in linear.weight.sides)
        a = None
        if key is not None:
            a_sizes = {**layers, **inputs, RANK: rank}
            bound = math.prod(inputs.values()) ** -0.5  # As torch.nn.Linear draws its weights.
            a = Param(
                jax.random.uniform(key, tuple(a_sizes.values()), jnp.float32, -bound, bound), (*a_sizes,)
            )
        b = full(0, **layers, rank=rank, **outputs)
        return cls(linear.weight, linear.bias, a, b, scale, dropout, owner_of_a)

    def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
        assert self.lora_a is not None, "`with_shared_a` comes first"
        noise = (ctx / "lora" / self.owner_of_a).noise
        dropped = dropout(x.reshape(*x.shape[:2], -1), self.dropout, noise).reshape(x.shape)
        low_rank = saved(times_weight(dropped, self.lora_a, ctx) * self.scale, ctx)
        y = times_weight(x, self.weight, ctx) + times_weight(low_rank, self.lora_b, ctx)
        return self._biased(saved(y, ctx), ctx)


def named_linears(tree: Any) -> dict[str, Linear]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_linear)
    return {dotted(path): node for path, node in leaves if _is_linear(node)}


def map_linears(function: Callable[[str, Linear], Linear], tree: Any) -> Any:
    """`function` takes each linear layer's path too."""

    def apply(path: Any, node: Any) -> Any:
        return function(dotted(path), node) if _is_linear(node) else node

    return jax.tree.map_with_path(apply, tree, is_leaf=_is_linear)


def without_lora(model: Any) -> Any:
    """The base, with nothing merged into it."""
    return map_linears(lambda _, x: Linear(x.weight, x.bias) if isinstance(x, LoraLinear) else x, model)


def with_shared_a(block: Any) -> Any:
    """A block in which each layer has its A at hand."""
    linears: dict[str, Any] = named_linears(block)

    def share(_: str, linear: Linear) -> Linear:
        if not isinstance(linear, LoraLinear):
            return linear
        return replace(linear, lora_a=linears[linear.owner_of_a].lora_a)

    return map_linears(share, block)


def _is_linear(node: Any) -> bool:
    return isinstance(node, Linear)
