"""The settings of the rag recipe."""

from dataclasses import dataclass
from typing import Literal

from meshloom.errors import require

MAX_CANDIDATES = 1024


@dataclass(frozen=True, kw_only=True)
class RagConfig:
    index: str | None = None
    retrieval: Literal["live", "cached", "random"] | None = "live"
    retrieved: str | None = None
    """The HDF5 file of the training questions, if it is not to be in the cache."""
    encoder: str | None = None
    """Where the index's question encoder is, if it has moved."""
    search: Literal["auto", "exact", "approximate"] = "auto"
    probes: int = 32
    k: int = 3
    candidates: int = 10
    temperature: float = 0.0
    question_marker: str | None = "question:"
    context_marker: str | None = "context:"
    answer_marker: str | None = "answer:"
    answer_room: int | None = None
    """A quarter of the length, unless set."""
    answers: Literal["all", "first"] = "all"
    rouge: bool = True

    def __post_init__(self) -> None:
        for name in ("k", "candidates", "probes", "answer_room"):
            value = getattr(self, name)
            require(value is None or value > 0, f"task.{name} is {value}. It must be 1 or more.")
        require(self.temperature >= 0, f"task.temperature is {self.temperature}. It must be 0 or more.")
        require(
            self.candidates <= MAX_CANDIDATES,
            f"task.candidates is {self.candidates}. It must be at most {MAX_CANDIDATES:,}.",
        )
        require(
            self.k <= self.candidates,
            f"task.k is {self.k}, but passages are drawn from only the best {self.candidates}. "
            "Lower it, or raise task.candidates.",
        )
