"""How one pass through a model is computed. It is an argument, so that nothing is held in global state."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Integer

from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.nn.dropout import Noise, mix
from meshloom.nn.experts.statistics import Routing
from meshloom.nn.inputs import Segments, Tokens

Remat = Literal["none", "dots", "full"]
Kernel = Literal["cudnn", "cudnn-dropout", "splash", "interpreted"]
"""For attention. The second draws dropout's masks itself. The last is Splash in Pallas's slow interpreter."""


@dataclass(frozen=True)
class Context:
    layout: Layout = field(default_factory=Layout)
    dtype: DTypeLike = jnp.float32
    remat: Remat = "none"
    kernel: Kernel | None = None
    microbatches: int | None = None
    """How many a pipeline cuts the batch into, if that is not left to it."""
    step_bits: jax.Array | None = None
    """A hash of the seed and the step while training, and None in evaluation."""
    noise: Noise | None = None
    layer: jax.Array | int = 0
    """The number of the block that is being computed."""
    unroll: bool = False
    """Whether each layer is compiled by itself, and not all as one scan."""
    saves_memory: bool = False
    """For steps taken row by row: smaller chunks of logits, and bfloat16 that XLA does not widen."""
    grouped_kernel: bool = False
    """Whether the experts' products are those of a kernel for Hopper GPUs."""
    record_routing: Callable[[Routing], None] | None = None
    """A stack with experts calls it after each pass, outside its scans."""

    def weight(self, param: Param, dtype: DTypeLike | None = None) -> jax.Array:
        """A weight in the dtype and layout to compute with. Under FSDP, this is where it is gathered."""
        return self.layout.constrain(param.value.astype(dtype or self.dtype), param.dims)

    def constrain(self, x: jax.Array, dims: str) -> jax.Array:
        return self.layout.constrain(x, dims)

    def checkpoint(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        """A layer of a user's model, whose activations the backward pass computes again as `remat` says."""
        if self.remat == "none":
            return layer
        products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(layer, policy=products if self.remat == "dots" else None)

    def precision(self) -> AbstractContextManager[None]:
        """Accelerators round float32 products to fewer bits unless they are asked not to."""
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default")

    @property
    def is_training(self) -> bool:
        return self.step_bits is not None

    def with_dropout(self, tokens: Tokens) -> Self:
        """In training, give each token the noise that follows from the step, its example and its position."""
        if self.step_bits is None or tokens.example_bits is None:
            return self
        return replace(self, noise=Noise(mix(mix(tokens.example_bits, self.step_bits), tokens.positions)))

    def keys(self, examples: Integer[Array, "batch"]) -> jax.Array:
        """A random key for each example, given numbers that tell them apart. No layout changes them."""
        key = jax.random.key(0 if self.step_bits is None else self.step_bits)
        return jax.vmap(lambda number: jax.random.fold_in(key, number))(examples)

    def map_noise(self, move: Callable[[jax.Array], jax.Array]) -> Self:
        """For tokens that have been rearranged, and keep their noise."""
        return replace(self, noise=jax.tree.map(move, self.noise))

    def gather(self, indices: Integer[Array, "batch n"] | None) -> Self:
        """The context of some tokens of each row, which keep their noise."""
        return replace(self, noise=gather(self.noise, indices))

    def in_layer(self, number: jax.Array | int) -> Self:
        return replace(self / number, layer=number)

    @property
    def untraced(self) -> Self:
        """Without its arrays, to be a static argument."""
        return replace(self, step_bits=None, noise=None, layer=0, record_routing=None)

    def __truediv__(self, site: str | jax.Array | int) -> Self:
        """The context of a part of the model, which has noise of its own. Stored runs depend on the names."""
        return self if self.noise is None else replace(self, noise=self.noise / site)


def gather(tree: Any, indices: Integer[Array, "batch n"] | None) -> Any:
    """Each array's entries at some indices of each row, or at all of them."""
    if indices is None:
        return tree

    def take(x: Any) -> Any:
        if isinstance(x, Segments):  # The indices may be in any order, so `max_segments` no longer holds.
            return Segments(take(x.ids), take(x.positions), prefix_ids=jax.tree.map(take, x.prefix_ids))
        return jax.vmap(lambda row, some: row[some])(x, indices)

    return jax.tree.map(take, tree, is_leaf=lambda x: isinstance(x, Segments))
