"""What a model is given: rows of tokens, each of which may hold several examples."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Integer

from meshloom.nn.module import module

Rows = Any
"""An array of [batch, seq] on the devices, or on the host, where it may start with further dimensions."""


@module
class Segments:
    """Which example of its row each token belongs to (from 1; 0 is padding), and its position in that."""

    ids: Integer[Array, "*batch seq"]
    positions: Integer[Array, "*batch seq"]


@module
class Tokens:
    ids: Rows
    segment_ids: Rows
    positions: Rows
    type_ids: Rows | None = None
    """BERT's token types. None stands for all zeros."""
    example_bits: Rows | None = None
    """A hash of each token's example, from which its dropout follows. Only training needs it."""

    @property
    def segments(self) -> Segments:
        return Segments(jax.numpy.asarray(self.segment_ids), jax.numpy.asarray(self.positions))

    @property
    def mask(self) -> Rows:
        """False at padding."""
        return self.segment_ids > 0

    @classmethod
    def unpacked(cls, ids: jax.Array | np.ndarray) -> "Tokens":
        """Rows that each hold one example, and no padding."""
        return cls(ids, np.ones(ids.shape, np.int32), np.indices(ids.shape, np.int32)[1])
