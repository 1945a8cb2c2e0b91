"""What routers did, as sums over real tokens, which add up the same however a batch is cut."""

from jaxtyping import Array, Float, Integer

from meshloom.nn.module import module


@module
class RouterSums:
    """Of one layer, or of each layer of a stack."""

    counts: Integer[Array, "*layer experts"]
    """How many tokens chose each expert."""
    probabilities: Float[Array, "*layer experts"]
    squared_log_normalizers: Float[Array, "*layer"]


@module
class Routing:
    """Of one pass through a stack."""

    sums: RouterSums
    tokens: Integer[Array, "*replicas"]
    """Counted from the batch alone, as a loss's weight must be."""
