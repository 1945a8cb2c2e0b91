"""Sliding-window attention (Beltagy et al., 2020), in all of a stack's layers or in some."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp

from meshloom.errors import require
from meshloom.nn.rotary import Rotary

T = TypeVar("T")


@dataclass(frozen=True)
class SlidingWindow:
    size: int
    """A query sees only the keys that are fewer than this many positions away."""
    pattern: str = "S"
    """A letter for each layer, repeated through the stack: S for the window, and F for full attention."""
    rotary: Rotary | None = None
    """For the layers with the window, if they do not rotate as the others do."""

    def __post_init__(self) -> None:
        require(self.size > 0, f"model.window is {self.size}. It must be above 0.")
        require(
            self.pattern and set(self.pattern) <= {"S", "F"},
            f"model.window_pattern is {self.pattern!r}. Write S for a layer with the sliding window, and F "
            "for one with full attention, as in SSF.",
        )

    def applies(self, layer: int) -> bool:
        return self.pattern[layer % len(self.pattern)] == "S"

    def choose(self, layer: jax.Array | int, *, sliding: Callable[[], T], full: Callable[[], T]) -> T:
        """In a scan the layer's number is traced, so both are compiled, and one runs."""
        if len(set(self.pattern)) == 1:
            layer = 0
        if isinstance(layer, int):
            return sliding() if self.applies(layer) else full()
        applies = jnp.array([letter == "S" for letter in self.pattern])
        return jax.lax.cond(applies[layer % len(self.pattern)], sliding, full)
