"""The `lora.` settings."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Literal

from meshloom import settings
from meshloom.errors import require
from meshloom.settings import ADJUSTABLE, DECIDED_ONCE, FREE

MAX_RANK = 4096


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """What is "auto" or empty follows the adapter of `--init`, if that has one."""

    rank: int | None = None
    alpha: Annotated[Literal["auto"] | float, DECIDED_ONCE] = "auto"
    """Twice the rank."""
    rslora: Annotated[Literal["auto"] | bool, DECIDED_ONCE] = "auto"
    dropout: Annotated[float, ADJUSTABLE] = 0.0
    targets: tuple[str, ...] = settings.words(())
    """Patterns for the linear layers of the blocks. Without any, all of them."""
    full: tuple[str, ...] = settings.words(())
    """Patterns for layers that train in full, as a classifier's head always does."""
    base_dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], DECIDED_ONCE] = "auto"
    base: Annotated[str | None, FREE, DECIDED_ONCE] = "auto"
    """Where the frozen weights are, which a new run fills in. None is the run's own copy."""

    def __post_init__(self) -> None:
        require(
            self.rank is None or 1 <= self.rank <= MAX_RANK,
            f"lora.rank (--lora) is {self.rank}. It must be from 1 to {MAX_RANK:,}.",
        )
        require(self.alpha == "auto" or self.alpha > 0, f"lora.alpha is {self.alpha}. It must be above 0.")
        require(0 <= self.dropout < 1, f"lora.dropout is {self.dropout}. It must be at least 0, and below 1.")

    def require_rank(self) -> None:
        """Settings come in several layers, so this waits for the last."""
        for field in fields(self):
            require(
                self.rank or getattr(self, field.name) == field.default,
                f"lora.{field.name} does nothing without a rank. Add --lora 16, or leave it out.",
            )

    @property
    def chosen_alpha(self) -> float:
        assert self.rank
        return 2.0 * self.rank if self.alpha == "auto" else self.alpha

    @property
    def scale(self) -> float:
        """rsLoRA (Kalajdzievski, 2023) divides by the rank's root."""
        assert self.rank
        return self.chosen_alpha / (math.sqrt(self.rank) if self.rslora is True else self.rank)
