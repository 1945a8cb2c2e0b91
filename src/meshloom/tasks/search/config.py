"""The settings for a query's negatives."""

from dataclasses import dataclass
from typing import Annotated

from meshloom.errors import require
from meshloom.retrieve.retriever import SearchKind
from meshloom.settings import FREE, NOT_EXPORTED, words

MAX_NEGATIVES = 1024


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    negative_fields: Annotated[tuple[str, ...], FREE, NOT_EXPORTED] = words(())
    negatives: Annotated[int, NOT_EXPORTED] = 15
    """The most of a query's own in a step. Of more, so many are drawn in each epoch."""
    index: Annotated[str | None, FREE, NOT_EXPORTED] = None
    """To mine negatives from. It is judged by those that it gives."""
    encoder: Annotated[str | None, FREE, NOT_EXPORTED] = None
    """Where the index's encoder is, if it has moved."""
    search: Annotated[SearchKind, FREE, NOT_EXPORTED] = "auto"
    probes: Annotated[int, FREE, NOT_EXPORTED] = 32
    candidates: Annotated[int, NOT_EXPORTED] = 100
    mined: Annotated[int, NOT_EXPORTED] = 3
    margin: Annotated[float | None, NOT_EXPORTED] = 0.05
    """A mined negative scores at least this share less than the query's worst positive."""

    def __post_init__(self) -> None:
        for name, least in (("negatives", 0), ("probes", 1), ("candidates", 1), ("mined", 1)):
            value = getattr(self, name)
            require(
                least <= value <= MAX_NEGATIVES,
                f"task.{name} is {value}. It must be from {least} to {MAX_NEGATIVES:,}.",
            )
        require(
            self.margin is None or 0 <= self.margin < 1,
            f"task.margin is {self.margin}. It must be at least 0 and below 1, or none.",
        )
