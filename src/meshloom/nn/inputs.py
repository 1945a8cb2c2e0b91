"""What a model is given: rows of tokens, each of which may hold several examples."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Integer

from meshloom.nn.module import module, static

Rows = Any
"""An array of [batch, seq] on the devices, or on the host, where it may start with further dimensions."""


@module
class Segments:
    """Which example of its row each token belongs to (from 1; 0 is padding), and its position in that."""

    ids: Integer[Array, "*batch seq"]
    positions: Integer[Array, "*batch seq"]
    max_fill: float = static(default=1.0)
    max_segments: int | None = static(default=None)
    """If set, a row has at most so many examples, in order from its start, and then any padding."""
    prefix_ids: Integer[Array, "*batch seq"] | None = None
    """For each token, an earlier segment that it also sees, or 0: the prompt that two answers share."""


@module
class Tokens:
    ids: Rows
    segment_ids: Rows
    positions: Rows
    type_ids: Rows | None = None
    """BERT's token types. None stands for all zeros."""
    example_bits: Rows | None = None
    """A hash of each token's example, from which its dropout follows. Only training needs it."""
    max_fill: float = static(default=1.0)
    """On each shard of the batch, at most this share of the positions is real. Layers compute no more."""
    max_segments: int | None = static(default=None)
    """As in `Segments`, and so is the next."""
    prefix_ids: Rows | None = None

    @property
    def segments(self) -> Segments:
        arrays = (self.segment_ids, self.positions, self.prefix_ids)
        ids, positions, prefix_ids = jax.tree.map(jax.numpy.asarray, arrays)
        return Segments(ids, positions, self.max_fill, self.max_segments, prefix_ids)

    @property
    def mask(self) -> Rows:
        """False at padding."""
        return self.segment_ids > 0

    @property
    def computed(self) -> int:
        """How many positions go through the layers."""
        return round(self.max_fill * self.ids.size)

    @classmethod
    def unpacked(cls, ids: jax.Array | np.ndarray) -> "Tokens":
        """Rows that each hold one example, and no padding."""
        return cls(ids, np.ones(ids.shape, np.int32), np.indices(ids.shape, np.int32)[1], max_segments=1)
