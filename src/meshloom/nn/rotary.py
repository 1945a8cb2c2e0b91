"""Rotary positions (Su et al., 2021): queries and keys turn by angles that grow with their positions."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from meshloom.errors import require


@dataclass(frozen=True, kw_only=True)
class Rotary:
    theta: float = 10_000.0
    scaling: Literal["linear", "llama3"] | None = None
    """For a longer context: "linear" slows all frequencies by `factor`, and "llama3" only the low ones."""
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192
    """With "llama3", waves that fit this `low_freq_factor` to `high_freq_factor` times are partly slowed."""

    def __post_init__(self) -> None:
        for name in ("theta", "factor", "low_freq_factor", "original_positions"):
            value = getattr(self, name)
            require(value > 0, f"model.rope.{name} is {value}. It must be above 0.")
        require(
            self.high_freq_factor > self.low_freq_factor,
            f"model.rope.high_freq_factor is {self.high_freq_factor}. It must be above low_freq_factor.",
        )
        require(
            self.scaling or self.factor == 1,
            "model.rope.factor would do nothing. Set model.rope.scaling too, or the factor to 1.",
        )

    def __call__(
        self, x: Float[Array, "batch seq heads head"], positions: Integer[Array, "batch seq"]
    ) -> Float[Array, "batch seq heads head"]:
        """As in `transformers`, a pair is an entry of a head's first half and that of its second."""
        angles = positions[..., None, None] * self.frequencies(x.shape[-1])[None, None, None]
        cos = jnp.cos(angles)
        sin = jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return rotated.astype(x.dtype)

    def frequencies(self, head: int) -> np.ndarray:
        """Rounded to float32 where `transformers` rounds them, which far positions would show."""
        exponents = np.arange(0, head, 2, dtype=np.float32) / head
        frequencies = 1 / np.float32(self.theta ** exponents.astype(np.float64))
        unscaled: np.ndarray | float = 0.0
        if self.scaling == "llama3":
            waves = frequencies * self.original_positions / (2 * np.pi)
            unscaled = np.interp(waves, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return np.asarray(unscaled * frequencies + (1 - unscaled) * frequencies / self.factor, np.float32)
