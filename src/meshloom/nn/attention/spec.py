"""What one attention computes, as data. Every back end takes this, and says which specs it can."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Integer, UInt32

from meshloom.mesh.layout import Layout
from meshloom.nn.inputs import Segments
from meshloom.nn.module import module, static

Bias = Partial
"""From the indices of n queries in their row to the [#batch, #heads, n, seq] that their scores gain.

A kernel takes it to be the same in every row, and to depend only on the distance from query to key.
"""

Feature = Literal["window", "shared_prefix", "bias", "soft_cap", "grouped_query", "dropout", "query_subset"]
"""What a spec may ask for besides segments and a causal mask, which every back end has."""


@module
class AttentionSpec:
    """A query sees the keys of its own segment. The other fields narrow or widen that."""

    queries: Segments
    keys: Segments
    causal: bool = static(default=False)
    window: int | None = static(default=None)
    """A query sees only the keys that are fewer than this many positions away."""
    prefix_ids: Integer[Array, "batch n"] | None = None
    """For each query, an earlier segment that it also sees, such as a prompt that two answers share."""
    scale: float = static(default=1.0)
    """Of the scores."""
    soft_cap: float | None = static(default=None)
    """Scores become `soft_cap * tanh(scores / soft_cap)`, before the bias."""
    bias: Bias | None = None
    group_size: int = static(default=1)
    """How many query heads share one key-value head."""
    dropout: float = static(default=0.0)
    dropout_bits: UInt32[Array, "batch heads n"] | None = None
    """With the key's position, these decide which weights are dropped. None turns dropout off."""
    dropout_seed: int | None = static(default=None)
    """For a kernel that draws its own masks. Only a layer that is compiled by itself has one."""

    @property
    def features(self) -> set[Feature]:
        is_positional = self.causal or self.window is not None
        used: dict[Feature, bool] = {
            "window": self.window is not None,
            "shared_prefix": self.prefix_ids is not None,
            "bias": self.bias is not None,
            "soft_cap": self.soft_cap is not None,
            "grouped_query": self.group_size > 1,
            "dropout": self.dropout_bits is not None,
            # A kernel takes a query's index for its position, which holds only if the whole row asks.
            "query_subset": is_positional and self.queries.ids.shape != self.keys.ids.shape,
        }
        return {feature for feature, is_used in used.items() if is_used}

    def visible(self) -> Bool[Array, "batch 1 n seq"]:
        query_ids = self.queries.ids[:, None, :, None]
        key_ids = self.keys.ids[:, None, None, :]
        distance = self.queries.positions[:, None, :, None] - self.keys.positions[:, None, None, :]
        visible = query_ids == key_ids
        if self.prefix_ids is not None:
            visible |= (self.prefix_ids[:, None, :, None] == key_ids) & (key_ids > 0)
        if self.causal:
            visible &= distance >= 0
        if self.window is not None:
            visible &= abs(distance) < self.window
        return visible


@dataclass(frozen=True)
class Backend:
    features: frozenset[Feature]
    attend: Callable[[jax.Array, jax.Array, jax.Array, AttentionSpec, Layout], jax.Array]
    """From scaled queries of [batch, n, heads, head], and keys and values of [batch, kv_heads, seq, head]."""
    counts_segments: bool = False
    """Whether it wants `max_segments`, and its memory grows with that."""
    applies_scale: bool = False
    """Whether `attend` reads the spec's scale, which saves a pass over the queries."""

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, layout: Layout
    ) -> jax.Array:
        """`attend`, from queries that are not yet scaled."""
        if self.applies_scale or spec.scale == 1:
            return self.attend(q, k, v, spec, layout)
        return self.attend(q * spec.scale, k, v, replace(spec, scale=1.0), layout)

    def takes(self, spec: AttentionSpec) -> bool:
        return spec.features <= self.features
