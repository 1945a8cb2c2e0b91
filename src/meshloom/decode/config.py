"""The `decode.` settings."""

from dataclasses import dataclass
from typing import Annotated

from meshloom.errors import require
from meshloom.settings import EXPORTED, FREE

MAX_BEAMS = 64


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    max_new_tokens: Annotated[int | None, FREE, EXPORTED] = 64
    """With None, as many as a target may have."""
    beams: Annotated[int, FREE, EXPORTED] = 1
    length_penalty: Annotated[float, FREE, EXPORTED] = 1.0
    """A finished beam's log-probability is divided by its length to this power."""
    temperature: Annotated[float | None, FREE] = None
    """0 takes the likeliest token. Unless set, it is 1 with `top_k` or `top_p`, and otherwise 0."""
    top_k: Annotated[int | None, FREE] = None
    top_p: Annotated[float | None, FREE] = None
    seed: Annotated[int, FREE] = 0

    def __post_init__(self) -> None:
        def check(name: str, valid: bool, rule: str) -> None:
            flag = name.replace("_", "-")
            require(valid, f"decode.{name} (--{flag}) is {getattr(self, name)}. It must be {rule}.")

        check("max_new_tokens", self.max_new_tokens is None or self.max_new_tokens > 0, "1 or more")
        check("beams", 1 <= self.beams <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}")
        check("beams", self.beams == 1 or not self.samples, "1 when sampling, as beam search draws nothing")
        check("length_penalty", abs(self.length_penalty) <= 8, "from -8 to 8")
        check("temperature", (self.temperature or 0) >= 0, "0 or more")
        check("top_k", self.top_k is None or self.top_k > 0, "1 or more")
        check("top_p", self.top_p is None or 0 < self.top_p <= 1, "above 0, and at most 1")
        check("seed", 0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)
