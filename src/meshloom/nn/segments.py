"""Where the examples lie in packed rows."""

from jaxtyping import Array, Integer

from meshloom.nn.module import module


@module
class Segments:
    """Which example of its row each token belongs to (from 1; 0 is padding), and its position in that."""

    ids: Integer[Array, "batch seq"]
    positions: Integer[Array, "batch seq"]
