"""Rotary positions (Su et al., 2021): queries and keys turn by angles that grow with their positions."""

import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from meshloom.errors import require


@dataclass(frozen=True, kw_only=True)
class Rotary:
    theta: float = 10_000.0
    scaling: Literal["linear", "llama3", "yarn"] | None = None
    """For a longer context: "linear" slows all frequencies by `factor`, and the others only the low ones."""
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192
    """With "llama3", waves that fit this `low_freq_factor` to `high_freq_factor` times are partly slowed."""
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    """With "yarn" (Peng et al., 2023), those that fit `beta_slow` to `beta_fast` times are."""
    truncate: bool = True
    """Whether YaRN rounds the ends of that range outwards, to whole pairs."""
    attention_factor: float | None = None
    """By which YaRN lengthens queries and keys. It follows from `factor`, unless set."""

    def __post_init__(self) -> None:
        for name in ("theta", "factor", "low_freq_factor", "original_positions", "beta_slow", "beta_fast"):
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
        require(self.scaling != "yarn" or self.theta > 1, "YaRN needs a model.rope.theta above 1.")

    def sinusoids(
        self, positions: Integer[Array, "batch seq"], head: int
    ) -> Float[Array, "2 batch seq pair"]:
        """The cosines and the sines of the angles."""
        angles = positions[..., None] * self.frequencies(head)[None, None]
        return self._amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)])

    def frequencies(self, head: int) -> np.ndarray:
        """Rounded to float32 where `transformers` rounds them, which far positions would show."""
        exponents = np.arange(0, head, 2, dtype=np.float32) / head
        frequencies = 1 / np.float32(self.theta ** exponents.astype(np.float64))
        unscaled: np.ndarray | float = 0.0
        if self.scaling == "llama3":
            waves = frequencies * self.original_positions / (2 * np.pi)
            unscaled = np.interp(waves, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        if self.scaling == "yarn":
            unscaled = self._yarn_ramp(head)
        return np.asarray(unscaled * frequencies + (1 - unscaled) * frequencies / self.factor, np.float32)

    def _yarn_ramp(self, head: int) -> np.ndarray:
        """For each pair, the share of its frequency that stays as it was."""

        def pair_with(waves: float) -> float:
            return head / 2 * math.log(self.original_positions / (2 * math.pi * waves), self.theta)

        first = pair_with(self.beta_fast)
        last = pair_with(self.beta_slow)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        width = min(last, head - 1) - first
        return 1 - np.clip((np.arange(head // 2) - first) / (width or 1e-3), 0, 1)

    @property
    def _amplitude(self) -> float:
        if self.scaling != "yarn":
            return 1.0
        return yarn_amplitude(self.factor) if self.attention_factor is None else self.attention_factor


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rotate(
    x: Float[Array, "batch seq heads head"], sinusoids: Float[Array, "2 batch seq pair"]
) -> Float[Array, "batch seq heads head"]:
    """As in `transformers`, a pair is an entry of a head's first half and that of its second."""
    cos, sin = sinusoids[:, :, :, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
